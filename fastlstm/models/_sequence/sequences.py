"""Packed sequences, and their padding: the trailing steps in which every value is NaN."""

from typing import NamedTuple

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.missing_values import mask_missing_values
from fastlstm.models._data.ragged import RaggedLayout


class Sequences(NamedTuple):
    steps: Array  # (steps of all sequences, features)
    layout: RaggedLayout
    is_rectangular: bool = False  # Whether they were given as one array

    @classmethod
    def from_array(cls, array: Array) -> Sequences:
        """`array` is (sequences, steps, features)."""
        sequence_count, step_count, feature_count = array.shape
        layout = RaggedLayout(np.full(sequence_count, step_count))
        return cls(array.reshape(-1, feature_count), layout, is_rectangular=True)

    def select_sequences(self, is_selected: Array) -> Sequences:
        if is_selected.all():
            return self
        lengths = self.layout.lengths
        return Sequences(
            self.steps[is_selected.repeat(lengths)], RaggedLayout(lengths[is_selected])
        )

    def mask_sentinels(self, sentinels: list[list[float]]) -> Sequences:
        return self._replace(steps=mask_missing_values(self.steps, sentinels))

    def has_padding(self) -> bool:
        last_steps = self.steps[self.layout.starts + self.layout.lengths - 1]
        return bool(np.isnan(last_steps).all(1).any())

    def compute_unpadded_lengths(self) -> Array:
        """A sequence that is entirely NaN keeps one step, since the network needs one."""
        if not self.has_padding():
            return self.layout.lengths
        has_value = ~np.isnan(self.steps).all(1)
        prefix_lengths = np.where(has_value, self._get_step_indices() + 1, 1)
        return np.maximum.reduceat(prefix_lengths, self.layout.starts)

    def get_prefix_mask(self, lengths: Array) -> Array:
        """Returns True for the first `lengths` steps of each sequence."""
        return self._get_step_indices() < lengths.repeat(self.layout.lengths)

    def truncate_sequences(self, lengths: Array) -> Sequences:
        if np.array_equal(lengths, self.layout.lengths):
            return self
        return Sequences(self.steps[self.get_prefix_mask(lengths)], RaggedLayout(lengths))

    def strip_padding(self) -> Sequences:
        return self.truncate_sequences(self.compute_unpadded_lengths())

    def _get_step_indices(self) -> Array:
        return np.arange(len(self.steps)) - self.layout.starts.repeat(self.layout.lengths)
