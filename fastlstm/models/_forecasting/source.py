"""Splits one of the caller's objects into its ids, its times and its values."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastlstm._core import dates
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data import tables
from fastlstm.models._data.tables import Column, PandasObject, TableLike

_NON_NUMERIC_HINT = (
    "If it is the time or the id of a series, set time_column or id_column. Otherwise drop it, or "
    "encode it, for example with pandas.get_dummies."
)


class FrameLayout(NamedTuple):
    """The roles of a frame's columns."""

    id_columns: list[Column]
    time_column: Column
    is_time_column_stated: bool
    value_columns: list[Column] | None = None  # None selects all the others.


class Source:
    """One series, or the several series of a long frame."""

    def __init__(self, name: str, original: TableLike, layout: FrameLayout) -> None:
        self.original: Any = original  # Its readers check the type.
        self.ids: pd.DataFrame | None = None
        self.has_time_column = False
        data = tables.convert_to_pandas(original, name)
        if tables.is_pandas(data):
            data = _move_levels_to_columns(name, data, layout)
        if isinstance(data, pd.DataFrame):
            data = self._remove_keys(name, data, layout)
        self.values: Any = data  # A pandas object, or the array or list as it was given
        self.columns = layout.value_columns or tables.get_column_names(data)
        all_columns = tables.get_column_names(data) or []
        used_columns = set(self.columns or [])
        self.unused_columns = [column for column in all_columns if column not in used_columns]
        try:
            self.table = tables.read_table(name, data, self.columns)
        except tables.NonNumericError as error:
            raise ValueError(f"{error.problem} {_NON_NUMERIC_HINT}") from None
        self.index = data.index if tables.is_pandas(data) else pd.RangeIndex(len(self.table))
        self.rows_by_key = self._group_rows(name)

    def _remove_keys(self, name: str, frame: pd.DataFrame, layout: FrameLayout) -> pd.DataFrame:
        """Returns `frame` without its ids and its empty rows, and with the times as the index."""
        id_columns = [column for column in layout.id_columns if column in frame]
        if id_columns and id_columns != layout.id_columns:
            raise ValueError(
                f"{name} has the id columns {id_columns!r:.60}, expected all of "
                f"{layout.id_columns!r:.60}."
            )
        time_column = _find_time_column(name, frame, layout)
        if id_columns or time_column is not None:
            keys = frame[id_columns if time_column is None else time_column]
            frame = frame.dropna(how="all") if keys.isna().any(axis=None) else frame
        if time_column is not None:
            frame = frame.set_index(time_column)
            self.has_time_column = True
        if id_columns:
            self.ids = frame[id_columns].reset_index(drop=True)
            frame = frame.drop(columns=id_columns)
        return frame

    def _group_rows(self, name: str) -> dict[Hashable, Array | slice]:
        """The key of a series is its id, a tuple of several ids, or the name of a Series."""
        if self.ids is None:
            return {self.values.name if isinstance(self.values, pd.Series) else None: slice(None)}
        for column, ids in self.ids.items():
            if ids.hasnans:
                raise ValueError(
                    f"Column {column!r:.60} of {name} has {ids.isna().sum()} missing values, "
                    "expected an id in every row."
                )
        groups = self.ids.groupby([ids.to_numpy() for _, ids in self.ids.items()]).indices
        return dict(sorted(groups.items(), key=lambda group: group[1][0]))

    def get_longest_rows(self) -> Array | slice:
        if self.ids is None:
            return slice(None)
        return max(self.rows_by_key.values(), key=np.size)  # type: ignore[arg-type]


def _move_levels_to_columns(name: str, data: PandasObject, layout: FrameLayout) -> PandasObject:
    """An index that has the ids or a stated time column becomes columns, as in a long frame."""
    levels = list(data.index.names)
    keys = [*layout.id_columns, *([layout.time_column] if layout.is_time_column_stated else [])]
    key_levels = [level for level in levels if level is not None and level in keys]
    if len(levels) - len(key_levels) > 1:
        raise ValueError(
            f"{name} has a MultiIndex with the levels {levels!r:.60}, expected at most 1 level "
            "that is not a key. Set id_column and time_column to their names."
        )
    columns = tables.get_column_names(data) or []
    key_levels = [level for level in key_levels if level not in columns]
    return data.reset_index(key_levels) if key_levels else data


def _find_time_column(name: str, frame: pd.DataFrame, layout: FrameLayout) -> Column:
    if layout.time_column is not None and layout.time_column in frame:
        return layout.time_column
    reserved = [*layout.id_columns, *(layout.value_columns or [])]
    date_columns = [column for column in dates.find_date_columns(frame) if column not in reserved]
    if len(date_columns) > 1:
        raise ValueError(
            f"{name} has {len(date_columns)} date columns, {date_columns!r:.60}, expected at most "
            "1. Set one as the index or as time_column, and drop the others."
        )
    return date_columns[0] if date_columns else None
