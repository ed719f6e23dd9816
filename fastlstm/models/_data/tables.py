"""Reads one sequence of measurements, from an array, a list or a frame, as a table of floats."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, Protocol, TypeGuard

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array

type PandasObject = pd.Series | pd.DataFrame
# An array, a frame or column of pandas, polars or Arrow, a list of rows or of tables, or a dict of
# columns
type TableLike = ArrayLike | Frame | PandasLike | Sequence[object] | Mapping[Any, object]
type Column = Hashable  # The name of a column

ENCODING_HINT = "Drop that column, or encode it, for example with pandas.get_dummies."


class Frame(Protocol):
    """A table of pandas, polars or Arrow."""

    @property
    def columns(self) -> Iterable[object]: ...


class PandasLike(Protocol):
    """Matches a Series or a DataFrame. Without pandas-stubs, `PandasObject` matches any type."""

    @property
    def iloc(self) -> object: ...


class NonNumericError(ValueError):
    """A table holds text or dates. A caller may replace the hint that follows `problem`."""

    def __init__(self, problem: str, hint: str = ENCODING_HINT) -> None:
        super().__init__(problem, hint)
        self.problem = problem

    def __str__(self) -> str:
        return " ".join(self.args)


def is_pandas(value: object) -> TypeGuard[PandasObject]:
    return isinstance(value, pd.Series | pd.DataFrame)


def convert_to_pandas(value: TableLike, name: str = "data") -> TableLike | PandasObject:
    """Converts a dict, and another library's frame or column. Returns any other value unchanged."""
    if isinstance(value, np.ndarray | list | tuple | pd.Series | pd.DataFrame):
        return value
    if isinstance(value, Mapping) and not hasattr(value, "shape"):  # A sparse matrix may be one.
        return _convert_mapping(name, value)
    value = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(value, nw.LazyFrame):
        raise TypeError(f"{name} is a LazyFrame, expected a DataFrame. Call collect() first.")
    if isinstance(value, nw.DataFrame):
        return pd.DataFrame({key: convert_to_pandas(value[key]) for key in value.columns})
    if not isinstance(value, nw.Series):
        return value
    # Not to_pandas, for which polars needs pyarrow.
    column = pd.Series(value.to_numpy(), name=value.name)
    time_zone = getattr(value.dtype, "time_zone", None)
    return column.dt.tz_localize("UTC").dt.tz_convert(time_zone) if time_zone else column


def _convert_mapping(name: str, columns: Mapping[Column, Any]) -> pd.DataFrame:
    """Keeps the index of the Series among `columns`, which may hold their times."""
    keys = [key for key, column in columns.items() if isinstance(column, pd.Series)]
    for key in keys:
        if not columns[key].index.equals(columns[keys[0]].index):
            raise ValueError(
                f"{name}[{keys[0]!r:.60}] and {name}[{key!r:.60}] have different indexes, "
                "expected equal indexes. Pass a DataFrame."
            )
    frame = pd.DataFrame({key: np.atleast_1d(values) for key, values in columns.items()})
    return frame.set_axis(columns[keys[0]].index) if keys else frame


def contains_sequences(value: object) -> TypeGuard[Collection[Any]]:
    """Whether `value` is a list, or a column, whose items are sequences."""
    if isinstance(value, np.ndarray | pd.Series) and (value.dtype, value.ndim) == (object, 1):
        value = list(np.asarray(value)[:1])
    first_item = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first_item, Sized) and not isinstance(first_item, str | bytes)


def get_column_names(value: object) -> list[Column] | None:
    """Returns the column names of a frame of any library, or None for any other value."""
    columns = getattr(value, "column_names", None) or getattr(value, "columns", None)
    return None if columns is None else list(columns)


def get_column_indices(
    name: str, selection: Sequence[Column], columns: list[Column] | None, column_count: int
) -> Array:
    """The index of each name or number in the setting `name`. A name has precedence."""
    indices = []
    for column in selection:
        if columns and column in columns:
            indices.append(columns.index(column))
        elif isinstance(column, int | np.integer) and -column_count <= column < column_count:
            indices.append(int(column) % column_count)
        else:
            expected = (
                f"one of {columns!r:.200}" if columns else f"a column index below {column_count}"
            )
            raise ValueError(f"{name} contains {column!r:.60}, expected {expected}.")
    if len(set(indices)) < len(indices):
        raise ValueError(f"{name} is {selection!r:.60}, expected each column at most once.")
    return np.array(indices, np.int64)


