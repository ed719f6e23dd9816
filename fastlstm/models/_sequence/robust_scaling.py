"""Scales the inputs so that spikes do not determine their scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.outliers import compute_fences
from fastlstm.models._data.scaling import Scaling
from fastlstm.models._data.tables import Column
from fastlstm.models._sequence.target_outliers import MIN_PREDICTABLE_COUNT

LOG_SCALE = 10.0  # In standard deviations. A spike of 1e6 of them becomes about 130.


class TailCompression(NamedTuple):
    """A map that is the identity between the fences, and logarithmic beyond them.

    Unlike clipping, it keeps the order of rare large values.
    """

    fences: Array  # (2, columns); infinite on a side without spikes in the training data
    log_scale: Array  # An excess d over a fence becomes log_scale * log(1 + d / log_scale).

    def compress_tails(self, table: Array) -> Array:
        clipped = table.clip(*self.fences)
        excess = (table - clipped) / self.log_scale
        return np.asarray(clipped + self.log_scale * np.sign(excess) * np.log1p(np.abs(excess)))


def fit_robust_scaling(
    steps: Array, has_extreme_target: Array, columns: Sequence[Column] | None
) -> tuple[Scaling, TailCompression | None]:
    """The Scaling applies to the compressed steps. The compression is None without spikes."""
    fences = compute_fences(steps)
    has_low_spikes = _has_spikes(-steps, -fences[0], has_extreme_target)
    has_high_spikes = _has_spikes(steps, fences[1], has_extreme_target)
    if not (has_low_spikes.any() or has_high_spikes.any()):
        return Scaling.fit("X", steps, columns), None
    fences = np.where([has_low_spikes, has_high_spikes], fences, [[-np.inf], [np.inf]])
    scaling = Scaling.fit("X", steps.clip(*fences), columns)
    compression = TailCompression(fences, LOG_SCALE * scaling.scale)
    bounds = np.stack([np.nanmin(steps, axis=0), np.nanmax(steps, axis=0)])
    return scaling._replace(bounds=compression.compress_tails(bounds)), compression


def _has_spikes(steps: Array, upper_fences: Array, has_extreme_target: Array) -> Array:
    """For each column, whether it has values above its fence that are not a signal.

    They are a signal if at least MIN_PREDICTABLE_COUNT, including the largest, coincide with
    extreme targets. The network learns their magnitude best on the unclipped scale.
    """
    is_outlier = steps > upper_fences
    coinciding_counts = np.count_nonzero(is_outlier[has_extreme_target], axis=0)
    largest_indices = np.where(is_outlier, steps, -np.inf).argmax(0)
    is_signal = (coinciding_counts >= MIN_PREDICTABLE_COUNT) & has_extreme_target[largest_indices]
    return np.asarray(is_outlier.any(0) & ~is_signal)
