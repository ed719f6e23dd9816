"""The structural model: noise, a level, trends and seasons, each with one variance to fit.

Few parameters suit a short series. The model is given by the autocovariance of a series' first
differences, and its forecast is linear in the window.
"""

from collections.abc import Iterable
from functools import cache, cached_property

import numpy as np
from scipy import linalg, signal

from fastlstm._core.checks.array_checks import Array

MAX_AR_ORDER = 512  # Imputation solves a Toeplitz system for each order up to this.
LEVEL_AR_COEFFICIENTS = (0.5, 0.9)
TREND_DAMPING_FACTORS = (0.8, 0.95, 1)
SEASONAL_DAMPING = 0.9  # For each period, of the seasons that change
PEAKED_SEASON_CONCENTRATION = 4
JITTER = 1e-7  # Keeps the covariance matrix positive definite
# An iteration takes cubic time, so long segments get fewer.
MIN_ITERATIONS = 10
MAX_ITERATIONS = 30
ITERATION_BUDGET = 6000
_NOISE = 0
_RANDOM_WALK = 1


def build_components(periods: Iterable[int], lag_count: int) -> Array:
    """Returns (components, lag_count): the autocorrelation of each component's differences."""
    lags = np.abs(np.arange(-1, lag_count + 1))
    # These are autocovariances of the values. A random walk has only a generalised one.
    levels = [lags == 0, -lags, *(coefficient**lags for coefficient in LEVEL_AR_COEFFICIENTS)]
    for period in periods:
        sinusoid = np.cos(2 * np.pi * lags / period)
        peaked = np.exp(PEAKED_SEASON_CONCENTRATION * sinusoid - PEAKED_SEASON_CONCENTRATION)
        for season in (lags % period == 0, sinusoid, peaked):
            levels += [season, season * SEASONAL_DAMPING ** (lags / period)]
    trends = [damping ** lags[1:-1] for damping in TREND_DAMPING_FACTORS]
    components = np.concatenate([-np.diff(np.array(levels, float), 2), trends])
    return np.asarray(components / components[:, :1])


def fit_autocovariance(segments: Array, periods: Iterable[int], lag_count: int) -> Array:
    """Maximises the likelihood of the rows of `segments`, each of which has its own scale.

    The result has at least `lag_count` lags, and at least those of a segment.
    """
    differences = np.diff(segments)
    differences = differences[differences.any(1)]
    size = differences.shape[1]
    components = build_components(periods, max(lag_count, size))
    autocovariance = components[_RANDOM_WALK]
    if not len(differences):
        return np.asarray(autocovariance)

    jitter = JITTER * (components[_NOISE] + components[_RANDOM_WALK])
    variances = np.full(len(components), 1 / len(components))
    lag_matrix = linalg.toeplitz(np.arange(size)).ravel()
    for _ in range(int(np.clip(ITERATION_BUDGET / size, MIN_ITERATIONS, MAX_ITERATIONS))):
        autocovariance = variances @ components + jitter
        precision = linalg.inv(linalg.toeplitz(autocovariance[:size]))
        solved = differences @ precision
        solved /= np.sqrt((solved * differences).mean(1, keepdims=True) * len(differences))
        # The gradient of the likelihood is zero at a fixed point of this multiplicative update.
        observed = components[:, :size] @ np.bincount(lag_matrix, (solved.T @ solved).ravel())
        expected = components[:, :size] @ np.bincount(lag_matrix, precision.ravel())
        variances *= np.maximum(observed, 0) / expected
        variances /= variances.sum()
    return np.asarray(autocovariance)


def compute_one_step_errors(segments: Array, autocovariance: Array) -> Array:
    """Returns each value but the first of each row, minus its forecast from the earlier ones."""
    cholesky = np.linalg.cholesky(linalg.toeplitz(autocovariance[: segments.shape[1] - 1]))
    innovations = linalg.solve_triangular(cholesky, np.diff(segments).T, lower=True)
    return np.asarray(innovations.T * cholesky.diagonal())


