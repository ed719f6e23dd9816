"""Finds isolated spikes, which are outliers to the level and the seasonality of their series.

A window holds an imputed value instead of a spike, so that the spike is not extrapolated. The spike
remains a target of the network, and counts in scores and backtests.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data import outliers
from fastlstm.models._forecasting.seasonality import detect_periods

MAX_SPIKE_LENGTH = 2  # A longer run of extreme values is a change of level.
MIN_DRIFTING_PERIOD = 52  # A year is not a whole number of weeks or days.
_NEIGHBOUR_SEASONS = np.array([-2, -1, 1, 2])


class SpikeRule(NamedTuple):
    columns: Array  # The indices of those that are checked
    periods: tuple[int, ...]  # An extreme value that recurs at one of these is seasonal.
    bounds: Array | None = None  # (2, columns): a value in this range of the fit is never a spike.
    fence_distance: float = outliers.FENCE_DISTANCE
    tail_fraction: float = outliers.TAIL_FRACTION

    def find_spikes(self, table: Array) -> Array:
        """Returns a mask like `table`, which is one series."""
        is_spike = np.zeros(table.shape, bool)
        values = table[:, self.columns]
        is_extreme = True if self.bounds is None else _is_outside(values, self.bounds)
        if not np.any(is_extreme):
            return is_spike
        fences = outliers.compute_fences(values, self.fence_distance, self.tail_fraction)
        is_extreme = is_extreme & _is_outside(values, fences)
        for index in np.flatnonzero(is_extreme.any(0)):
            is_isolated = self._find_isolated_spikes(values[:, index], is_extreme[:, index])
            is_spike[:, self.columns[index]] = is_isolated
        return is_spike

    def _find_isolated_spikes(self, values: Array, is_extreme: Array) -> Array:
        is_level = ndimage.binary_opening(is_extreme, np.ones(MAX_SPIKE_LENGTH + 1))
        is_isolated = is_extreme & ~is_level
        is_observed = ~np.isnan(values)
        periods = {*self.periods, *detect_periods(is_extreme.astype(float))} - {0}
        for period in periods:
            matches = (
                ndimage.binary_dilation(is_extreme) if period >= MIN_DRIFTING_PERIOD else is_extreme
            )
            steps = np.flatnonzero(is_isolated)
            neighbours = steps[:, None] + period * _NEIGHBOUR_SEASONS
            is_valid = (neighbours >= 0) & (neighbours < len(values))
            neighbours = np.where(is_valid, neighbours, 0)
            is_valid &= is_observed[neighbours]
            is_seasonal = 2 * (matches[neighbours] & is_valid).sum(1) > is_valid.sum(1)
            is_isolated[steps[is_seasonal]] = False
        return np.asarray(is_isolated)


def _is_outside(values: Array, bounds: Array) -> Array:
    return np.asarray((values < bounds[0]) | (values > bounds[1]))
