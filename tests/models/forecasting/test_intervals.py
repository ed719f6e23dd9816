import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlstm.models import Forecaster
from tests.models.forecasting.support import SHORT_FIT_SETTINGS, compute_rmse, make_noise, make_wave
from tests.support.assertions import assert_allclose

QUANTILE_LEVELS = (0.05, 0.95)
NORMAL_WIDTH = 2 * 1.645


def test_intervals_have_nominal_coverage_per_step_and_scale():
    walks = make_noise((600, 70)).cumsum(1) * np.resize([1, 100], 600)[:, None]
    histories = list(walks[:, :64])
    model = Forecaster(6, quantiles=QUANTILE_LEVELS, **SHORT_FIT_SETTINGS).fit(histories)
    intervals = np.array(model.predict_quantiles(histories))
    is_covered = (intervals[..., 0] <= walks[:, 64:]) & (walks[:, 64:] <= intervals[..., 1])
    for subset in (is_covered[::2], is_covered[1::2], is_covered[:, 0], is_covered[:, -1]):
        assert 0.85 < subset.mean() < 0.95
    widths = np.diff(intervals)[::2, :, 0].mean(0)
    assert_allclose(widths, NORMAL_WIDTH * np.arange(1, 7) ** 0.5, rtol=0.15)


@pytest.mark.parametrize(
    ("missing_count", "window"), [(5, None), (30, None), (200, None), (30, 12)]
)
def test_intervals_widen_after_missing_values(missing_count, window):
    walks = list(make_noise((40, 300)).cumsum(1))
    model = Forecaster(4, window=window, quantiles=QUANTILE_LEVELS, **SHORT_FIT_SETTINGS).fit(walks)
    histories = [np.r_[walk, np.full(missing_count, np.nan)] for walk in walks]
    widths = np.diff(model.predict_quantiles(histories))[..., 0].mean(0)
    expected = NORMAL_WIDTH * np.sqrt(missing_count + np.arange(1, 5))
    assert_allclose(widths, expected, rtol=0.25)


def test_interior_missing_values_do_not_narrow_intervals():
    rng = np.random.default_rng(0)
    series = 20 * make_wave(1500, 24) + rng.normal(0, 2, 1500)
    model = Forecaster(24, quantiles=QUANTILE_LEVELS, **SHORT_FIT_SETTINGS).fit(series)
    sparse = [np.where(rng.random(1500) < 0.8, np.nan, series) for _ in range(10)]
    assert np.diff(model.predict_quantiles(sparse)).mean() > 2 * NORMAL_WIDTH


@pytest.mark.parametrize(("day_count", "max_power"), [(25, 15), (90, 5)])
@pytest.mark.parametrize("hour", [12, 20])
def test_intervals_of_solar_power_are_near_zero_at_night(day_count, max_power, hour):
    clear_sky = 100 * np.maximum(-np.cos(2 * np.pi * np.arange(24 * day_count) / 24), 0)
    power = clear_sky * np.random.default_rng(0).uniform(0.2, 1, day_count).repeat(24)
    history = power[: hour - 24]
    model = Forecaster(24, quantiles=QUANTILE_LEVELS, random_state=0).fit(history)
    by_hour = np.roll(model.predict_quantiles(history), hour, axis=0)
    assert by_hour[[23, 0, 1, 2], 1].max() < max_power
    assert np.ptp(by_hour[11]) > 25


def test_interval_width_tracks_errors_of_misspecified_model():
    rng = np.random.default_rng(0)
    pattern = np.convolve(rng.normal(size=200), np.hanning(12), "same")[50:150]
    series = np.resize(pattern, 3000) + np.resize(pattern[:73], 3000) + rng.normal(0, 0.01, 3000)
    model = Forecaster(24, window=200, quantiles=QUANTILE_LEVELS, **SHORT_FIT_SETTINGS).fit(
        series[:2500]
    )
    error = compute_rmse(*model.backtest(series, start=2500))
    assert 2 * error < np.diff(model.predict_quantiles(series)).mean() < 5 * error


@settings(max_examples=15)
@given(
    levels=st.lists(st.floats(0.001, 0.999), min_size=2, max_size=5, unique=True),
    length=st.integers(3, 80),
)
def test_quantiles_are_monotonic_in_level(levels, length):
    table = np.random.default_rng(length).standard_cauchy((length, 2))
    quantiles = (
        Forecaster(4, quantiles=levels, **SHORT_FIT_SETTINGS).fit(table).predict_quantiles(table)
    )
    assert quantiles.shape == (4, 2, len(levels))
    assert (np.diff(quantiles[..., np.argsort(levels)]) >= 0).all()


def test_predict_quantiles_requires_quantiles_in_fit():
    with pytest.raises(ValueError, match="requires a completed fit with quantiles set"):
        Forecaster(**SHORT_FIT_SETTINGS).fit(make_wave(30)).predict_quantiles(make_wave(30))
