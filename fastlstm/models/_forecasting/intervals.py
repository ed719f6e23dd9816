"""Prediction intervals: quantiles of the validation errors, scaled to each origin."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._forecasting.error_scales import ErrorScales
from fastlstm.models._forecasting.ridge import PRIOR_SAMPLE_SIZE
from fastlstm.models._forecasting.windows import WindowBatch

# The structural model's quantiles count as this many errors of one step ahead.
QUANTILE_PRIOR_SAMPLE_SIZE = 30
# That model ignores its own misspecification, so its intervals get heavy tails and a margin.
PRIOR_DEGREES_OF_FREEDOM = 10
PRIOR_INFLATION = 1.25
SEASONAL_WEIGHTS = (0.5, 0.8, 0.95, 0.99, 0.999)
MIN_LOG_LIKELIHOOD_GAIN = 3.0  # For a season, with one error for each validation value


class Intervals(NamedTuple):
    """docs/model-files.md explains the fields."""

    offsets: Array
    period: int = 0
    seasonal_weight: float = 0.0
    widens_after_missing: bool = True

    def compute_offsets(self, scales: ErrorScales, batch: WindowBatch) -> Array:
        """Returns (origins, targets, horizon, quantiles), relative to the forecast."""
        factors = scales.compute_scales(batch)
        if self.period:
            ratios = scales.compute_variance_ratios(batch.origins, self.period)
            factors = factors * _compute_seasonal_factors(ratios, self.seasonal_weight)
        return np.asarray(factors[..., None] * self.offsets)


def _compute_seasonal_factors(variance_ratios: Array, weight: float) -> Array:
    return np.asarray(np.sqrt(weight * variance_ratios + 1 - weight))


def fit_intervals(
    errors: Array,
    variance_ratios: dict[int, Array],
    prior_deviations: Array,
    quantiles: Sequence[float],
) -> Intervals:
    """Fits (origins, targets, horizon) validation errors that ErrorScales has normalised.

    `variance_ratios` has an array like `errors` for each period that the intervals may follow.
    """
    period, weight = _select_season(errors, variance_ratios)
    if period:
        errors = errors / _compute_seasonal_factors(variance_ratios[period], weight)

    unit_quantiles = PRIOR_INFLATION * stats.t.ppf(quantiles, PRIOR_DEGREES_OF_FREEDOM)
    offsets = np.outer(prior_deviations, unit_quantiles)
    for step_index, step_errors in enumerate(errors.T):
        step_errors = step_errors[~np.isnan(step_errors)]
        if not (error_count := len(step_errors)):
            continue
        # The forecast may be far better than the structural model's, if enough errors show that.
        margin = 1 + PRIOR_SAMPLE_SIZE * (step_index + 1) / error_count
        deviation = min(
            prior_deviations[step_index], margin * np.sqrt(np.square(step_errors).mean())
        )
        share = error_count / (error_count + QUANTILE_PRIOR_SAMPLE_SIZE * np.sqrt(step_index + 1))
        empirical = np.quantile(step_errors, quantiles)
        offsets[step_index] = share * empirical + (1 - share) * deviation * unit_quantiles
    return Intervals(offsets, period, weight)


def _select_season(errors: Array, variance_ratios: dict[int, Array]) -> tuple[int, float]:
    """Returns the period and the weight with the best Laplace likelihood, or zeros."""
    is_scored = ~np.isnan(errors)
    magnitudes = np.abs(errors[is_scored])
    best = 0, 0.0
    if not magnitudes.any():
        return best
    value_count = len(magnitudes) / errors.shape[2]
    best_gain = MIN_LOG_LIKELIHOOD_GAIN
    for period, ratios in variance_ratios.items():
        for weight in SEASONAL_WEIGHTS:
            factors = _compute_seasonal_factors(ratios[is_scored], weight)
            relative_scale = np.mean(magnitudes / factors) / magnitudes.mean()
            gain = -value_count * (np.log(relative_scale) + np.log(factors).mean())
            if gain > best_gain:
                best_gain = gain
                best = period, weight
    return best
