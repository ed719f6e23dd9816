"""Multiplicative seasonality, and seasonality in local time."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.holtwinters import ExponentialSmoothing

from fastlstm.models import Forecaster
from tests.models.forecasting.support import SHORT_FIT_SETTINGS, compute_rmse, make_noise, make_wave
from tests.support.assertions import assert_allclose, assert_array_equal

MONTHLY_FACTORS = 1 + np.array([-9, -11, 1, -2, -2, 11, 24, 23, 6, -8, -20, -10]) / 100


def test_multiplicative_forecast_error_is_comparable_to_holt_winters():
    noise_free = (110 + 1.6 * np.arange(144) + 0.008 * np.arange(144) ** 2) * np.tile(
        MONTHLY_FACTORS, 12
    )
    errors = []
    for seed in range(4):
        history = noise_free[:132] * (1 + make_noise(132, 0.02, seed))
        reference_model = ExponentialSmoothing(
            history, "add", seasonal="mul", seasonal_periods=12
        ).fit()
        model = Forecaster(12, random_state=0).fit(history)
        assert model.preprocessing_.log_floors is not None
        forecasts = model.predict(history), reference_model.forecast(12)
        errors.append([compute_rmse(forecast, noise_free[132:]) for forecast in forecasts])
    actual, expected = np.mean(errors, 0)
    assert actual < 1.25 * expected


def test_log_transform_accepts_non_positive_values():
    series = np.exp(np.arange(200) / 60) * (1 + 0.2 * make_wave(200))
    model = Forecaster(3, **SHORT_FIT_SETTINGS).fit(series)
    assert model.preprocessing_.log_floors is not None
    for level in (0, -5):
        assert model.predict(np.full(50, level)) == pytest.approx(level, abs=0.1)


def test_additive_seasonality_disables_log_transform():
    series = 50 + np.arange(144) + 10 * make_wave(144) + make_noise(144)
    assert Forecaster(12, **SHORT_FIT_SETTINGS).fit(series).preprocessing_.log_floors is None


def make_office_load(start, day_count, freq="h"):
    times = pd.date_range(
        start, pd.Timestamp(start) + pd.Timedelta(days=day_count), freq=freq, tz="Europe/Oslo"
    )
    is_open = (times.hour >= 8) & (times.hour < 17)
    return pd.Series(
        10.0 + 50 * is_open + make_noise(len(times)), pd.DatetimeIndex(times, freq=None)
    )


@pytest.mark.parametrize("start", ["2024-02-20", "2024-09-17"], ids=["spring", "autumn"])
def test_daily_seasonality_uses_local_time_across_dst(start):
    load = make_office_load(start, 44)  # The clock changes on day 40.
    model = Forecaster(24, **SHORT_FIT_SETTINGS).fit(load[: 35 * 24])
    forecasts, actual = model.backtest(load, start=38 * 24)
    assert (
        np.sqrt(np.square(forecasts - actual).mean(axis=1))
        .drop(load.index[40 * 24 + 2 :][:2])
        .max()
        < 1.7
    )
    origin = 39 * 24 + 9
    forecast = model.predict(load[:origin])
    assert list(forecast.index) == list(load.index[origin : origin + 24])
    assert_allclose(forecast, forecasts.loc[load.index[origin]], rtol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [lambda times: times.tz_convert("UTC"), lambda times: times.map(str)],
    ids=["UTC", "text with offsets"],
)
def test_history_in_utc_or_offset_strings_uses_local_time(convert):
    load = make_office_load("2024-02-20", 42)
    model = Forecaster(24, **SHORT_FIT_SETTINGS).fit(load)
    expected = model.predict(load)
    actual = model.predict(load.set_axis(convert(load.index)))
    assert list(actual.index) == list(expected.index)
    assert_array_equal(actual, expected)


def test_fit_on_offset_strings_uses_local_time():
    load = make_office_load("2024-02-20", 43)
    history = load[:-24].set_axis(load.index[:-24].map(str))
    assert (
        compute_rmse(Forecaster(24, **SHORT_FIT_SETTINGS).fit(history).predict(history), load[-24:])
        < 1.5
    )
