"""Reads the X of the classifier and the regressor."""

from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data import tables
from fastlstm.models._data.missing_values import resolve_missing_values
from fastlstm.models._data.ragged import RaggedLayout
from fastlstm.models._data.tables import Column, TableLike
from fastlstm.models._sequence import long_frames
from fastlstm.models._sequence.sequences import Sequences

# An array with features > MAX_FEATURES_PER_SQUARED_STEP * steps**2 is probably transposed. This
# rejects 1 channel of 2 steps and 9 of 128, and accepts 10 steps of 128 features and 32 of 768.
MAX_FEATURES_PER_SQUARED_STEP = 1.5


def read_training_inputs(model: BaseEstimator, X: TableLike) -> Sequences:
    """Sets the fitted attributes that describe X. Sentinels become NaN, and padding remains."""
    model.columns_ = None
    model.fitted_on_table_ = False
    if tables.contains_sequences(X) and not _is_nested_table(X):
        model.columns_ = tables.get_column_names(next(iter(X)))
        sequences = pack_sequences("X", X, model.columns_)
    elif _is_three_dimensional(X := _convert_container(X)):
        sequences = _read_array(X)
        _check_axis_order(X.shape)
    else:
        _check_not_long_frame(X)
        sequences = _read_table(model, X)
        validate_data(model, X, skip_check_array=True)
        model.fitted_on_table_ = True
    if not model.fitted_on_table_:
        model.n_features_in_ = sequences.steps.shape[1]
    model.missing_values_ = resolve_missing_values(
        model.missing_values, sequences.steps, model.columns_
    )
    sequences = sequences.mask_sentinels(model.missing_values_)
    model.strips_padding_ = True
    model.fitted_on_padding_ = sequences.has_padding()
    return sequences


def read_inputs(model: BaseEstimator, X: TableLike) -> Sequences:
    """Checks X against the fitted attributes. Sentinels become NaN, and padding remains."""
    check_is_fitted(model)
    hint = ""
    if tables.contains_sequences(X):
        sequences = pack_sequences("X", X, model.columns_)
    elif _is_three_dimensional(X := _convert_container(X)):
        sequences = _read_array(X)
    elif model.fitted_on_table_:
        return _read_table_with_fitted_schema(model, X)
    else:
        hint = " For one (steps, features) sequence, pass [X]."
        _check_not_long_frame(X)
        _check_no_feature_columns(X, model.columns_, hint)
        sequences = _read_table(model, X)
    actual = sequences.steps.shape[1]
    expected = 1 if model.fitted_on_table_ else model.n_features_in_
    if actual != expected:
        raise ValueError(
            f"X has {actual} features in each step, expected {expected} as in fit.{hint}"
        )
    return sequences.mask_sentinels(model.missing_values_)


def pack_sequences(
    name: str, items: Iterable[TableLike], columns: list[Column] | None = None
) -> Sequences:
    arrays = [
        tables.read_table(f"{name}[{index}]", item, columns) for index, item in enumerate(items)
    ]
    feature_count = arrays[0].shape[1]
    for index, array in enumerate(arrays):
        if not len(array):
            raise ValueError(f"{name}[{index}] is empty, expected at least 1 step.")
        if array.shape[1] != feature_count:
            raise ValueError(
                f"{name}[{index}] has {array.shape[1]} features, expected {feature_count} like "
                f"{name}[0]. Each sequence is (steps, features)."
            )
    return Sequences(np.concatenate(arrays), RaggedLayout(list(map(len, arrays))))


def _is_nested_table(X: Any) -> bool:
    """Whether X is lists of numbers of equal length, as `tolist` returns for a 2-D array."""
    is_nested_list = isinstance(X, list) and all(isinstance(row, list) for row in X)
    return is_nested_list and not tables.contains_sequences(X[0]) and len(set(map(len, X))) == 1


