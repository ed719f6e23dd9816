"""Scales inputs and targets to mean 0 and variance 1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.preprocessing import StandardScaler

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.tables import Column, forward_fill


class Scaling(NamedTuple):
    mean: Array
    scale: Array
    has_missing_values: Array  # These columns get a second input, which is 1 at a missing value.
    bounds: Array  # (2, columns): the minimum and maximum of the table that was fitted

    @classmethod
    def fit(cls, name: str, table: Array, columns: Sequence[Column] | None = None) -> Scaling:
        is_missing = np.isnan(table)
        if len(empty_indices := np.flatnonzero(is_missing.all(0))):
            column = columns[empty_indices[0]] if columns else int(empty_indices[0])
            raise ValueError(
                f"Column {column!r:.60} of {name} has only missing values in its {len(table)} "
                "training rows, expected at least 1 number."
            )
        # The memory order changes the summation order, and therefore the rounding.
        scaler = StandardScaler().fit(np.ascontiguousarray(table))
        bounds = np.stack([np.nanmin(table, 0), np.nanmax(table, 0)], dtype=float)
        return cls(scaler.mean_, scaler.scale_, np.asarray(is_missing.any(0)), bounds)

    def standardize(self, table: Array, dtype: type = np.float32) -> Array:
        return np.asarray((table - self.mean) / self.scale, dtype)

    def make_inputs(self, table: Array, starts: Array) -> Array:
        """The network's inputs for packed sequences, with missing values filled and flagged."""
        margin = np.ptp(self.bounds, axis=0) + self.scale
        clipped = table.clip(self.bounds[0] - margin, self.bounds[1] + margin)
        values = np.nan_to_num(forward_fill(self.standardize(clipped), starts), copy=False)
        if not self.has_missing_values.any():
            return values
        flags = np.isnan(table[:, self.has_missing_values])
        return np.concatenate([values, flags], 1, dtype=np.float32)
