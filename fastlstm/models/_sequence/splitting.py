"""Selects a validation split that shares no group and no steps with the training split.

With windows of one recording in both splits, validation would measure memorization.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import sparse
from scipy.sparse import csgraph

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._base.batches import select_validation_examples
from fastlstm.models._sequence.overlaps import find_overlaps
from fastlstm.models._sequence.sequences import Sequences

# The split is by recording if there are at least MIN_RECORDING_COUNT, and if the actual fraction is
# then within a factor of FRACTION_TOLERANCE of validation_fraction.
MIN_RECORDING_COUNT = 5
FRACTION_TOLERANCE = 3
MIN_TRAINING_FRACTION = 0.3  # Below it, the validation split is empty.


class Partition(NamedTuple):
    """Two masks. A sequence that overlaps the validation split is in neither."""

    is_training: Array
    is_validation: Array


def partition_sequences(
    sequences: Sequences, classes: Array, groups: Array | None, fraction: float, rng: Generator
) -> Partition:
    if not fraction:
        return _partition_without_validation(len(classes))
    if groups is not None:
        return _partition_by_group(classes, groups, fraction, rng)
    adjacency = find_overlaps(sequences)
    recording_count, recordings = csgraph.connected_components(adjacency)
    partition = _partition_by_group(classes, recordings, fraction, rng)
    actual_fraction = partition.is_validation.mean()
    is_close = fraction / FRACTION_TOLERANCE < actual_fraction < FRACTION_TOLERANCE * fraction
    if recording_count >= MIN_RECORDING_COUNT and is_close:
        return partition
    return _partition_by_segment(classes, adjacency, fraction, rng)


def make_folds(
    sequences: Sequences, groups: Array | None, is_rare: Array, fold_count: int, rng: Generator
) -> list[Array]:
    """Returns equally many sequence indices for each fold, stratified by `is_rare`.

    Only a group or recording at the boundary of two folds is in both.
    """
    order = np.arange(len(sequences.layout))
    if groups is None:
        adjacency = find_overlaps(sequences)
        _, groups = csgraph.connected_components(adjacency)
        order = _sort_by_recording_position(adjacency)
    _, group_indices = np.unique(groups, return_inverse=True)
    is_rare_group = np.bincount(group_indices, is_rare) > 0
    positions = np.empty(len(is_rare_group))
    for stratum in (is_rare_group, ~is_rare_group):  # Each is evenly spaced from 0 to 1.
        group_count = np.count_nonzero(stratum)
        positions[stratum] = (rng.permutation(group_count) + 0.5) / group_count
    sort_keys = (group_indices[order], positions[group_indices[order]])
    return np.array_split(order[np.lexsort(sort_keys)], fold_count)


def _partition_without_validation(sequence_count: int) -> Partition:
    return Partition(np.ones(sequence_count, bool), np.zeros(sequence_count, bool))


def _partition_by_group(
    classes: Array, groups: Array, fraction: float, rng: Generator
) -> Partition:
    _, first_member_indices, group_indices = np.unique(
        groups, return_index=True, return_inverse=True
    )
    is_validation = select_validation_examples(classes[first_member_indices], fraction, rng)[
        group_indices
    ]
    return Partition(~is_validation, is_validation)


def _partition_by_segment(
    classes: Array, adjacency: sparse.csr_array, fraction: float, rng: Generator
) -> Partition:
    """Selects consecutive windows for validation, and omits those within two overlaps of them."""
    is_validation = select_validation_examples(
        classes, fraction, rng, _sort_by_recording_position(adjacency)
    )
    is_adjacent = is_validation | (adjacency @ is_validation)
    is_training = ~(is_adjacent | (adjacency @ is_adjacent))
    has_all_classes = set(classes[is_training]) == set(classes)
    if is_training.mean() > MIN_TRAINING_FRACTION and has_all_classes:
        return Partition(is_training, is_validation)
    return _partition_without_validation(len(classes))


def _sort_by_recording_position(adjacency: sparse.csr_array) -> Array:
    """In the order of minimal bandwidth, overlapping windows are consecutive."""
    return np.asarray(csgraph.reverse_cuthill_mckee(adjacency, symmetric_mode=True))
