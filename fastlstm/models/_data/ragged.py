"""Sequences of different lengths that are packed into one array."""

from collections.abc import Iterator

import numpy as np

from fastlstm._core.checks.array_checks import Array

TOKENS_PER_BATCH = 2**14  # In inference. It saturates the threads and fits in cache.


class RaggedLayout:
    """The start and the length of each sequence in a packed array."""

    def __init__(self, lengths: Array | list[int]) -> None:
        self.lengths = np.asarray(lengths, np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def get_padded_indices(self, sequence_indices: Array) -> tuple[Array, Array]:
        """Returns (sequences, steps) indices into the packed array, and False at the padding."""
        lengths = self.lengths[sequence_indices, None]
        steps = np.arange(lengths.max())
        is_valid = steps < lengths
        return np.where(is_valid, self.starts[sequence_indices, None] + steps, 0), is_valid

    def pad_sequences(self, packed: Array, sequence_indices: Array, fill_value: float) -> Array:
        indices, is_valid = self.get_padded_indices(sequence_indices)
        batch: Array = packed[indices]
        batch[~is_valid] = fill_value
        return batch

    def group_by_length(self, sequence_indices: Array | None = None) -> Iterator[Array]:
        """Yields inference batches of similar lengths, which minimises the padding."""
        remaining_indices = np.arange(len(self)) if sequence_indices is None else sequence_indices
        remaining_indices = remaining_indices[
            np.argsort(-self.lengths[remaining_indices], kind="stable")
        ]
        while len(remaining_indices):
            batch_size = max(TOKENS_PER_BATCH // self.lengths[remaining_indices[0]], 1)
            yield remaining_indices[:batch_size]
            remaining_indices = remaining_indices[batch_size:]

    def split_sequences(self, packed: Array) -> list[Array]:
        bounds = zip(self.starts, self.starts + self.lengths, strict=True)
        return [packed[start:end] for start, end in bounds]


def check_equal_lengths(y: RaggedLayout, X: RaggedLayout) -> None:
    if len(y) != len(X):
        raise ValueError(f"y has {len(y)} sequences, expected {len(X)} like X.")
    if len(mismatches := np.flatnonzero(y.lengths != X.lengths)):
        index = mismatches[0]
        raise ValueError(
            f"y[{index}] has {y.lengths[index]} items, expected {X.lengths[index]} like X[{index}]."
        )
