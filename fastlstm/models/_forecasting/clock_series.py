"""Moves a series onto the steps of its local clock, and its forecasts back.

Where the clock skips an hour, the series gets missing values. Where it repeats one, the model reads
the first of the two, and both get the same forecast.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._forecasting.series import Series
from fastlstm.models._forecasting.times.clock import HOUR

MIN_SPARE_STEP_LIMIT = 4


class ClockSeries(NamedTuple):
    table: Array
    origins: Array
    clock_seconds: Array | None  # Of each step, if there are dates
    step_size: float


def convert_to_clock_steps(series: Series) -> ClockSeries:
    timeline = series.timeline
    table = series.table
    origins = series.origins
    if timeline.clock_indices is not None:
        clock_indices, first_rows = np.unique(
            timeline.clock_indices[: len(table)], return_index=True
        )
        table = np.full((clock_indices[-1] + 1, table.shape[1]), np.nan)
        table[clock_indices] = series.table[first_rows]
        origins = _convert_origins(timeline.clock_indices, origins)
    return ClockSeries(table, origins, timeline.clock_seconds, timeline.step_size)


def _convert_origins(clock_indices: Array, origins: Array) -> Array:
    return np.asarray(np.maximum.accumulate(clock_indices)[origins - 1] + 1)


def select_forecast_steps(series: list[Series], values: Array, horizon: int) -> Array:
    """From (origins, targets, clock steps, quantiles), selects the `horizon` real steps."""
    if all(single_series.timeline.clock_indices is None for single_series in series):
        return values[:, :, :horizon]
    steps = np.concatenate([_get_clock_steps(single_series, horizon) for single_series in series])
    return np.take_along_axis(values, steps.clip(0, values.shape[2] - 1)[:, None, :, None], axis=2)


def _get_clock_steps(series: Series, horizon: int) -> Array:
    """Returns (origins, horizon): how many clock steps each real step lies after its origin."""
    steps = np.arange(horizon)
    clock_indices = series.timeline.clock_indices
    if clock_indices is None:
        return np.broadcast_to(steps, (len(series.origins), horizon))
    clock_origins = _convert_origins(clock_indices, series.origins)
    return np.asarray(clock_indices[series.origins[:, None] + steps] - clock_origins[:, None])


def count_spare_steps(series: list[Series], horizon: int) -> int:
    """The steps by which a forecast across a skipped hour reaches beyond `horizon`.

    Steps of minutes or seconds would multiply the outputs, so those are limited.
    """
    step_sizes = [
        single_series.timeline.step_size
        for single_series in series
        if _has_clock_changes(single_series)
    ]
    limit = max(MIN_SPARE_STEP_LIMIT, horizon // 4)
    return min(round(HOUR / step_sizes[0]), limit) if step_sizes else 0


def _has_clock_changes(series: Series) -> bool:
    timeline = series.timeline
    if timeline.clock_indices is None:
        return False
    last_time = timeline.labels[-1]
    utc_offsets = {(last_time + pd.Timedelta(days=days)).utcoffset() for days in (0, 120, 240)}
    return len(utc_offsets) > 1 or bool((np.diff(timeline.clock_indices) != 1).any())
