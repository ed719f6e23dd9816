"""Robust bounds for the columns of a table, which are insensitive to a few outliers."""

import numpy as np

from fastlstm._core.checks.array_checks import Array

TAIL_FRACTION = 0.02  # Values that are more frequent at one end are part of the inner range.
MIN_TAIL_COUNT = 2
MIN_VALUE_COUNT = 10  # Fewer values do not determine a range.
# In widths of the inner range. For normal data the fences are 14 standard deviations from the mean.
FENCE_DISTANCE = 3.0


def compute_fences(
    table: Array, distance: float = FENCE_DISTANCE, tail_fraction: float = TAIL_FRACTION
) -> Array:
    """Returns (2, columns): the inner range of each column, extended by `distance` widths.

    The inner range omits `tail_fraction` of the values at each end. The fences are infinite where
    that range is empty, as for a rare flag, or where there are too few values.
    """
    sorted_table = np.sort(table, axis=0)  # NaN sorts last.
    value_counts = np.count_nonzero(~np.isnan(table), axis=0)
    has_enough_values = value_counts >= MIN_VALUE_COUNT
    tail_counts = np.maximum((tail_fraction * value_counts).astype(int), MIN_TAIL_COUNT)
    tail_counts *= has_enough_values
    columns = np.arange(table.shape[1])
    low = sorted_table[tail_counts, columns].astype(float)
    high = sorted_table[value_counts - 1 - tail_counts, columns].astype(float)
    margin = distance * (high - low)
    is_bounded = has_enough_values & (high > low)
    return np.where(is_bounded, [low - margin, high + margin], [[-np.inf], [np.inf]])
