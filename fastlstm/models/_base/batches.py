"""The batches that a model passes to the training loop, and to its network in inference."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, cast

import numpy as np

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.ragged import RaggedLayout

MIN_BATCH_SIZE = 16
MAX_BATCH_SIZE = 128
# In standard deviations of the target. Ordinary errors are smaller, so their loss stays quadratic.
HUBER_DELTA = 5.0


class Batch(NamedTuple):
    x: Array  # (sequences, steps, ...)
    targets: Array  # Class indices with -1 for a missing one, or floats with NaN
    lengths: Array | None = None
    weights: Array | None = None  # For the leading axes of targets; 1 on average over the data
    keeps_state: bool = False  # Whether it starts from the final state of the previous batch
    huber_delta: Array | float = HUBER_DELTA  # For float targets, and in their units


class BatchFactory(Protocol):
    def __call__(self, example_indices: Array, rng: np.random.Generator | None = None, /) -> Batch:
        """Training passes `rng`, for augmentation. Validation does not."""


class Dataset(NamedTuple):
    layout: RaggedLayout
    make_batch: BatchFactory


class Epoch(NamedTuple):
    update_count: int
    generate_batches: Callable[[np.random.Generator], Iterator[Batch]]


class Split(NamedTuple):
    training: Epoch
    generate_validation_batches: Callable[[], Iterator[Batch]] | None = None
    # Training and validation data together, if both are splits of one dataset
    combined: Epoch | None = None


def make_shuffled_epoch(
    example_indices: Array,
    batch_size: int | None,
    make_batch: BatchFactory,
    max_example_count: int | None = None,
) -> Epoch:
    """Returns an epoch that samples the examples without replacement."""
    example_count = min(len(example_indices), max_example_count or len(example_indices))
    if batch_size is None:
        rounded_square_root = 2 ** round(np.log2(example_count) / 2)
        batch_size = int(np.clip(rounded_square_root, MIN_BATCH_SIZE, MAX_BATCH_SIZE))
    update_count = -(-example_count // batch_size)

    def generate_batches(rng: np.random.Generator) -> Iterator[Batch]:
        sampled_indices = rng.choice(example_indices, example_count, replace=False)
        # Batches have equal sizes, because a last batch of one example has a noisy gradient.
        for indices in np.array_split(sampled_indices, update_count):
            yield make_batch(indices, rng)

    return Epoch(update_count, generate_batches)


def select_validation_examples(
    classes: Array, fraction: float, rng: np.random.Generator, order: Array | None = None
) -> Array:
    """Returns a mask of `fraction` of each class, but never of a whole class.

    The examples are random, or else the first ones in `order`.
    """
    order = rng.permutation(len(classes)) if order is None else order
    is_validation = np.zeros(len(classes), bool)
    for class_index in np.unique(classes):
        member_indices = order[classes[order] == class_index]
        validation_count = min(round(fraction * len(member_indices)), len(member_indices) - 1)
        is_validation[member_indices[:validation_count]] = True
    return is_validation


def compute_outputs(
    network: nn.Sequential,
    layout: RaggedLayout,
    make_inputs: Callable[[Array], tuple[Array, Array]],
    per_step: bool,
) -> Array:
    """Returns the network's output for each sequence, or packed for each step.

    `make_inputs` maps sequence indices to the padded inputs and their lengths.
    """
    head = cast("nn.Linear", network[-1])
    output_count = layout.lengths.sum() if per_step else len(layout)
    outputs = np.empty((output_count, head.out_features), head.dtype)
    for sequence_indices in layout.group_by_length(np.flatnonzero(layout.lengths)):
        x, lengths = make_inputs(sequence_indices)
        y, _ = network(x, lengths=lengths)
        if per_step:
            indices, is_valid = layout.get_padded_indices(sequence_indices)
            outputs[indices[is_valid]] = y[is_valid]
        else:
            outputs[sequence_indices] = y
    return outputs
