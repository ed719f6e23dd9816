"""Packs prepared series into one array, and extracts normalised windows from it.

A window is given by its origin, the first row that it forecasts. Each target is measured from its
mean over the recent steps, in units of its spread (standard deviation) there, so that a series
outside its training range gives inputs like those of the training data.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import as_strided

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.ragged import RaggedLayout
from fastlstm.models._data.tables import forward_fill
from fastlstm.models._forecasting.preprocessing import PreparedSeries, Preprocessing
from fastlstm.models._forecasting.seasonality import find_short_period
from fastlstm.models._forecasting.spikes import MAX_SPIKE_LENGTH
from fastlstm.models._forecasting.structural import StructuralModel
from fastlstm.models._forecasting.window_config import WindowConfig

STEPS_PER_BATCH = 2**18  # In inference


class WindowBatch(NamedTuple):
    origins: Array
    history_lengths: Array  # (origins, targets, 1): the steps since a target's first value
    center: Array  # (origins, targets, 1)
    spread: Array  # (origins, targets, 1)
    past: Array  # (origins, targets, window), minus the centre
    future: Array  # (origins, targets, horizon), minus the centre
    normalized: Array  # (origins, steps, relative columns), from the first recent step on


class Windows:
    """The windows of some series. Only those of one batch are ever copied.

    The rows hold all series for the first column group, then all for the second, and so on, with
    padding around each series. Here, the targets are those of one group.
    """

    def __init__(
        self, config: WindowConfig, preprocessing: Preprocessing, series: list[PreparedSeries]
    ) -> None:
        self.config = config
        self.series = series
        self.group_count = len(config.column_groups)
        self.target_count = len(preprocessing.targets) // self.group_count
        self.structural_model = StructuralModel(config.autocovariance, config.window)
        self.padded_horizon = -(-config.horizon // config.patch_size) * config.patch_size
        self.lengths = np.array([len(prepared.table) for prepared in series])

        layout = RaggedLayout(config.window + self.lengths + self.padded_horizon)
        self.starts = layout.starts + config.window
        self.rows_per_group = int(layout.lengths.sum())
        self.segment_starts = self.repeat_for_groups(layout.starts)
        self.segment_indices = np.arange(len(self.segment_starts)).repeat(
            np.tile(layout.lengths, self.group_count)
        )

        packed = self.pack([prepared.table for prepared in series], len(preprocessing.scaling.mean))
        # (rows, columns of a group), with NaN for missing values and padding
        self.table = np.concatenate(packed[:, config.column_groups].swapaxes(0, 1))
        relative_table = self.table[:, config.relative_columns]
        self.is_observed = ~np.isnan(relative_table[:, : self.target_count]).T
        forward_filled = forward_fill(relative_table, self.segment_starts)
        self.history_lengths = self._count_history(forward_filled[:, : self.target_count])
        self.values = self._fill_leading_rows(forward_filled)
        self._corrections = self._impute_targets() if config.imputes_targets else None
        self.spikes = self.pack_targets([prepared.spikes for prepared in series])

    def pack(self, tables: Sequence[Array | None], column_count: int) -> Array:
        """Returns (rows of one group, column_count), with NaN where no table has a row."""
        packed = np.full((self.rows_per_group, column_count), np.nan)
        for start, length, table in zip(self.starts, self.lengths, tables, strict=True):
            if table is not None:
                packed[start : start + length] = table[:length]
        return packed

    def pack_targets(self, tables: Sequence[Array | None]) -> Array | None:
        """Returns (targets, rows) from each series' (steps, all targets), unless all are None."""
        if all(table is None for table in tables):
            return None
        packed = self.pack(tables, self.group_count * self.target_count)
        by_group = packed.reshape(-1, self.group_count, self.target_count)
        return np.ascontiguousarray(by_group.T).reshape(self.target_count, -1)

    def _count_history(self, filled_targets: Array) -> Array:
        """Returns (rows, targets): the steps from a target's first value up to each row."""
        counts = np.cumsum(~np.isnan(filled_targets), axis=0)
        return np.asarray(counts - counts[self.segment_starts][self.segment_indices])

    def _fill_leading_rows(self, forward_filled: Array) -> Array:
        """Returns (columns, rows). An origin before a target's first value gives no forecast."""
        reversed_starts = len(forward_filled) - self.segment_starts[1:]
        return np.ascontiguousarray(
            np.nan_to_num(forward_fill(forward_filled[::-1], reversed_starts)[::-1]).T
        )

    def _impute_targets(self) -> Array | None:
        """Imputes `values` in place. Returns the corrections for runs that have ended."""
        is_past = np.zeros(self.rows_per_group, bool)
        for start, prepared in zip(self.starts, self.series, strict=True):
            past_length = prepared.origins[-1] if len(prepared.origins) else len(prepared.table)
            is_past[start : start + past_length] = True
        is_missing = ~self.is_observed & (self.history_lengths.T > 0)
        is_missing &= np.tile(is_past, self.group_count)
        if not is_missing.any():
            return None
        targets = self.values[: self.target_count]
        impute = self.structural_model.impute
        return np.array(list(map(impute, targets, is_missing, self.history_lengths.T, strict=True)))

    def repeat_for_groups(self, rows: Array) -> Array:
        return np.add.outer(self.rows_per_group * np.arange(self.group_count), rows).ravel()

    def split_into_batches(self, origins: Array) -> list[Array]:
        return np.array_split(origins, 1 + len(origins) * self.config.window // STEPS_PER_BATCH)

    def map_batches(
        self,
        origins: Array,
        function: Callable[[WindowBatch], Sequence[Array]],
        keeps_latest_spikes: bool = False,
    ) -> list[Array]:
        """Concatenates each of the arrays that `function` returns for the batches of `origins`."""
        results = [
            function(self.extract_batch(batch_origins, self.config.window, keeps_latest_spikes))
            for batch_origins in self.split_into_batches(origins)
        ]
        return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]

    def extract_batch(
        self, origins: Array, window: int, keeps_latest_spikes: bool = False
    ) -> WindowBatch:
        """A forecast keeps the latest spikes, which cannot be classified as isolated yet."""
        config = self.config
        target_count = self.target_count
        first_recent = window - config.recent_steps
        values = extract_spans(self.values, origins - window, window + self.padded_horizon)
        # These are views, so they follow each change of `values`.
        past = values[:, :target_count, :window]
        future = values[:, :target_count, window : window + config.horizon]
        recent = values[..., first_recent:window]

        if self._corrections is not None:
            # The value after a run of missing ones may be used only if it is in the window.
            is_observed = extract_spans(self.is_observed, origins - window, window)
            has_ended = np.logical_or.accumulate(is_observed[..., ::-1], 2)[..., ::-1]
            past += has_ended * extract_spans(self._corrections, origins - window, window)
        if keeps_latest_spikes and self.spikes is not None:
            step_count = min(MAX_SPIKE_LENGTH, window)
            spikes = extract_spans(self.spikes, origins - step_count, step_count)
            np.copyto(past[..., -step_count:], spikes, where=~np.isnan(spikes))
        history_lengths = self.history_lengths[origins - 1]
        if (is_short := history_lengths < window).any():
            past[is_short] = self.structural_model.backcast(
                past[is_short], history_lengths[is_short]
            )

        center = recent.sum(2, keepdims=True) / config.recent_steps
        values -= center
        spread = np.sqrt(np.square(recent).sum(2) / config.recent_steps)
        spread = np.maximum(spread, config.min_spreads)[..., None]
        return WindowBatch(
            origins=origins,
            history_lengths=history_lengths[..., None],
            center=center[:, :target_count],
            spread=spread[:, :target_count],
            past=past,
            future=future,
            normalized=(values[..., first_recent:] / spread).swapaxes(1, 2),
        )

    @cached_property
    def error_scales(self) -> Array:
        """(rows, targets, 1): the error scales, which give all series equal weight.

        They are proportional to the RMS change over most of a horizon, excluding seasonality.
        """
        horizon = self.config.horizon
        period = find_short_period(self.config.autocovariance)
        lag = period * max(horizon // period, 1) if period else horizon // 2 + 1
        observed = np.where(self.is_observed, self.values[: self.target_count], np.nan)
        frame = pd.DataFrame(observed.T)
        scales = spreads = frame.groupby(self.segment_indices).std(ddof=0).to_numpy()
        changes = np.sqrt((frame.diff(lag) ** 2).groupby(self.segment_indices).mean().to_numpy())
        if (is_changing := changes > 0).any():
            median_ratio = np.median(spreads[is_changing] / changes[is_changing])
            scales = np.fmax(changes * median_ratio, spreads / 5)
        scales = np.fmax(scales, self.config.min_spreads[: self.target_count])
        return np.asarray(scales)[self.segment_indices, :, None]


def extract_spans(lines: Array, starts: Array, length: int) -> Array:
    """Returns a copy of `lines[:, start : start + length]` for each start."""
    shape = (lines.shape[1] - length + 1, len(lines), length)  # sliding_window_view is slower.
    return np.asarray(as_strided(lines, shape, (lines.strides[1], *lines.strides))[starts])
