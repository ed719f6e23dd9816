"""Enumerates the steps of a frequency around some times, and assigns each time to a step.

The frequency gives only the length of a step. Its phase, such as the weekday of weekly times or
the day of monthly ones, comes from the times.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._forecasting.times import frequency
from fastlstm.models._forecasting.times.clock import (
    DAY,
    HOUR,
    LocalClock,
    convert_to_seconds,
    find_nearest,
)
from fastlstm.models._forecasting.times.timeline import MAX_DEVIATION, IrregularTimesError

# A grid may exceed one of these, but not both. Closed times count.
MAX_GRID_STEPS_PER_ROW = 50
MAX_SPARSE_GRID_SIZE = 10**6
MIN_MODAL_PHASE_FRACTION = (
    0.45  # Local times in UTC have two phases, of which one is this frequent.
)


class Alignment(NamedTuple):
    grid: pd.DatetimeIndex
    grid_indices: Array  # Of the nearest step to each time
    deviation_seconds: Array  # Of each time from that step


def check_step_count(name: str, step_count: float, row_count: int) -> None:
    max_step_count = max(MAX_GRID_STEPS_PER_ROW * row_count, MAX_SPARSE_GRID_SIZE)
    if step_count > max_step_count:
        raise IrregularTimesError(
            name,
            f"{row_count} rows span {step_count:.3g} steps, expected at most {max_step_count}",
            "Check for an incorrect timestamp, or set freq to a longer step.",
        )


def align_times(
    name: str,
    times: pd.DatetimeIndex,
    clock: LocalClock,
    freq: offsets.BaseOffset,
    extra_step_count: int,
) -> Alignment:
    """The grid covers the sorted `times`, and at least `extra_step_count` later steps."""
    step_seconds = frequency.get_step_seconds(freq)
    check_step_count(name, (times[-1] - times[0]).total_seconds() / step_seconds, len(times))
    grids = _build_grids(times, clock, freq, extra_step_count + 2)
    alignments = [_align_to_grid(times, grid) for grid in grids]
    grid, grid_indices, deviations = min(
        alignments, key=lambda alignment: np.count_nonzero(alignment.deviation_seconds)
    )
    # Local times that are stored in UTC move by an hour twice a year. The grid follows them.
    has_moved = len(times) > 1 and deviations[-1] == deviations[-2] and abs(deviations[-1]) == HOUR
    if has_moved and step_seconds * MAX_DEVIATION >= HOUR:
        shift = deviations[-1]
        return Alignment(grid + pd.Timedelta(seconds=shift), grid_indices, deviations - shift)
    return Alignment(grid, grid_indices, deviations)


def _align_to_grid(times: pd.DatetimeIndex, grid: pd.DatetimeIndex) -> Alignment:
    grid_seconds = convert_to_seconds(grid, times[0])
    seconds = convert_to_seconds(times, times[0])
    grid_indices = find_nearest(grid_seconds, seconds)
    return Alignment(grid, grid_indices, seconds - grid_seconds[grid_indices])


def _build_grids(
    times: pd.DatetimeIndex, clock: LocalClock, freq: offsets.BaseOffset, extra_step_count: int
) -> list[pd.DatetimeIndex]:
    """Returns the possible grids, the preferred one first."""
    wall_times = clock.convert_to_wall(times)
    step = frequency.get_fixed_step(freq)
    if step is None:
        build_grid = _build_custom_grid if frequency.is_custom(freq) else _build_monthly_grid
        return [clock.convert_from_wall(build_grid(wall_times, freq, extra_step_count))]

    def build_in_elapsed_time() -> pd.DatetimeIndex:
        return _build_fixed_grid(times, step, extra_step_count)

    day = pd.Timedelta(seconds=DAY)
    fits_local_clock = not (day % step and step % day)
    is_elapsed = isinstance(times.freq, offsets.Tick) or not pd.Timedelta(seconds=HOUR) % step
    if times.tz is None or is_elapsed or not fits_local_clock:
        return [build_in_elapsed_time()]
    wall_grid = _build_fixed_grid(wall_times.sort_values(), step, extra_step_count)
    grids = [clock.convert_from_wall(wall_grid), build_in_elapsed_time()]
    # Until the clock changes, only the phase tells which of the two the steps follow.
    starts_at_utc_midnight = _starts_at_midnight(grids[1].tz_convert(None)[0], step)
    is_utc_schedule = starts_at_utc_midnight and not _starts_at_midnight(wall_grid[0], step)
    return grids[::-1] if is_utc_schedule and step < day else grids


def _starts_at_midnight(time: pd.Timestamp, step: pd.Timedelta) -> bool:
    return not (time - time.normalize()) % step


def _build_fixed_grid(
    times: pd.DatetimeIndex, step: pd.Timedelta, extra_step_count: int
) -> pd.DatetimeIndex:
    if step % pd.Timedelta(1, times.unit):
        times = times.as_unit("ns")
    step = step.as_unit(times.unit)
    naive_times = times.tz_convert(None) if times.tz is not None else times
    midnight = naive_times[0].normalize()
    origin = midnight + _estimate_phase((naive_times - midnight) % step, step)
    start = origin + (naive_times[0] - origin) // step * step
    step_count = (naive_times[-1] - start) // step + 1 + extra_step_count
    grid = pd.date_range(start, periods=step_count, freq=step, unit=times.unit)
    return grid if times.tz is None else grid.tz_localize("UTC").tz_convert(times.tz)


def _estimate_phase(phases: pd.TimedeltaIndex, step: pd.Timedelta) -> pd.Timedelta:
    fractions = phases.value_counts(normalize=True)
    if fractions.iloc[0] >= MIN_MODAL_PHASE_FRACTION:
        return fractions.index[0]
    circular_mean = np.angle(np.exp(2j * np.pi * np.asarray(phases / step)).mean()) / (2 * np.pi)
    is_whole_seconds = not step % pd.Timedelta(seconds=1)
    if is_whole_seconds and abs(circular_mean) <= MAX_DEVIATION:
        return pd.Timedelta(0, phases.unit)  # Assume a sampling schedule with phase 0.
    return (step * circular_mean).as_unit(phases.unit)


def _build_monthly_grid(
    wall_times: pd.DatetimeIndex, freq: offsets.BaseOffset, extra_step_count: int
) -> pd.DatetimeIndex:
    month_count = frequency.get_month_count(freq)
    preferred_anchors = (type(freq),) if isinstance(freq, frequency.MONTH_ANCHORS) else ()
    anchor = frequency.select_month_anchor(wall_times, preferred_anchors + frequency.MONTH_ANCHORS)
    typical_times = wall_times[wall_times + anchor(0) == wall_times] if anchor else wall_times

    month_ordinals = 12 * wall_times.year + wall_times.month - 1
    month_phase = (month_ordinals % month_count).value_counts().index[0]
    lead_month_count = month_count + (month_ordinals[0] - month_phase) % month_count
    start = wall_times[0].normalize().replace(day=1) - offsets.MonthBegin(lead_month_count)
    step_count = (month_ordinals[-1] - month_ordinals[0]) // month_count + 3 + extra_step_count
    month_starts = pd.date_range(
        start, periods=step_count, freq=offsets.MonthBegin(month_count), unit=wall_times.unit
    )
    if anchor:
        days = month_starts + anchor(0)
    else:
        day = np.quantile(wall_times.day, 0.5, method="higher")
        days = month_starts + pd.to_timedelta(np.minimum(month_starts.days_in_month, day) - 1, "D")
    return (days + _estimate_time_of_day(typical_times)).as_unit(wall_times.unit)


def _estimate_time_of_day(wall_times: pd.DatetimeIndex) -> pd.Timedelta:
    day = pd.Timedelta(days=1)
    return _estimate_phase(wall_times - wall_times.normalize(), day) % day


def _build_custom_grid(
    wall_times: pd.DatetimeIndex, freq: offsets.BaseOffset, extra_step_count: int
) -> pd.DatetimeIndex:
    start = wall_times[0]
    if frequency.get_step_seconds(freq) >= DAY:
        start = start.normalize() + _estimate_time_of_day(wall_times)
    start = freq.rollforward(start)
    past = pd.date_range(start, max(start, wall_times[-1]), freq=freq, unit=wall_times.unit)
    future = pd.date_range(past[-1], periods=extra_step_count + 1, freq=freq, unit=past.unit)
    return past.append(future[1:])
