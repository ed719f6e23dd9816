"""The base class of the classifier and the regressor: input encoding, split and network."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._base.batches import Batch, Dataset, compute_outputs
from fastlstm.models._base.estimator import Estimator, unpack_validation_data
from fastlstm.models._data.missing_values import MissingValues
from fastlstm.models._data.scaling import Scaling
from fastlstm.models._data.tables import TableLike
from fastlstm.models._sequence.inputs import read_inputs, read_training_inputs
from fastlstm.models._sequence.patches import Patching
from fastlstm.models._sequence.robust_scaling import TailCompression, fit_robust_scaling
from fastlstm.models._sequence.sequences import Sequences
from fastlstm.models._sequence.splitting import Partition, partition_sequences
from fastlstm.models._sequence.targets import read_groups, read_weights

# With fewer sequences, a validation split is too noisy for early stopping and costs training data.
MIN_SEQUENCES_FOR_VALIDATION = 100


class Examples(NamedTuple):
    sequences: Sequences  # Without padding
    targets: Array  # Class indices, or floats for each sequence or packed step
    weights: Array | None = None
    groups: Array | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class SequenceEstimator(Estimator):
    missing_values: MissingValues = None

    per_step_ = False  # A regressor sets it if each step has a target.
    _record_types = (Scaling, Patching, TailCompression)

    def fit(
        self,
        X: TableLike,
        y: TableLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: TableLike | None = None,
        validation_data: tuple[TableLike, TableLike] | None = None,
    ) -> Self:
        """Early stopping uses `validation_data=(X, y)`, or else a validation split of X.

        Sequences with the same item in `groups`, such as a subject id, are in the same split.
        """
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        with self._start_fit() as rng:
            examples = self._read_training_examples(X, y, sample_weight, groups)
            fraction = self._get_validation_fraction(validation_data)
            is_small = len(examples.targets) < MIN_SEQUENCES_FOR_VALIDATION and not self.per_step_
            partition = self._partition_examples(examples, 0 if is_small else fraction, rng)
            self._fit_input_encoding(self._select_examples(examples, ~partition.is_validation))
            examples = self._fit_target_scaling(examples, rng)
            dataset = self._make_dataset(examples)
            validation = self._make_validation_dataset(validation_data)
            split = self._make_split(dataset, *partition, validation)
            self._train(self._create_network(dataset, rng), split, rng)
            if fraction:
                self._correct_overfitting(examples, rng)
        return self

    @abstractmethod
    def _fit_targets(self, X: Sequences, y: TableLike, has_weight: Array) -> tuple[Examples, Array]:
        """Records the format of y. Returns the training examples, and their mask in X."""

    @abstractmethod
    def _encode_examples(self, X: Sequences, y: TableLike) -> Examples:
        """Applies the fitted encoding of y."""

    @abstractmethod
    def _get_output_size(self) -> int: ...

    def _find_steps_with_extreme_targets(self, examples: Examples) -> Array:
        return np.zeros(len(examples.sequences.steps), bool)

    def _fit_target_scaling(self, examples: Examples, rng: Generator) -> Examples:
        """Returns the examples with the targets that the network is trained on."""
        return examples

    def _correct_overfitting(self, examples: Examples, rng: Generator) -> None:
        """Runs after training if early stopping is on, and `fit` got no `validation_data`."""

    def _read_training_examples(
        self, X: TableLike, y: TableLike, sample_weight: ArrayLike | None, groups: TableLike | None
    ) -> Examples:
        sequences = read_training_inputs(self, X)
        sequence_count = len(sequences.layout)
        weights = read_weights(sample_weight, sequence_count)
        examples, is_used = self._fit_targets(sequences, y, weights > 0)
        weights = weights[is_used]
        return examples._replace(
            weights=None if (weights == 1).all() else weights,
            groups=None if groups is None else read_groups(groups, sequence_count)[is_used],
        )

    def _partition_examples(self, examples: Examples, fraction: float, rng: Generator) -> Partition:
        has_classes = examples.targets.dtype.kind == "i"
        classes = examples.targets if has_classes else np.zeros(len(examples.sequences.layout))
        return partition_sequences(examples.sequences, classes, examples.groups, fraction, rng)

    def _select_examples(self, examples: Examples, is_selected: Array) -> Examples:
        return Examples(
            examples.sequences.select_sequences(is_selected),
            examples.targets[self._repeat_for_targets(is_selected, examples.sequences)],
            None if examples.weights is None else examples.weights[is_selected],
            None if examples.groups is None else examples.groups[is_selected],
        )

    def _repeat_for_targets(self, by_sequence: Array, sequences: Sequences) -> Array:
        return by_sequence.repeat(sequences.layout.lengths) if self.per_step_ else by_sequence

    def _fit_input_encoding(self, examples: Examples) -> None:
        sequences = examples.sequences
        self.scaling_, self.compression_ = fit_robust_scaling(
            sequences.steps, self._find_steps_with_extreme_targets(examples), self.columns_
        )
        if self.per_step_:
            self.patching_ = Patching()
        else:
            inputs = self._standardize_inputs(sequences)
            has_spikes = self.compression_ is not None
            self.patching_ = Patching.fit(inputs, sequences.layout, has_spikes)

    def _standardize_inputs(self, sequences: Sequences) -> Array:
        steps = sequences.steps
        if self.compression_ is not None:
            steps = self.compression_.compress_tails(steps)
        return self.scaling_.make_inputs(steps, sequences.layout.starts)

    def _encode_inputs(self, sequences: Sequences) -> Array:
        return self.patching_.append_changes(self._standardize_inputs(sequences), sequences.layout)

    def _make_dataset(self, examples: Examples) -> Dataset:
        inputs = self._encode_inputs(examples.sequences)
        layout = examples.sequences.layout

        def make_batch(indices: Array, rng: Generator | None = None) -> Batch:
            x, lengths = self.patching_.extract_patches(inputs, layout, indices, rng)
            if self.per_step_:
                targets = layout.pad_sequences(examples.targets, indices, np.nan)
            else:
                targets = examples.targets[indices]
            weights = None if examples.weights is None else examples.weights[indices]
            return Batch(x, targets, lengths, weights)

        return Dataset(layout, make_batch)

    def _make_validation_dataset(
        self, validation_data: tuple[TableLike, TableLike] | None
    ) -> Dataset | None:
        if validation_data is None:
            return None
        X, y = unpack_validation_data(validation_data)
        return self._make_dataset(self._encode_examples(read_inputs(self, X), y))

    def _create_network(self, dataset: Dataset, rng: Generator) -> nn.Sequential:
        input_size = dataset.make_batch(np.zeros(1, int)).x.shape[2]
        pooling = None if self.per_step_ else partial(nn.Pooled, maximum=self.patching_.size > 1)
        return self._build_network(input_size, self._get_output_size(), rng, pooling)

    def _strip_padding(self, sequences: Sequences) -> Sequences:
        return sequences.strip_padding() if self.strips_padding_ else sequences

    def _compute_outputs(self, network: nn.Sequential, sequences: Sequences) -> Array:
        inputs = self._encode_inputs(sequences)
        make_inputs = partial(self.patching_.extract_patches, inputs, sequences.layout)
        return compute_outputs(network, sequences.layout, make_inputs, self.per_step_).astype(float)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags
