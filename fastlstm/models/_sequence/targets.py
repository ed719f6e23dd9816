"""Reads the y, sample_weight and groups of the classifier and the regressor."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data import tables
from fastlstm.models._data.ragged import RaggedLayout
from fastlstm.models._data.tables import TableLike
from fastlstm.models._sequence.inputs import pack_sequences
from fastlstm.models._sequence.long_frames import format_long_frame_hint
from fastlstm.models._sequence.sequences import Sequences


class Targets(NamedTuple):
    values: Array  # (sequences or packed steps, outputs)
    item_shape: tuple[int, ...]  # Of one target as it was given: () or (outputs,)
    layout: RaggedLayout | None = None  # None unless each step has a target


def read_weights(sample_weight: ArrayLike | None, sequence_count: int) -> Array:
    """The positive weights have mean 1."""
    if sample_weight is None:
        return np.ones(sequence_count)
    weights = array_checks.as_real_array("sample_weight", sample_weight).astype(float)
    array_checks.check_shape("sample_weight", weights, (sequence_count,), "sequences")
    if len(invalid_indices := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        index = invalid_indices[0]
        raise ValueError(
            f"sample_weight[{index}] is {weights[index]}, expected a finite, non-negative number."
        )
    if not weights.any():
        raise ValueError("sample_weight is all zeros, expected at least 1 positive weight.")
    return np.asarray(weights / weights[weights > 0].mean())


def read_groups(groups: TableLike, sequence_count: int) -> Array:
    """Encodes `groups` as one integer group index per sequence."""
    groups = np.asarray(groups)
    array_checks.check_shape("groups", groups, (sequence_count,), "sequences")
    return np.asarray(pd.factorize(groups)[0])


def read_labels(y: TableLike, X: Sequences) -> Array:
    # scikit-learn would turn pandas's nullable booleans and integers into floats.
    labels: Array = column_or_1d(np.asarray(y) if tables.is_pandas(y) else y, warn=True)
    hint = _format_count_hint(len(labels), X)
    array_checks.check_shape("y", labels, (len(X.layout),), "sequences", hint)
    if labels.dtype.kind in "OU":
        items = np.asarray(y, object).ravel().tolist()  # NumPy turns NaN among text into "nan".
        tables.check_label_types(items)
        labels = labels if isinstance(items[0], str) else np.array(items)
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        index = np.isfinite(labels).argmin()
        raise ValueError(f"y[{index}] is {labels[index]}, expected a finite class label.")
    check_classification_targets(labels)
    return labels


def read_targets(y: Any, X: Sequences, per_step: bool | None) -> Targets:
    is_nested = tables.contains_sequences(y)
    y = list(y) if is_nested else y
    if is_nested and len(set(map(len, y))) > 1:
        packed = pack_sequences("y", y)
        targets = Targets(packed.steps, np.shape(y[0])[1:], packed.layout)
    else:
        targets = _read_target_array(tables.read_numbers("y", y), X, per_step)
    if targets.layout is not None and per_step is False:
        raise ValueError(
            f"y has a target for each step ({len(targets.values)} in total), expected one for "
            f"each of the {len(X.layout)} sequences, since per_step is False."
        )
    return targets


def strip_common_padding(X: Sequences, y: Sequences) -> tuple[Sequences, Sequences]:
    """Removes the trailing steps that have neither an input nor a target.

    A pair whose lengths differ by more than padding is returned unchanged.
    """
    if len(y.layout) != len(X.layout):
        return X, y
    lengths = np.maximum(X.compute_unpadded_lengths(), y.compute_unpadded_lengths())
    is_aligned = lengths <= np.minimum(X.layout.lengths, y.layout.lengths)
    X = X.truncate_sequences(np.where(is_aligned, lengths, X.layout.lengths))
    y = y.truncate_sequences(np.where(is_aligned, lengths, y.layout.lengths))
    return X, y


def _read_target_array(y: Array, X: Sequences, per_step: bool | None) -> Targets:
    sequence_count = len(X.layout)
    if y.shape[:1] != (sequence_count,) or y.ndim > 3 or not y.size:
        hint = _format_count_hint(len(y), X) if y.ndim else ""
        raise ValueError(
            f"y has shape {y.shape}, expected (N,), (N, K) or (N, T, K) for the "
            f"N = {sequence_count} sequences. {hint}".strip()
        )
    step_count = y.shape[1] if y.ndim > 1 else 1
    is_ambiguous = y.ndim == 2 and step_count > 1 and X.layout.lengths.max() == step_count
    if per_step is None and is_ambiguous and _matches_steps(y, X):
        raise ValueError(
            f"y has shape {y.shape}, which may be a target for each step or {step_count} outputs "
            "for each sequence. per_step is None, expected per_step=True or per_step=False."
        )
    if y.ndim < 3 and not per_step:
        return Targets(y.reshape(sequence_count, -1), y.shape[1:])
    layout = RaggedLayout([step_count] * sequence_count)
    return Targets(y.reshape(sequence_count * step_count, -1), y.shape[2:], layout)


def _matches_steps(y: Array, X: Sequences) -> bool:
    """Whether each row of the 2-D `y` is NaN beyond the length of its sequence."""
    is_beyond_end = np.arange(y.shape[1]) >= X.layout.lengths[:, None]
    return bool(np.isnan(y[is_beyond_end]).all())


def _format_count_hint(target_count: int, X: Sequences) -> str:
    may_be_long_frame = X.is_rectangular and X.steps.shape[1] == 1
    if may_be_long_frame and target_count < len(X.layout):
        return f"Each row of X is read as a sequence. {format_long_frame_hint()}"
    return ""
