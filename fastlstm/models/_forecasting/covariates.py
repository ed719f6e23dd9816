"""Matches a Forecaster's `future` and `static` with its series, by id and by time."""

from typing import Any

import numpy as np
import pandas as pd

from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data import tables
from fastlstm.models._data.tables import Column
from fastlstm.models._forecasting.series import Series, SeriesReader
from fastlstm.models._forecasting.source import Source
from fastlstm.models._forecasting.times import numeric
from fastlstm.models._forecasting.times.clock import convert_to_seconds, find_nearest
from fastlstm.models._forecasting.times.timeline import MAX_DEVIATION


def read_futures(
    future: Any, histories: list[Series], is_list: bool, known: Array, reader: SeriesReader
) -> list[Array]:
    """Returns the `known` columns for the steps after each history."""
    is_per_series = isinstance(future, list | tuple | np.ndarray) and (
        is_list or len(histories) > 1
    )
    if is_per_series and len(future) != len(histories):
        raise ValueError(
            f"future has {len(future)} items, expected {len(histories)}: one per history."
        )
    columns = reader.layout.value_columns
    layout = reader.layout._replace(value_columns=columns and [columns[index] for index in known])
    horizon = reader.time_reader.horizon

    futures = []
    for index, history in enumerate(histories):
        if is_per_series or not index:  # A shared future is read once.
            source = Source("future", future[index] if is_per_series else future, layout)
            time_candidates = _parse_times(source, history, reader)
        rows = slice(None) if source.ids is None else source.rows_by_key.get(history.key, slice(0))
        candidates = [times[rows] for times in time_candidates]
        table = source.table[rows][_select_future_rows(candidates, history, horizon)]
        array_checks.check_shape("future", table, (horizon, len(known)), "horizon, known")
        futures.append(table)
    return futures


def _parse_times(source: Source, history: Series, reader: SeriesReader) -> list[pd.Index]:
    """Returns each interpretation of the times of `future`, or none if it has only row numbers."""
    labels = history.timeline.labels
    in_utc = getattr(labels, "tz", None) is not None
    if candidates := reader.time_reader.parse_dates("future", source, in_utc):
        date_format = reader.time_reader.calendar.date_format
        in_known_format = [candidate for candidate in candidates if candidate.format == date_format]
        return [candidate.times for candidate in in_known_format or candidates]
    index = source.index
    if source.has_time_column or numeric.holds_years_or_unix_times(index):
        return [index]
    if history.timeline.step_size and labels.dtype.kind in "iuf" and index.dtype.kind in "iuf":
        future_labels = labels[history.timeline.step_count :]
        has_same_name = index.name is not None and index.name == labels.name
        if has_same_name or index.dtype.kind == "f" or future_labels.isin(index).all():
            return [index]
        if numeric.holds_years_or_unix_times(labels):  # The index in fit may be unnamed.
            columns = [pd.Index(source.values[column]) for column in source.unused_columns]
            return [column for column in columns if future_labels.isin(column).all()]
    return []


def _select_future_rows(candidates: list[pd.Index], history: Series, horizon: int) -> Array | slice:
    if not candidates:
        return slice(None)
    if not history.timeline.step_size:  # The history has no times to continue.
        return np.asarray(candidates[0].argsort())
    expected = history.timeline.labels[-horizon:]
    matches = [_match_times(times, expected, history.timeline.step_size) for times in candidates]
    row_indices = max(matches, key=np.min)
    if len(missing := expected[row_indices < 0]):
        raise ValueError(
            f"future lacks {missing[0]}, expected a row for each of the {horizon} steps after "
            f"{history.name}."
        )
    return row_indices


def _match_times(actual: pd.Index, expected: pd.Index, step_size: float) -> Array:
    """Returns the row of `actual` for each expected time, or -1."""
    if actual.has_duplicates:
        raise ValueError(
            f"future has the duplicate time {actual[actual.duplicated()][0]}, expected unique "
            "times within a series."
        )
    actual, expected = (
        times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
        for times in (actual, expected)
    )
    kinds = {actual.dtype.kind, expected.dtype.kind}
    if actual.empty or not (kinds == {"M"} or kinds <= set("iuf")):
        return np.asarray(actual.get_indexer(expected))
    if kinds == {"M"}:
        if (actual.tz is None) != (expected.tz is None):
            actual = actual.tz_localize(None)
            expected = expected.tz_localize(None)
        actual_offsets = convert_to_seconds(actual, expected[0])
        expected_offsets = convert_to_seconds(expected, expected[0])
    else:
        actual_offsets = actual.to_numpy(float)
        expected_offsets = expected.to_numpy(float)
    order = np.argsort(actual_offsets)
    row_indices = order[find_nearest(actual_offsets[order], expected_offsets)]
    is_near = np.abs(actual_offsets[row_indices] - expected_offsets) <= MAX_DEVIATION * step_size
    return np.where(is_near, row_indices, -1)


def select_static_rows(
    static: Any, series: list[Series], id_columns: list[Column], columns: list[Column] | None
) -> Array | pd.DataFrame:
    """Returns a row of attributes for each series: by its key, where both have keys."""
    static = tables.convert_to_pandas(static, "static")
    if isinstance(static, pd.Series):
        is_one_row = columns and set(columns) <= set(static.index)
        static = static.to_frame().T if is_one_row else static.to_frame()
    if isinstance(static, pd.DataFrame):
        static = _match_static_keys(static, series, id_columns)
    else:
        static = tables.read_table("static", [static] if np.isscalar(static) else static)
        static = static.T if len(series) == 1 == static.shape[1] else static
    if len(static) != len(series):
        raise ValueError(f"static has {len(static)} rows, expected {len(series)}: one per series.")
    return static


def _match_static_keys(
    static: pd.DataFrame, series: list[Series], id_columns: list[Column]
) -> pd.DataFrame:
    if id_columns and all(column in static for column in id_columns):
        static = static.set_index(id_columns)
    keys = pd.Index([single_series.key for single_series in series], object, tupleize_cols=False)
    if not keys.is_unique or keys.hasnans:
        return static
    static_keys = static.index.to_flat_index()
    if static_keys.is_unique and keys.isin(static_keys).all():
        return static.iloc[static_keys.get_indexer(keys)]
    has_row_numbers = static.index.dtype.kind == "i" and static.index.name is None
    if id_columns or (len(keys) > 1 and not has_row_numbers):
        raise ValueError(
            f"static has the keys {list(static_keys)!r:.60}, expected one row for each of the "
            f"series {list(keys)!r:.60}, keyed by its index or by id_column."
        )
    return static
