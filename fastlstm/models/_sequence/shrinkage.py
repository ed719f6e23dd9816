"""Shrinks predictions towards the mean, as far as out-of-fold predictions show overfitting."""

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._base.batches import HUBER_DELTA

# A slope within this many standard errors of 0 becomes 0. Noise exceeds it in 1 of 40 fits.
MIN_T_STATISTIC = 2.0
# Above this t-statistic, the signal is significant and early stopping is sufficient.
CLEAR_T_STATISTIC = 4.0
MIN_TARGET_COUNT = 10  # Fewer targets do not determine a slope.


def compute_shrinkage_factor(
    predictions: Array, targets: Array, weights: Array, was_validated: bool
) -> float:
    """Returns the slope of standardized `targets` on out-of-fold `predictions`, from 0 to 1.

    The slope is multiplied by 1 - (MIN_T_STATISTIC / t)**2, which is the non-negative garrote.
    """
    is_present = ~np.isnan(targets)
    target_count = np.count_nonzero(is_present)
    if target_count < MIN_TARGET_COUNT:
        return 1.0
    pairs = np.stack([predictions, targets])[:, is_present].clip(-HUBER_DELTA, HUBER_DELTA)
    covariance = np.cov(pairs, aweights=weights[is_present], ddof=0)
    if covariance[0, 1] <= 0:
        return 0.0
    slope = covariance[0, 1] / covariance[0, 0]
    residual_variance = covariance[1, 1] - slope * covariance[0, 1]
    slope_variance = residual_variance / (covariance[0, 0] * (target_count - 2))
    if was_validated and slope**2 > CLEAR_T_STATISTIC**2 * slope_variance:
        return 1.0
    return float(np.clip(slope - MIN_T_STATISTIC**2 * slope_variance / slope, 0, 1))
