"""Passes a long sequence to the network as a few overlapping patches, which it learns faster."""

from typing import NamedTuple

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.outliers import compute_fences
from fastlstm.models._data.ragged import RaggedLayout

PATCH_COUNT = 24  # For a sequence of median length
MIN_PATCHED_LENGTH = 48  # A shorter median gives a stride below 2.
STRIDES_PER_PATCH = 2
NOISE_STANDARD_DEVIATION = 0.1
NOISE_RANGE = NOISE_STANDARD_DEVIATION * 12**0.5  # Uniform sampling is faster than normal.


class Patching(NamedTuple):
    size: int = 1
    stride: int = 1
    # Per input, the factor that scales its first differences to variance 1. None omits them.
    change_factors: Array | None = None

    @classmethod
    def fit(cls, inputs: Array, layout: RaggedLayout, has_spikes: bool) -> Patching:
        """`inputs` are the standardized steps of the training sequences."""
        median_length = np.median(layout.lengths)
        if median_length < MIN_PATCHED_LENGTH:
            return cls()
        stride = round(median_length / PATCH_COUNT)
        changes = _compute_differences(inputs, layout)
        if has_spikes:  # Otherwise a large change is a signal edge, and is not clipped.
            changes = changes.clip(*compute_fences(changes).astype(changes.dtype))
        deviations = changes.std(0)
        return cls(STRIDES_PER_PATCH * stride, stride, 1 / np.where(deviations > 0, deviations, 1))

    def append_changes(self, inputs: Array, layout: RaggedLayout) -> Array:
        if self.change_factors is None:
            return inputs
        return np.concatenate(
            [inputs, _compute_differences(inputs, layout) * self.change_factors], 1
        )

    def extract_patches(
        self,
        inputs: Array,
        layout: RaggedLayout,
        sequence_indices: Array,
        rng: np.random.Generator | None = None,
    ) -> tuple[Array, Array]:
        """Returns (sequences, patches, size * features), and each sequence's number of patches.

        With `rng`, each patched sequence is shifted by up to a stride, and gets noise.
        """
        rng = rng if self.size > 1 else None
        sequence_count = len(sequence_indices)
        last_steps = layout.lengths[sequence_indices, None] - 1
        patch_counts = last_steps[:, 0] // self.stride + 1
        patch_starts = self.stride * np.arange(patch_counts.max()) - (self.size - self.stride) // 2
        steps = (patch_starts[:, None] + np.arange(self.size)).ravel()
        if rng is not None:
            shifts = np.rint(self.stride * rng.uniform(-1, 1, (sequence_count, 1)))
            steps = steps + shifts.astype(int)
        steps = np.minimum(np.maximum(steps, 0), last_steps)
        x = inputs.take(layout.starts[sequence_indices, None] + steps, axis=0)
        if rng is not None:
            x += NOISE_RANGE * (rng.random(x.shape, np.float32) - 0.5)
        return x.reshape(sequence_count, -1, self.size * x.shape[2]), patch_counts


def _compute_differences(inputs: Array, layout: RaggedLayout) -> Array:
    changes = np.diff(inputs, axis=0, prepend=inputs[:1])
    changes[layout.starts] = 0
    return changes