class StructuralModel:
    """Conditions the model on windows, which are rows with the latest value last.

    `autocovariance` has window + horizon - 1 lags.
    """

    def __init__(self, autocovariance: Array, window: int) -> None:
        self._autocovariance = autocovariance
        self._difference_count = window - 1
        self._get_ar_coefficients = cache(self._solve_yule_walker)

    def _solve_yule_walker(self, order: int) -> Array:
        """Predicts a difference from the `order` ones before it, the latest first."""
        autocovariance = self._autocovariance
        return np.asarray(
            linalg.solve_toeplitz(autocovariance[:order], autocovariance[1 : order + 1])
        )

    @cached_property
    def _cholesky(self) -> Array:
        return np.asarray(np.linalg.cholesky(linalg.toeplitz(self._autocovariance)))

    def impute(self, values: Array, is_missing: Array, history_lengths: Array) -> Array:
        """Replaces `values[is_missing]` in place by one-step forecasts.

        Returns the linear corrections that make each imputed run end at the next observation.
        `history_lengths[t]` is the number of steps up to t that belong to the same series.
        """
        corrected = values.copy()
        max_length = min(self._difference_count + 1, MAX_AR_ORDER)
        run_length = 0
        for step in np.flatnonzero(is_missing | np.roll(is_missing, 1)):
            past = corrected[step - min(history_lengths[step - 1], max_length) : step][::-1]
            forecast = past[0] + (past[:-1] - past[1:]) @ self._get_ar_coefficients(len(past) - 1)
            if is_missing[step]:
                values[step] = corrected[step] = forecast
                run_length += 1
            else:
                ramp = np.arange(1, run_length + 1) / (run_length + 1)
                corrected[step - run_length : step] += (values[step] - forecast) * ramp
                run_length = 0
        return np.asarray(corrected - values)

    def compute_innovations(self, windows: Array, lengths: Array) -> Array:
        """Returns uncorrelated differences, the latest first, and zeros beyond a row's length.

        Only the last `lengths` values of each row are valid.
        """
        size = windows.shape[1] - 1
        differences = np.diff(windows[:, ::-1]).T
        innovations = linalg.solve_triangular(self._cholesky[:size, :size], differences, lower=True)
        return np.asarray(innovations.T * (np.arange(1, size + 1) < lengths[:, None]))

    def backcast(self, windows: Array, lengths: Array) -> Array:
        """Returns the windows with the most likely values before their last `lengths` ones."""
        size = windows.shape[1] - 1
        differences = self.compute_innovations(windows, lengths) @ self._cholesky[:size, :size].T
        return np.concatenate([windows[:, -1:], differences], 1).cumsum(1)[:, ::-1]

    def compute_forecast_weights(self) -> Array:
        """Returns (window, horizon): the forecast is the product of a window with these."""
        size = self._difference_count
        past, future = np.split(self._cholesky[:, :size], [size])
        difference_weights = linalg.solve_triangular(past, future.cumsum(0).T, trans=1, lower=True)
        weights = -np.diff(difference_weights, axis=0, prepend=0, append=0)
        weights[-1] += 1
        return np.ascontiguousarray(weights)  # Bitwise identical results after loading

    def compute_error_deviations(self) -> Array:
        """The standard deviation of the error at each step ahead, for innovations of variance 1."""
        size = self._difference_count
        return np.asarray(linalg.norm(self._cholesky[size:, size:].cumsum(0), axis=1))

    def compute_error_growth(self, step_count: int) -> Array:
        """The error deviations for `step_count` steps, up to a factor, from the AR form."""
        coefficients = self._get_ar_coefficients(min(self._difference_count, MAX_AR_ORDER))
        impulse_response = signal.lfilter([1], np.r_[1, -coefficients], np.ones(step_count))
        return np.asarray(np.sqrt(np.square(impulse_response).cumsum()))
