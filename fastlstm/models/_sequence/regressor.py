"""Predicts numbers for each sequence, or for each step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._base.training import Trainer
from fastlstm.models._data.missing_values import mask_missing_values, resolve_missing_values
from fastlstm.models._data.outliers import FENCE_DISTANCE
from fastlstm.models._data.ragged import check_equal_lengths
from fastlstm.models._data.scaling import Scaling
from fastlstm.models._data.tables import TableLike
from fastlstm.models._sequence.estimator import Examples, SequenceEstimator
from fastlstm.models._sequence.inputs import read_inputs
from fastlstm.models._sequence.sequences import Sequences
from fastlstm.models._sequence.shrinkage import MIN_TARGET_COUNT, compute_shrinkage_factor
from fastlstm.models._sequence.splitting import make_folds
from fastlstm.models._sequence.target_outliers import clip_spikes, find_extreme_targets
from fastlstm.models._sequence.targets import (
    Targets,
    read_targets,
    read_weights,
    strip_common_padding,
)

FOLD_COUNT = 3  # Each fold costs one more fit.
# With fewer targets, early stopping does not prevent overfitting, so the predictions are shrunk,
MIN_TARGETS_WITHOUT_SHRINKAGE = 300
# unless the validation loss is below this value. Predicting the mean gives about 1.
MAX_LOSS_WITHOUT_SHRINKAGE = 0.25


@dataclass(kw_only=True, repr=False, eq=False)
class SequenceRegressor(MultiOutputMixin, RegressorMixin, SequenceEstimator):  # type: ignore[misc]
    """Predicts numbers for each sequence, or for each step. docs/models.md lists the settings.

    X is as for SequenceClassifier. y is (N,) or (N, K), or has a target for each step: (N, T),
    (N, T, K), or a list of (T,) or (T, K). A NaN target is ignored.

    Args:
        missing_values: The numbers that mean NaN: one or a list for X and y, or a dict by feature
            for X.
        per_step: Whether y has a target for each step. None takes that from its shape, which
            must not be (N, T).
    """

    per_step: bool | None = None

    def predict(self, X: TableLike) -> Array | list[Array]:
        """Shaped like the y of `fit`. Targets for each step of a list are returned as a list."""
        sequences = read_inputs(self, X)
        predictions = self._compute_predictions(sequences).reshape(-1, *self.target_shape_)
        if not self.per_step_:
            return predictions
        if sequences.is_rectangular:
            return predictions.reshape(len(sequences.layout), -1, *self.target_shape_)
        return sequences.layout.split_sequences(predictions)

    def score(self, X: TableLike, y: TableLike, sample_weight: ArrayLike | None = None) -> float:
        """R², averaged over the K outputs. Missing targets are omitted."""
        sequences, targets = self._read_targets_with_fitted_schema(read_inputs(self, X), y)
        weights = read_weights(sample_weight, len(sequences.layout))
        weights = self._repeat_for_targets(weights, sequences)
        predictions = self._compute_predictions(sequences)
        scores = []
        for actual, predicted in zip(targets.T, predictions.T, strict=True):
            is_present = ~np.isnan(actual)
            if is_present.any():
                score = r2_score(
                    actual[is_present], predicted[is_present], sample_weight=weights[is_present]
                )
                scores.append(score)
        return float(np.mean(scores))

    def _fit_targets(self, X: Sequences, y: TableLike, has_weight: Array) -> tuple[Examples, Array]:
        per_step = (
            None
            if self.per_step is None
            else scalar_checks.validate_bool("per_step", self.per_step)
        )
        targets = read_targets(y, X, per_step)
        self.per_step_ = targets.layout is not None
        self.target_shape_ = targets.item_shape
        setting = None if isinstance(self.missing_values, Mapping) else self.missing_values
        self.target_missing_values_ = resolve_missing_values(setting, targets.values)
        X, values = self._align_targets(X, targets)

        has_target = np.asarray(~np.isnan(values).all(1))
        if self.per_step_:
            has_target = np.logical_or.reduceat(has_target, X.layout.starts)
        is_used = has_weight & has_target
        if not is_used.any():
            raise ValueError(
                f"y has only missing values for the {np.count_nonzero(has_weight)} sequences with "
                "a positive sample_weight, expected at least 1 target."
            )
        values = values[self._repeat_for_targets(is_used, X)]
        return Examples(X.select_sequences(is_used), values), is_used

    def _find_steps_with_extreme_targets(self, examples: Examples) -> Array:
        is_extreme = find_extreme_targets(examples.targets)
        lengths = examples.sequences.layout.lengths
        return is_extreme if self.per_step_ else is_extreme.repeat(lengths)

    def _fit_target_scaling(self, examples: Examples, rng: Generator) -> Examples:
        values = examples.targets
        self.shrinkage_factors_ = np.ones(values.shape[1])
        if len(examples.sequences.layout) >= FOLD_COUNT:
            values = clip_spikes(values, partial(self._cross_validate_outliers, examples, rng))
        self.target_scaling_ = Scaling.fit("y", values)
        return examples._replace(targets=self.target_scaling_.standardize(values))

    def _encode_examples(self, X: Sequences, y: TableLike) -> Examples:
        X, values = self._read_targets_with_fitted_schema(X, y)
        scaling = self.target_scaling_
        # A spike would add a constant to the validation loss, which hides relative improvements.
        margin = FENCE_DISTANCE * (np.ptp(scaling.bounds, axis=0) + scaling.scale)
        values = values.clip(scaling.bounds[0] - margin, scaling.bounds[1] + margin)
        return Examples(X, scaling.standardize(values))

    def _get_output_size(self) -> int:
        return len(self.target_missing_values_)

    def _read_targets_with_fitted_schema(
        self, X: Sequences, y: TableLike
    ) -> tuple[Sequences, Array]:
        targets = read_targets(y, X, self.per_step_)
        actual = targets.values.shape[1]
        expected = self._get_output_size()
        if actual != expected:
            raise ValueError(f"y has {actual} outputs, expected {expected} as in fit.")
        return self._align_targets(X, targets)

    def _align_targets(self, X: Sequences, targets: Targets) -> tuple[Sequences, Array]:
        """Returns X and the target values without padding, and with NaN for sentinels."""
        values = mask_missing_values(targets.values, self.target_missing_values_)
        if targets.layout is None:
            return self._strip_padding(X), values
        y = Sequences(values, targets.layout)
        if self.strips_padding_:
            X, y = strip_common_padding(X, y)
        check_equal_lengths(y.layout, X.layout)
        return X, y.steps

    def _compute_predictions(self, sequences: Sequences) -> Array:
        outputs = self._compute_padded_outputs(sequences) * self.shrinkage_factors_
        return np.asarray(outputs * self.target_scaling_.scale + self.target_scaling_.mean)

    def _compute_padded_outputs(self, sequences: Sequences) -> Array:
        """A padded step gets the output for missing inputs, and does not affect other steps."""
        unpadded = self._strip_padding(sequences)
        outputs = self._compute_outputs(self.network_, unpadded)
        if not self.per_step_ or len(unpadded.steps) == len(sequences.steps):
            return outputs
        padded_outputs = self._compute_outputs(self.network_, sequences)
        padded_outputs[sequences.get_prefix_mask(unpadded.layout.lengths)] = outputs
        return padded_outputs

    def _correct_overfitting(self, examples: Examples, rng: Generator) -> None:
        sequence_count = len(examples.sequences.layout)
        validation_losses = self.history_["validation_loss"]
        is_small = MIN_TARGET_COUNT <= len(examples.targets) < MIN_TARGETS_WITHOUT_SHRINKAGE
        has_clear_signal = min(validation_losses, default=np.inf) < MAX_LOSS_WITHOUT_SHRINKAGE
        if has_clear_signal or not is_small or sequence_count < FOLD_COUNT:
            return
        fraction = self.validation_fraction if validation_losses else 0
        outputs = self._cross_validate(examples, np.zeros(sequence_count, bool), fraction, rng)
        weights = read_weights(examples.weights, sequence_count)
        weights = self._repeat_for_targets(weights, examples.sequences)
        for index, targets in enumerate(examples.targets.T):
            self.shrinkage_factors_[index] = compute_shrinkage_factor(
                outputs[:, index], targets, weights, was_validated=bool(validation_losses)
            )

    def _cross_validate_outliers(
        self, examples: Examples, rng: Generator, values: Array, has_outlier: Array
    ) -> Array:
        """Returns out-of-fold predictions of `values`, in their units."""
        if self.per_step_:
            has_outlier = np.logical_or.reduceat(has_outlier, examples.sequences.layout.starts)
        scaling = Scaling.fit("y", values)
        examples = examples._replace(targets=scaling.standardize(values))
        outputs = self._cross_validate(examples, has_outlier, 0, rng)
        return np.asarray(outputs * scaling.scale + scaling.mean)

    def _cross_validate(
        self, examples: Examples, is_rare: Array, validation_fraction: float, rng: Generator
    ) -> Array:
        """Returns each target's output from a network that was trained on the other folds."""
        sequences = examples.sequences
        # A fold has fewer sequences, so it needs more epochs for equally many updates.
        settings = replace(
            self, epochs=self.epochs and self.epochs * FOLD_COUNT // (FOLD_COUNT - 1)
        )
        outputs = np.empty(examples.targets.shape)
        for fold in make_folds(sequences, examples.groups, is_rare, FOLD_COUNT, rng):
            is_in_fold = np.isin(np.arange(len(sequences.layout)), fold)
            training = self._select_examples(examples, ~is_in_fold)
            partition = self._partition_examples(training, validation_fraction, rng)
            dataset = self._make_dataset(training)
            network = self._create_network(dataset, rng)
            Trainer(network, self._make_split(dataset, *partition, None), settings, rng).run()
            fold_outputs = self._compute_outputs(network, sequences.select_sequences(is_in_fold))
            outputs[self._repeat_for_targets(is_in_fold, sequences)] = fold_outputs
        return outputs
