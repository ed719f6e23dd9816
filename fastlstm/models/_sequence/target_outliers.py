"""Separates the extreme targets that X predicts from spikes, which would dominate the scale.

Their magnitudes do not distinguish the two, but out-of-fold predictions do.
"""

from collections.abc import Callable

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.outliers import TAIL_FRACTION, compute_fences

# Predicts clipped targets out of fold. Its second argument is True for rows with an outlier.
type CrossValidator = Callable[[Array, Array], Array]

# In a small set, the inner range omits up to this many targets at each end, and this fraction.
MAX_SPIKE_COUNT = 10
MAX_SPIKE_FRACTION = 0.1
# In widths of the inner range. The Huber loss is sufficient for targets within OUTLIER_DISTANCE.
OUTLIER_DISTANCE = 5.0
MIN_PREDICTED_DISTANCE = 1.0
MIN_PREDICTED_FRACTION = 0.5  # Below it, the outliers that were predicted are attributed to chance.
MIN_PREDICTABLE_COUNT = 3  # Fewer outliers never determine the scale.
MAX_RESIDUAL_RATIO = 2.0  # To the median absolute residual; about Huber's 1.345 standard deviations


def clip_spikes(targets: Array, cross_validate: CrossValidator) -> Array:
    """Clips the residual of each outlier that is not predicted. Other targets are unchanged."""
    fences = _compute_target_fences(targets, OUTLIER_DISTANCE)
    is_low = targets < fences[0]
    is_high = targets > fences[1]
    if not (is_low.any() or is_high.any()):
        return targets
    predictions = cross_validate(targets.clip(*fences), np.any(is_low | is_high, axis=1))
    thresholds = _compute_target_fences(targets, MIN_PREDICTED_DISTANCE)
    is_spike = _find_spikes(is_low, predictions < thresholds[0])
    is_spike |= _find_spikes(is_high, predictions > thresholds[1])
    residuals = targets - predictions
    max_residuals = MAX_RESIDUAL_RATIO * np.nanmedian(np.abs(residuals), axis=0)
    winsorized = predictions + residuals.clip(-max_residuals, max_residuals)
    non_spike_targets = np.where(is_spike, np.nan, targets)
    winsorized = winsorized.clip(
        np.nanmin(non_spike_targets, axis=0), np.nanmax(non_spike_targets, axis=0)
    )
    return np.where(is_spike, winsorized, targets)


def find_extreme_targets(targets: Array) -> Array:
    """Returns True for each row that has a value outside the fences of its column."""
    fences = compute_fences(targets, tail_fraction=MAX_SPIKE_FRACTION)
    return np.asarray(np.any((targets < fences[0]) | (targets > fences[1]), axis=1))


def _compute_target_fences(targets: Array, distance: float) -> Array:
    tail_fraction = np.clip(MAX_SPIKE_COUNT / len(targets), TAIL_FRACTION, MAX_SPIKE_FRACTION)
    fences = compute_fences(targets, distance, tail_fraction)
    # The inner range of a mostly constant column is empty, unless it omits fewer values.
    return np.where(np.isfinite(fences), fences, compute_fences(targets, distance, 0))


def _find_spikes(is_outlier: Array, is_predicted: Array) -> Array:
    is_predicted = is_predicted & is_outlier
    outlier_counts = is_outlier.sum(0)
    is_predictable = is_predicted.sum(0) >= MIN_PREDICTED_FRACTION * outlier_counts
    is_predictable &= outlier_counts >= MIN_PREDICTABLE_COUNT
    return np.asarray(is_outlier & ~(is_predicted & is_predictable))
