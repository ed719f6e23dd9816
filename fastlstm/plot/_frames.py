"""Converts the arrays and pandas objects of a forecast to values and times that can be plotted."""

from collections.abc import Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeGuard, runtime_checkable

import numpy as np

from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array

if TYPE_CHECKING:
    import pandas as pd

type PandasObject = pd.Series | pd.DataFrame


@runtime_checkable
class _HasIloc(Protocol):
    """Matches a Series or a DataFrame, without importing pandas."""

    @property
    def iloc(self) -> object: ...


class KeyColumns(NamedTuple):
    """The columns of a long frame that identify a row, as opposed to the targets."""

    ids: list[Hashable]
    time: Hashable


def is_pandas(value: object) -> TypeGuard[PandasObject]:
    return isinstance(value, _HasIloc)


def get_key_columns(forecast: object) -> KeyColumns:
    """A Forecaster records them in `attrs`. Otherwise the non-numeric columns are the ids."""
    if not is_pandas(forecast) or forecast.ndim == 1:
        return KeyColumns([], None)
    if keys := forecast.attrs.get("fastlstm"):
        return KeyColumns(keys["id_columns"], keys.get("time_column"))
    frame = _index_frame_by_time("forecast", forecast)
    return KeyColumns(list(frame.select_dtypes(exclude=["number", "bool"])), None)


def remove_key_columns(name: str, value: object, key_columns: KeyColumns) -> object:
    """Returns the rows of one series without their ids, and with the times as the index."""
    if not is_pandas(value) or value.ndim == 1:
        return value
    id_columns = [column for column in key_columns.ids if column in value]
    if id_columns and (series_count := len(value[id_columns].drop_duplicates())) > 1:
        raise ValueError(
            f"{name} contains {series_count} series, expected 1. Select the rows of one value of "
            f"its id_column, {id_columns!r:.60}."
        )
    frame = value.drop(columns=id_columns)
    return frame.set_index(key_columns.time) if key_columns.time in frame else frame


def index_by_time(name: str, value: object) -> object:
    """Gives a pandas object with unambiguous dates a time index. Returns other values unchanged."""
    if is_pandas(value):
        return _index_frame_by_time(name, value)
    if hasattr(value, "columns") and hasattr(value, "to_pandas"):
        raise TypeError(
            f"{name} is a {type(value).__module__}.{type(value).__name__}, expected a pandas "
            "object or an array. Convert it with to_pandas()."
        )
    return value


def _index_frame_by_time(name: str, frame: PandasObject) -> PandasObject:
    from fastlstm._core import dates

    if frame.ndim == 2 and len(date_columns := dates.find_date_columns(frame)) == 1:
        frame = frame.set_index(date_columns[0])
    with suppress(ValueError):  # Raised by the unpacking too, unless there is exactly 1 candidate
        ((times, *_),) = dates.parse_date_candidates(
            name, frame.index, parses_numbers=frame.index.name is not None
        )
        if times.dtype.kind != "M":
            times = times.total_seconds() if times.dtype.kind == "m" else times.to_timestamp()
        return frame.set_axis(times)
    return frame


def pivot_backtest(name: str, value: object) -> object:
    """Converts the long backtest of one series to wide format, with a row per forecast origin."""
    frame = index_by_time(name, value)
    if not is_pandas(frame) or "step_ahead" not in list(getattr(frame, "columns", [])):
        return frame
    origins = frame.index.to_series().where(frame["step_ahead"].to_numpy() == 1).ffill()
    values = frame.loc[:, "step_ahead":].set_index([origins.to_numpy(), "step_ahead"])
    if values.index.has_duplicates:
        raise ValueError(
            f"{name} has {values.index.duplicated().sum()} duplicate (origin, step_ahead) pairs, "
            "expected 0. Select the rows of one series."
        )
    return values.unstack().swaplevel(axis=1).sort_index(axis=1, level=0, sort_remaining=False)


def select_targets(name: str, value: object, target_names: list[Hashable]) -> Array:
    """Returns (steps, targets). A frame that has all `target_names` is reduced to those columns."""
    if is_pandas(value):
        frame = value
        if all(target in getattr(frame, "columns", ()) for target in target_names):
            frame = frame[target_names]
        value = frame.astype(float)
    array = array_checks.as_real_array(name, value)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} has shape {array.shape}, expected (steps,) or (steps, columns).")
    return array[:, None] if array.ndim == 1 else array


def unflatten_columns(name: str, value: object, row_count: int, group_count: int) -> Array:
    """Reshapes an array, or a frame with groups of columns, to (row_count, group_count, -1)."""
    array = array_checks.as_real_array(name, np.asarray(value))
    if array.shape[:1] != (row_count,) or not array.size or array.size % (row_count * group_count):
        raise ValueError(
            f"{name} has shape {array.shape}, expected ({row_count}, {group_count}, ...)."
        )
    return array.reshape(row_count, group_count, -1)
