"""Encodes windows as inputs of the network, and decodes its outputs.

The network reads the recent steps of a window in patches. With known columns, the patches continue
through the horizon, and it gives an output for each. Every patch also has the context, which is the
window's centre and spread, so that the network can learn mean reversion.
"""

import math

import numpy as np

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.tables import forward_fill
from fastlstm.models._forecasting.preprocessing import Preprocessing
from fastlstm.models._forecasting.windows import WindowBatch, Windows, extract_spans

# An exact context would identify the windows of a short series, which causes overfitting.
CONTEXT_NOISE = 0.3
CALENDAR_DROPOUT = 0.2  # So that a history may come without dates


class WindowEncoder:
    """`static` is (series, attributes), in standard units."""

    def __init__(self, windows: Windows, preprocessing: Preprocessing, static: Array) -> None:
        self.windows = windows
        self.reads_future = bool(len(preprocessing.known))
        self._static = static
        groups = windows.config.column_groups
        flagged_columns = np.flatnonzero(preprocessing.scaling.has_missing_values[groups].any(0))
        forward_filled = np.nan_to_num(forward_fill(windows.table, windows.segment_starts))
        missing_flags = np.isnan(windows.table[:, flagged_columns])
        self._features = np.concatenate([forward_filled, missing_flags], 1, dtype=np.float32)
        self._is_known = np.isin([*groups[0], *groups[0, flagged_columns]], preprocessing.known)
        clock_seconds_by_series = [prepared.clock_seconds for prepared in windows.series]
        self._clock_seconds = windows.pack(
            [
                seconds if seconds is None else seconds[:, None]
                for seconds in clock_seconds_by_series
            ],
            1,
        )

    def compute_context(self, batch: WindowBatch) -> Array:
        """Returns (origins, 2 * targets): the centres, and then the logarithms of the spreads."""
        config = self.windows.config
        log_spread = (
            np.log(batch.spread / config.min_spreads[: self.windows.target_count, None]) / 2
        )
        context = np.concatenate([batch.center * (batch.history_lengths > 0), log_spread], 1)
        return np.asarray(context[..., 0].clip(*config.context_bounds))

    def encode_inputs(self, batch: WindowBatch, rng: np.random.Generator | None = None) -> Array:
        """Returns (origins, patches, features). Training passes `rng`, for augmentation."""
        patches = self._encode_patches(batch)
        origin_count, patch_count, _ = patches.shape
        parts = [patches]
        if self.reads_future:
            config = self.windows.config
            is_future = np.arange(patch_count) * config.patch_size >= config.recent_steps
            parts.append(np.broadcast_to(is_future[:, None], (origin_count, patch_count, 1)))
        parts.append(self._encode_constants(batch, rng)[:, None].repeat(patch_count, 1))
        return np.concatenate(parts, 2, dtype=np.float32)

    def _encode_patches(self, batch: WindowBatch) -> Array:
        config = self.windows.config
        recent_steps = config.recent_steps
        step_count = recent_steps + (self.windows.padded_horizon if self.reads_future else 0)
        x = extract_spans(self._features.T, batch.origins - recent_steps, step_count).swapaxes(1, 2)
        x[..., config.relative_columns] = batch.normalized[:, :step_count]
        x[:, recent_steps:] *= self._is_known
        x[:, recent_steps + config.horizon :] = 0
        return x.reshape(len(x), step_count // config.patch_size, config.patch_size * x.shape[2])

    def _encode_constants(self, batch: WindowBatch, rng: np.random.Generator | None) -> Array:
        windows = self.windows
        context = self.compute_context(batch)
        seconds = self._clock_seconds[(batch.origins - 1) % windows.rows_per_group]
        phases = 2 * np.pi * seconds / windows.config.calendar_cycles
        calendar = np.where(np.isnan(seconds), 0, np.hstack([np.sin(phases), np.cos(phases)]))
        if rng is not None:
            context += CONTEXT_NOISE * rng.standard_normal(context.shape)
            calendar *= rng.random((len(calendar), 1)) > CALENDAR_DROPOUT
        static = self._static[windows.segment_indices[batch.origins] % len(windows.series)]
        return np.concatenate([context, static, calendar], 1)

    def encode_outputs(self, values: Array, fill_value: float) -> Array:
        """Gives (origins, targets, horizon) the shape of the network's output."""
        config = self.windows.config
        by_step = values.swapaxes(1, 2)
        if not self.reads_future:
            return by_step.reshape(len(values), -1)
        padding = (config.recent_steps, self.windows.padded_horizon - config.horizon)
        by_step = np.pad(by_step, ((0, 0), padding, (0, 0)), constant_values=fill_value)
        return by_step.reshape(len(values), by_step.shape[1] // config.patch_size, -1)

    def predict_components(
        self, network: nn.Sequential, batch: WindowBatch, linear_weights: Array
    ) -> tuple[Array, Array]:
        """Returns the linear forecast and the network's correction, both like `batch.future`."""
        config = self.windows.config
        target_count = self.windows.target_count
        linear = np.tensordot(batch.past, linear_weights, 1)
        y, _ = network(self.encode_inputs(batch))
        y = y.reshape(len(y), math.prod(y.shape[1:]) // target_count, target_count).swapaxes(1, 2)
        if self.reads_future:
            y = y[..., config.recent_steps : config.recent_steps + config.horizon]
        output = batch.spread * y
        return linear, output if config.is_residual else output - linear
