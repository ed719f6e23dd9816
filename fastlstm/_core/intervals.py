"""The union of half-open intervals, for the forecaster's calendar and its migration."""

import numpy as np

from fastlstm._core.checks.array_checks import Array


def merge_intervals(intervals: Array, max_end: float) -> Array:
    """Returns the (n, 2) array of [start, end) sorted, disjoint and clipped to `max_end`."""
    if not len(intervals):
        return np.empty((0, 2))
    starts, ends = intervals[np.argsort(intervals[:, 0])].T
    ends = np.maximum.accumulate(ends).clip(max=max_end)
    is_first = np.r_[True, starts[1:] > ends[:-1]]
    return np.stack([starts[is_first], ends[np.roll(is_first, -1)]], axis=1, dtype=float)
