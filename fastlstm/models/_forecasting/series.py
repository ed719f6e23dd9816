"""Reads the series that a Forecaster is given: one, a list, or a long frame."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import combinations
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from fastlstm._core import dates
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data import tables
from fastlstm.models._data.tables import TableLike
from fastlstm.models._forecasting.source import FrameLayout, Source
from fastlstm.models._forecasting.times.numeric import MAX_YEAR, MIN_YEAR
from fastlstm.models._forecasting.times.reader import TimeReader
from fastlstm.models._forecasting.times.timeline import Timeline

MAX_NESTED_LIST_WIDTH = 16  # Wider nested lists are ambiguous with a list of series.
MAX_CHECKED_COLUMN_COUNT = 40


class Series(NamedTuple):
    name: str  # For error messages
    key: Hashable  # As in Source.rows_by_key
    table: Array  # (steps, columns) in the order of time, with NaN for an absent step
    timeline: Timeline
    source: Source
    origins: Array = np.empty(0, int)  # The first step of each requested forecast


class SeriesReader:
    """Without a `column_count`, the first series sets the columns, and the others must agree."""

    def __init__(self, layout: FrameLayout, time_reader: TimeReader, column_count: int = 0) -> None:
        self.layout = layout
        self.time_reader = time_reader
        self.column_count = column_count

    def is_list(self, name: str, value: TableLike) -> bool:
        """Whether `value` is a list of series, as opposed to the rows of one."""
        if isinstance(value, Mapping):
            raise TypeError(
                f"{name} is a dict, expected an array, a DataFrame or a list. Pass a DataFrame of "
                "it, or a list of its values."
            )
        if not tables.contains_sequences(value):
            return len(getattr(value, "shape", ())) == 3
        first_item = next(iter(value))
        is_nested = hasattr(first_item, "shape") or tables.contains_sequences(first_item)
        if is_nested or len(set(map(np.size, value))) > 1:
            return True
        if not self.column_count and len(first_item) > min(len(value), MAX_NESTED_LIST_WIDTH):
            raise ValueError(
                f"{name} is {len(value)} lists of {len(first_item)} numbers, which is ambiguous: "
                "expected a list of arrays for multiple series, or one array for the rows of one "
                "table."
            )
        return self.column_count == 1 < len(first_item)

    def read_series(self, name: str, value: TableLike) -> list[Series]:
        items = {name: value}
        if self.is_list(name, value):
            members = cast("Iterable[TableLike]", value)
            items = {f"{name}[{index}]": item for index, item in enumerate(members)}
        if not items:
            raise ValueError(f"{name} is empty, expected at least one series.")
        sources = {name: self._read_source(name, item) for name, item in items.items()}
        # Infer the calendar from the longest series, independent of the list order.
        by_length = sorted(sources, key=lambda name: -len(sources[name].table))
        timelines = {
            name: self.time_reader.read_timelines(name, sources[name]) for name in by_length
        }
        return [
            _align_rows(source, key, *timelines[name][key])
            for name, source in sources.items()
            for key in source.rows_by_key
        ]

    def _read_source(self, name: str, original: TableLike) -> Source:
        is_first = not self.column_count
        if is_first:
            self._check_key_columns(name, original)
        source = Source(name, original, self.layout)
        if not len(source.table):
            raise ValueError(f"{name} is too short: it has 0 steps, expected at least 1.")
        if is_first:
            self.column_count = source.table.shape[1]
            self.layout = self.layout._replace(value_columns=source.columns)
            has_keys = source.ids is not None or source.has_time_column
            if source.columns and source.index.dtype.kind in "iu" and not has_keys:
                _reject_unnamed_keys(name, source.values)
        self._check_time_column(name, source)
        if source.table.shape[1] != self.column_count:
            raise ValueError(
                f"{name} has {source.table.shape[1]} columns, expected {self.column_count}."
            )
        return source

    def _check_time_column(self, name: str, source: Source) -> None:
        """A history may come without times, unless an unused column could be holding them."""
        has_times = source.has_time_column or dates.holds_dates(source.index)
        if self.layout.is_time_column_stated and not has_times and source.unused_columns:
            raise ValueError(
                f"{name} lacks the column {self.layout.time_column!r:.60}, expected as "
                f"time_column. Rename its time column, or drop {source.unused_columns!r:.60} to "
                "use the row order."
            )

    def _check_key_columns(self, name: str, original: TableLike) -> None:
        levels = original.index.names if tables.is_pandas(original) else []
        available = [*(tables.get_column_names(original) or []), *levels]
        for column in [*self.layout.id_columns, self.layout.time_column]:
            if column is not None and column not in available:
                setting = "id_column" if column in self.layout.id_columns else "time_column"
                raise ValueError(
                    f"{name} lacks the column {column!r:.60}, expected as {setting}. Its columns "
                    f"and index levels are {available!r:.60}."
                )


def _align_rows(source: Source, key: Hashable, name: str, timeline: Timeline) -> Series:
    rows = source.table[source.rows_by_key[key]]
    is_kept = timeline.step_indices >= 0
    table = np.full((timeline.step_count, rows.shape[1]), np.nan)
    table[timeline.step_indices[is_kept]] = rows[is_kept]
    return Series(name, key, table, timeline, source)


def _reject_unnamed_keys(name: str, frame: pd.DataFrame) -> None:
    """Two integer columns that span a grid are an id and a time, unless they make up a date."""
    numbers = frame.select_dtypes("number").iloc[:, :MAX_CHECKED_COLUMN_COUNT]
    integers = numbers.loc[:, (numbers % 1 == 0).all().to_numpy(bool)]
    row_count = len(frame)
    value_counts = integers.nunique().to_numpy()
    repeating_columns = np.flatnonzero((value_counts > 1) & (value_counts <= row_count / 2))
    for indices in map(list, combinations(repeating_columns, 2)):
        pair = integers.iloc[:, indices]
        spans_grid = 12 < row_count <= value_counts[indices].prod() <= 4 * row_count
        if spans_grid and not _are_date_parts(pair) and not pair.duplicated().any():
            raise ValueError(
                f"The integer columns {list(pair)!r:.60} of {name} form a grid of ids and times, "
                "expected id_column and time_column to name them. For a single series, drop them "
                "or pass an array."
            )


def _are_date_parts(pair: pd.DataFrame) -> bool:
    maxima = pair.max()
    is_year_and_part = maxima.between(MIN_YEAR, MAX_YEAR).any() and maxima.min() in (4, 12)
    has_date_names = pair.columns.map(str).str.contains("(?i)year|month|week|day|hour").all()
    return bool(is_year_and_part or has_date_names)
