"""Splits the windows for validation, fits the ridge regression, and makes the batches."""

import numpy as np
from scipy import ndimage

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._base.batches import HUBER_DELTA, Batch, Epoch, Split, make_shuffled_epoch
from fastlstm.models._forecasting.network_inputs import WindowEncoder
from fastlstm.models._forecasting.ridge import RegressionData, fit_ridge
from fastlstm.models._forecasting.windows import WindowBatch, extract_spans

# Neighbouring windows are nearly equal, so a large set is only sampled.
MAX_EPOCH_WINDOWS = 16_000
MAX_VALIDATION_WINDOWS = 5_000
MAX_REGRESSION_EXAMPLES = 30_000
MAX_REGRESSION_VALUES = 20_000_000
CONTEXT_SAMPLE_SIZE = 2000


class Examples:
    """The forecasts of the observed values in the rows `is_included` of some windows."""

    def __init__(
        self, encoder: WindowEncoder, is_included: Array | bool, max_count: int | None = None
    ) -> None:
        self.encoder = encoder
        self.windows = windows = encoder.windows
        self.linear_weights = windows.config.linear_weights
        self._is_scored = windows.is_observed & is_included
        self._spikes = (
            None if windows.spikes is None else np.where(is_included, windows.spikes, np.nan)
        )
        # The order is random, because a stride could coincide with a season.
        self.origins = np.random.default_rng(0).permutation(self._find_origins())[:max_count]
        span = windows.config.window + windows.config.horizon
        max_examples = min(MAX_REGRESSION_EXAMPLES, MAX_REGRESSION_VALUES // span)
        self.sampled_origins = self.origins[: max_examples // windows.target_count + 1]

    def _find_origins(self) -> Array:
        """An origin needs a scored value in its horizon, a recent value, and enough history."""
        windows = self.windows
        horizon = windows.config.horizon
        recent_steps = windows.config.recent_steps
        has_target = ndimage.maximum_filter1d(
            self._is_scored.any(0), horizon, origin=-(horizon // 2)
        )
        has_recent_value = ndimage.maximum_filter1d(
            windows.is_observed.any(0), recent_steps, origin=(recent_steps - 1) // 2
        )
        min_lengths = np.tile(np.clip(windows.lengths // 3, 1, recent_steps), windows.group_count)
        has_history = windows.history_lengths.max(1) >= min_lengths[windows.segment_indices]
        return np.flatnonzero(has_target[1:] & (has_recent_value & has_history)[:-1]) + 1

    def get_targets(self, batch: WindowBatch) -> Array:
        """Returns `batch.future`, with NaN where it is not scored or has no history."""
        is_scored = extract_spans(self._is_scored, batch.origins, batch.future.shape[2])
        return np.where(is_scored & (batch.history_lengths > 0), batch.future, np.nan)

    def collect_regression_data(self) -> RegressionData:
        def normalize_batch(batch: WindowBatch) -> list[Array]:
            mean = batch.past.mean(2, keepdims=True)
            scales = self.windows.error_scales[batch.origins]
            is_scored = ~np.isnan(self.get_targets(batch))
            return [(batch.past - mean) / scales, (batch.future - mean) / scales, is_scored]

        arrays = self.windows.map_batches(self.sampled_origins, normalize_batch)
        return RegressionData(*(array.reshape(-1, array.shape[2]) for array in arrays))

    def make_batch(self, origins: Array, rng: np.random.Generator | None = None) -> Batch:
        config = self.windows.config
        window = config.window if config.is_residual else config.recent_steps
        batch = self.windows.extract_batch(origins, window)
        targets = self.get_targets(batch)
        # One spike would dominate the validation loss, so spikes are training targets only.
        if rng is not None and self._spikes is not None:
            spikes = extract_spans(self._spikes, origins, config.horizon) - batch.center
            targets = np.where(np.isnan(spikes), targets, spikes)
        if config.is_residual:
            targets -= np.tensordot(batch.past, self.linear_weights, 1)
        targets = self.encoder.encode_outputs(targets / batch.spread, np.nan)

        # The outputs are in units of the window's spread, and the loss in those of the series.
        relative_spread = (batch.spread / self.windows.error_scales[origins]).swapaxes(1, 2)
        step_count = targets[0].size // self.windows.target_count
        relative_spread = relative_spread.repeat(step_count, 1).reshape(targets.shape)
        return Batch(
            self.encoder.encode_inputs(batch, rng),
            targets,
            weights=np.square(relative_spread),
            huber_delta=HUBER_DELTA / relative_spread,
        )

    def make_epoch(self, batch_size: int | None) -> Epoch:
        return make_shuffled_epoch(self.origins, batch_size, self.make_batch, MAX_EPOCH_WINDOWS)


class ForecastTrainingData:
    """Validates on `validation_encoder`, or else on the last `validation_fraction` of each series.

    `config` is that of the windows, with the fitted linear weights and context bounds.
    """

    def __init__(
        self,
        encoder: WindowEncoder,
        validation_fraction: float,
        validation_encoder: WindowEncoder | None,
    ) -> None:
        windows = encoder.windows
        self._combined = Examples(encoder, True)
        if not len(self._combined.origins):
            raise ValueError(
                f"series is too short, or has too many missing values: its {windows.lengths.sum()} "
                "steps give 0 training windows, expected at least 1 observed value with a history."
            )
        training_lengths = np.ceil((1 - validation_fraction) * windows.lengths)
        training_ends = windows.repeat_for_groups(windows.starts + training_lengths)
        is_validation_row = np.arange(len(windows.table)) >= training_ends[windows.segment_indices]
        training_split = Examples(encoder, ~is_validation_row)
        validation_split = Examples(
            encoder, is_validation_row & bool(len(training_split.origins)), MAX_VALIDATION_WINDOWS
        )

        validation_data = validation_split.collect_regression_data()
        training_split.linear_weights, self._combined.linear_weights = fit_ridge(
            training_split.collect_regression_data(), validation_data, windows.config.linear_weights
        )
        self.validation = validation_split
        if validation_encoder is not None:
            self.validation = Examples(validation_encoder, True, MAX_VALIDATION_WINDOWS)
            validation_data = self.validation.collect_regression_data()
        self.sample_size = validation_data.estimate_sample_size()
        if validation_encoder is not None and not self.sample_size:
            raise ValueError(
                "validation_data has 0 usable targets in "
                f"{validation_encoder.windows.lengths.sum()} steps, expected at least 1: it is too "
                "short, or has only missing values."
            )
        self._has_validation_split = validation_encoder is None and self.sample_size > 0
        self._training = training_split if self._has_validation_split else self._combined
        self.validation.linear_weights = self._training.linear_weights

        (context,) = windows.map_batches(
            self._combined.origins[:CONTEXT_SAMPLE_SIZE],
            lambda batch: [encoder.compute_context(batch)],
        )
        self.config = windows.config._replace(
            linear_weights=self._combined.linear_weights,
            context_bounds=np.array([context.min(0), context.max(0)]),
        )
        windows.config = self.validation.windows.config = self.config

    def make_split(self, batch_size: int | None, early_stopping: bool) -> Split:
        training = self._training.make_epoch(batch_size)
        combined = self._combined.make_epoch(batch_size) if self._has_validation_split else None
        if not self.sample_size or (self._has_validation_split and not early_stopping):
            return Split(training, None, combined)
        origins = self.validation.windows.split_into_batches(self.validation.origins)
        batches = [self.validation.make_batch(batch_origins) for batch_origins in origins]
        return Split(training, batches.__iter__, combined)