def _convert_container(X: TableLike) -> TableLike:
    if isinstance(X, DataFrameGroupBy | SeriesGroupBy):
        raise TypeError("X is a GroupBy, expected a list: [steps for _, steps in X].")
    is_array_like = hasattr(X, "__array__") and not hasattr(X, "shape")
    return np.asarray(X) if is_array_like else tables.convert_to_pandas(X, "X")


def _is_three_dimensional(X: TableLike) -> TypeGuard[Array]:
    return len(getattr(X, "shape", ())) == 3


def _read_array(X: TableLike) -> Sequences:
    array = tables.read_numbers("X", X)
    if not array.size:
        raise ValueError(
            f"X has shape {array.shape}, expected a non-empty (sequences, steps, features)."
        )
    return Sequences.from_array(array)


def _check_axis_order(shape: tuple[int, ...]) -> None:
    _, step_count, feature_count = shape
    max_feature_count = MAX_FEATURES_PER_SQUARED_STEP * step_count**2
    if feature_count > max_feature_count:
        raise ValueError(
            f"X has shape {tuple(shape)}, which may be (sequences, features, steps); expected "
            f"(sequences, steps, features) with at most {int(max_feature_count)} features. Pass "
            f"X.swapaxes(1, 2) if it is transposed, or list(X) if there are {step_count} steps."
        )


def _check_not_long_frame(X: TableLike) -> None:
    if tables.is_pandas(X):
        long_frames.check_no_multi_index(X)
    if isinstance(X, pd.DataFrame):
        long_frames.check_no_id_column(X)


def _check_no_feature_columns(X: TableLike, columns: list[Column] | None, hint: str) -> None:
    """The columns of a table are steps, so they cannot have the names of the features."""
    names = [column for column in columns or [] if isinstance(column, str)]
    if names and set(names) <= set(tables.get_column_names(X) or []):
        raise ValueError(
            f"X is one frame with the features {names!r:.200}, expected a list of frames as in "
            f"fit.{hint} {long_frames.format_long_frame_hint()}"
        )


def _read_table(model: BaseEstimator, X: TableLike) -> Sequences:
    """A table is (sequences, steps), with one feature."""
    if np.ma.isMaskedArray(X) or (tables.is_pandas(X) and X.size):
        try:
            X = tables.read_numbers("X", X)  # Unlike scikit-learn's, its errors name the column.
        except tables.NonNumericError as error:
            hint = f"Drop it if each row is a sequence. {long_frames.format_long_frame_hint()}"
            raise tables.NonNumericError(error.problem, hint) from None
    table: Array = check_array(
        X,
        dtype=[np.float64, np.float32],
        ensure_all_finite="allow-nan",
        estimator=model,
        input_name="X",
    )
    return Sequences.from_array(table[..., None])


def _read_table_with_fitted_schema(model: BaseEstimator, X: TableLike) -> Sequences:
    """Its width must be that of `fit`, as for any estimator, unless either table has padding."""
    sequences = _read_table(model, X).mask_sentinels(model.missing_values_)
    is_padded = model.strips_padding_ and (model.fitted_on_padding_ or sequences.has_padding())
    if is_padded and sequences.layout.lengths[0] != model.n_features_in_:
        _check_leading_columns(model, X)
        return sequences
    try:
        validate_data(model, X, reset=False, skip_check_array=True)
    except ValueError as error:
        if "is expecting" not in str(error):
            raise
        raise ValueError(f"{error} For sequences of another length, pass list(X).") from None
    return sequences


def _check_leading_columns(model: BaseEstimator, X: TableLike) -> None:
    actual_names = tables.get_column_names(X) or []
    expected_names = getattr(model, "feature_names_in_", [])
    for index, (actual, expected) in enumerate(zip(actual_names, expected_names, strict=False)):
        if actual != expected:
            raise ValueError(
                f"Column {index} of X is {actual!r:.60}, expected {expected!r:.60} as in fit."
            )