def read_table(name: str, value: TableLike, columns: Sequence[Column] | None = None) -> Array:
    """Returns (steps, features), with NaN for missing values. `columns` selects from a frame."""
    table: Any = convert_to_pandas(value, name)  # A DataFrame, if it has column names
    if columns is not None and (actual_columns := get_column_names(table)) is not None:
        if len(set(actual_columns)) < len(actual_columns):
            duplicate, count = Counter(actual_columns).most_common(1)[0]
            raise ValueError(
                f"{name} has {count} columns named {duplicate!r:.60}, expected unique names."
            )
        if missing_columns := [column for column in columns if column not in actual_columns]:
            raise ValueError(
                f"{name} lacks the column {missing_columns[0]!r:.60}: its columns are "
                f"{actual_columns!r:.200}, expected all of {columns!r:.200}."
            )
        table = table if actual_columns == list(columns) else table[list(columns)]
    array = read_numbers(name, table)
    if array.ndim not in (1, 2) or array.shape[1:] == (0,):
        raise ValueError(f"{name} has shape {array.shape}, expected (steps,) or (steps, features).")
    return array[:, None] if array.ndim == 1 else array


def read_numbers(name: str, value: TableLike) -> Array:
    """Returns float32 or float64 of any shape. None, pandas's NA and masked values become NaN."""
    value = convert_to_pandas(value, name)
    if is_pandas(value):
        value = _read_pandas(name, value)
    elif np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(float), np.nan)
    elif isinstance(value, list | tuple):
        with suppress(ValueError):  # A ragged list, which as_real_array reports
            value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
        value = np.where(pd.isna(value), np.nan, value.astype(object))
        if texts := [item for item in value.flat if isinstance(item, str | bytes)]:
            example = texts[np.isnan(pd.to_numeric(texts, errors="coerce")).argmax()]
            raise NonNumericError(f"{name} holds text such as {example!r:.40}, expected numbers.")
    array = array_checks.as_real_array(name, value)
    if infinite_count := np.count_nonzero(np.isinf(array)):
        raise ValueError(
            f"{name} contains infinity in {infinite_count} of {array.size} values, expected "
            "finite numbers, or NaN for a missing value."
        )
    return array if array.dtype == np.float32 else np.asarray(array, np.float64)


def _read_pandas(name: str, value: PandasObject) -> Array:
    frame = value if value.ndim == 2 else value.to_frame()
    for index in np.flatnonzero([dtype.kind not in "biuf" for dtype in frame.dtypes]):
        label = f"Column {frame.columns[index]!r:.60} of {name}" if value.ndim == 2 else name
        column = frame.iloc[:, index]
        if pd.api.types.infer_dtype(column).startswith(("date", "period")):
            hint = "Make it the index, or drop it."
            raise NonNumericError(f"{label} holds dates, expected numbers.", hint)
        read_numbers(label, column.to_numpy(object))  # Raises with the column's name
    if not all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in frame.dtypes):
        value = value.astype(object).where(value.notna(), np.nan)
    return np.asarray(value.to_numpy(float))


def check_label_types(labels: list[Hashable]) -> None:
    if (is_missing := pd.isna(labels)).any():
        label = labels[np.argwhere(is_missing)[0, 0]]
        raise ValueError(f"y has the missing label {label!r:.60}, expected a string or a number.")
    label_by_is_string = {isinstance(label, str): label for label in labels}
    if len(label_by_is_string) > 1:
        raise ValueError(
            f"y has the labels {label_by_is_string[True]!r:.60} and "
            f"{label_by_is_string[False]!r:.60}, expected only strings or only numbers."
        )


def forward_fill(table: Array, starts: Array | list[int]) -> Array:
    """Replaces each NaN by the last value before it in its sequence, which begins at `starts`."""
    is_missing = np.isnan(table)
    if not is_missing.any():
        return table
    is_missing[starts] = False
    filled_table = table.copy()
    row_indices = np.arange(len(table))
    for column in np.flatnonzero(is_missing.any(0)):
        source_rows = np.maximum.accumulate(np.where(is_missing[:, column], 0, row_indices))
        filled_table[:, column] = table[source_rows, column]
    return filled_table
