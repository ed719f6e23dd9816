"""The structural model against statsmodels' state-space and ARMA models."""

import numpy as np
import pytest
from statsmodels.tsa.arima_process import arma_acovf
from statsmodels.tsa.statespace.sarimax import SARIMAX
from statsmodels.tsa.statespace.structural import UnobservedComponents

from fastlstm.models._forecasting import structural
from fastlstm.models._forecasting.ridge import RegressionData, fit_ridge
from fastlstm.models._forecasting.seasonality import detect_periods
from tests.models.forecasting.support import make_noise, make_wave
from tests.support.assertions import assert_allclose

WINDOW = 40
HORIZON = 6
AR, MA = 0.6, -0.3
AUTOCOVARIANCE = arma_acovf([1, -AR], [1, MA], WINDOW + HORIZON - 1)
VALUES = make_noise(WINDOW).cumsum()


@pytest.fixture
def model():
    return structural.StructuralModel(AUTOCOVARIANCE, WINDOW)


def filter_arima(values):
    return SARIMAX(values, order=(1, 1, 1), use_exact_diffuse=True).smooth([AR, MA, 1])


def test_forecasts_and_error_deviations_match_arima(model):
    expected = filter_arima(VALUES).get_forecast(HORIZON)
    forecast = VALUES @ model.compute_forecast_weights()
    assert_allclose(forecast, expected.predicted_mean, rtol=1e-8)
    assert_allclose(model.compute_error_deviations(), expected.se_mean, rtol=1e-8)


def test_error_growth_matches_arima_beyond_horizon(model):
    expected = filter_arima(VALUES).get_forecast(300).se_mean
    assert_allclose(model.compute_error_growth(300), expected, rtol=1e-8)


def test_one_step_errors_match_kalman_filter():
    errors = structural.compute_one_step_errors(VALUES[None], AUTOCOVARIANCE)
    assert_allclose(errors[0], filter_arima(VALUES).resid[1:], atol=1e-8)


def test_innovations_match_kalman_filter_in_reversed_time(model):
    expected = filter_arima(VALUES[::-1]).standardized_forecasts_error[0, 1:]
    innovations = model.compute_innovations(VALUES[None], np.array([WINDOW]))
    assert_allclose(innovations[0], expected, atol=1e-8)


def test_backcast_matches_time_reversed_forecast(model):
    backcast = model.backcast(VALUES[None], np.array([25]))[0]
    assert_allclose(backcast[15:], VALUES[15:], atol=1e-12)
    assert_allclose(backcast[14::-1], filter_arima(VALUES[:14:-1]).forecast(15), atol=1e-8)


def test_imputation_matches_arima_with_linear_correction(model):
    is_missing = np.isin(np.arange(WINDOW), [30, 31, 32])
    values = np.where(is_missing, 0, VALUES)
    corrections = model.impute(values, is_missing, np.arange(1, WINDOW + 1))
    expected = filter_arima(VALUES[:30]).forecast(4)
    assert_allclose(values[30:33], expected[:3], atol=1e-8)
    ramp = (VALUES[33] - expected[3]) * np.array([0, 1, 2, 3, 0]) / 4
    assert_allclose(corrections[29:34], ramp, atol=1e-8)


def test_fitted_forecast_matches_seasonal_local_level_model():
    values = make_noise(240, 0.3).cumsum() + make_noise(240, seed=1) + 5 * make_wave(240) ** 3
    reference_model = UnobservedComponents(
        values, "local level", seasonal=12, stochastic_seasonal=False
    )
    autocovariance = structural.fit_autocovariance(values[None], [12], 240 + 11)
    forecast = values @ structural.StructuralModel(autocovariance, 240).compute_forecast_weights()
    assert_allclose(forecast, reference_model.fit(disp=False).forecast(12), atol=0.3)


@pytest.mark.parametrize("period", [4, 7, 24, 168])
def test_period_is_detected_with_noise_and_trend(period):
    values = make_wave(1000, period) + np.arange(1000) / 100 + make_noise(1000, 0.1)
    assert detect_periods(values) == pytest.approx([period, period], rel=0.01)
    assert detect_periods(make_noise(1000)) == [0, 0]


def test_ridge_converges_to_least_squares_weights():
    past = make_noise((4000, 5))
    past -= past.mean(1, keepdims=True)
    expected = np.array([[0.5], [-1], [0], [0.5], [1]])
    future = past @ expected + make_noise((4000, 1), 0.1, seed=1)
    halves = (slice(2000), slice(2000, None))
    data = [RegressionData(past[rows], future[rows], np.ones((2000, 1), bool)) for rows in halves]
    assert_allclose(fit_ridge(*data, np.eye(5)[:, 4:]).combined, expected, atol=0.01)
