"""Sentinels, spikes and level shifts: plausible observations are never masked."""

import numpy as np
import pandas as pd
import pytest

from fastlstm.models import Forecaster
from tests.models.forecasting.support import SHORT_FIT_SETTINGS, compute_rmse, make_noise, make_wave
from tests.support.assertions import assert_allclose, assert_array_equal


@pytest.mark.parametrize("price", [99, 999, 9999, 65_535, -999])
def test_sentinel_like_prices_are_not_masked(price):
    days = pd.date_range("2024-01-01", periods=147)
    prices = pd.Series(np.where(days.day_of_week == 5, 0.9 * price, price), days)
    forecast = Forecaster(7, **SHORT_FIT_SETTINGS).fit(prices[:140]).predict(prices[:140])
    assert_allclose(forecast, prices[140:], rtol=0.01)


@pytest.mark.parametrize(
    ("start", "length", "is_dated"),
    [("2021-01", 24, True), ("2021-01", 35, False), ("2021-06", 21, True), ("2021-01", 30, True)],
)
def test_annual_peak_is_forecast_from_two_occurrences(start, length, is_dated):
    months = pd.date_range(start, periods=length + 12, freq="MS")
    values = np.where(months.month == 12, 400, 20) * (1 + make_noise(len(months), 0.04))
    history = pd.Series(values, months)[:length] if is_dated else values[:length]
    forecast = np.asarray(Forecaster(12, random_state=0).fit(history).predict(history))
    is_december = months[length:].month == 12
    assert forecast[is_december] == pytest.approx(400, rel=0.15)
    assert forecast[~is_december] == pytest.approx(20, abs=10)


def test_periodic_spikes_are_forecast_from_short_history():
    series = 20 + make_noise(900) + 1000 * (np.arange(900) % 30 == 29)
    forecast = Forecaster(30, random_state=0).fit(series).predict(series[-60:])
    assert forecast[-1] > 800
    assert abs(forecast[:-1] - 20).max() < 50


@pytest.mark.parametrize(
    ("steps", "height"),
    [([100], 1e6), ([599], 1e6), ([90, 250], -1e4), ([31, 160, 333, 480, 570], 50)],
)
def test_fit_is_robust_to_isolated_outliers(steps, height):
    series = make_wave(600) + make_noise(600, 0.1)
    series[steps] = height
    model = Forecaster(3, **SHORT_FIT_SETTINGS).fit(series)
    assert model.score(make_wave(600)) > -0.05
    assert compute_rmse(model.predict(series[:588]), make_wave(3)) < 0.1


def test_backtest_and_score_include_spikes():
    series = 20 + make_wave(200)
    model = Forecaster(**SHORT_FIT_SETTINGS).fit(series)
    series[150] = 1e4
    assert model.backtest(series, 150)[1][0] == 1e4
    assert model.score(series) < -990


def test_level_shift_is_tracked_and_spike_is_masked():
    series = 20 + make_wave(200)
    model = Forecaster(3, **SHORT_FIT_SETTINGS).fit(series)
    shifted = series + 500 * (np.arange(200) >= 150)
    assert_allclose(model.backtest(shifted, 151)[0][0], model.predict(shifted[:151]))
    spiked, missing = (np.where(np.arange(200) == 190, value, series) for value in (1e6, np.nan))
    assert_array_equal(model.predict(spiked), model.predict(missing))
    per_origin_forecasts = model.predict([spiked[:origin] for origin in range(189, 198)])
    assert_allclose(model.backtest(spiked, 189)[0], per_origin_forecasts, rtol=1e-6)


@pytest.mark.parametrize(
    ("low", "high", "sentinel"),
    [(100, 600, -999), (0, 9000, -9999), (-10, 30, -999), (15, 25, -32_768), (0, 1, -99.9)],
)
def test_out_of_range_sentinel_is_masked(low, high, sentinel):
    series = low + (high - low) * (1 + make_wave(120)) / 2
    with_sentinels, missing = (
        np.where(np.arange(120) == 118, value, series) for value in (sentinel, np.nan)
    )
    expected = Forecaster(3, **SHORT_FIT_SETTINGS).fit(missing).predict(missing)
    assert_array_equal(
        Forecaster(3, **SHORT_FIT_SETTINGS).fit(with_sentinels).predict(with_sentinels), expected
    )
    model = Forecaster(3, **SHORT_FIT_SETTINGS).fit(series)
    assert_array_equal(model.predict(with_sentinels), model.predict(missing))
    assert_allclose(model.predict(with_sentinels.astype("f4")), model.predict(missing), atol=0.01)
    assert model.score(with_sentinels) == model.score(missing)
    assert np.isnan(model.backtest(with_sentinels, 117)[1][0, 1])


def test_in_range_sentinel_is_not_masked():
    profits = 2000 * make_wave(120)
    profits[118] = -999
    model = Forecaster(**SHORT_FIT_SETTINGS).fit(profits)
    assert model.backtest(profits, 118)[1][0] == -999


@pytest.mark.parametrize("missing_values", [9999, [9999, -1], {"level": 9999}])
def test_explicit_sentinels_are_masked(missing_values):
    series = pd.Series(20 + make_wave(300), name="level")
    with_sentinels = series.mask(np.random.default_rng(0).random(300) < 0.1, 9999)
    missing = with_sentinels.replace(9999, np.nan)
    model = Forecaster(3, missing_values=missing_values, **SHORT_FIT_SETTINGS).fit(with_sentinels)
    assert 9999 in model.missing_values_[0]
    assert model.predict(with_sentinels).equals(
        Forecaster(3, **SHORT_FIT_SETTINGS).fit(missing).predict(missing)
    )


def test_sentinels_apply_per_column_and_empty_list_disables_masking():
    frame = pd.DataFrame({"a": np.r_[np.arange(1.0, 40), 0], "b": np.r_[np.ones(38), -9999, 0]})

    def get_actual_values(missing_values):
        model = Forecaster(2, missing_values=missing_values, **SHORT_FIT_SETTINGS).fit(frame)
        return model.backtest(frame.to_numpy(), 38)[1][0].T

    np.testing.assert_equal(get_actual_values({"a": 0}), [[39, np.nan], [np.nan, 0]])
    np.testing.assert_equal(get_actual_values([]), [[39, 0], [-9999, 0]])


@pytest.mark.parametrize("missing_values", ["?", {"absent": 0}])
def test_invalid_missing_values_are_rejected(missing_values):
    with pytest.raises((TypeError, ValueError), match="missing_values"):
        Forecaster(missing_values=missing_values).fit(make_wave(30))
