"""The timeline of a series with dates, for a given frequency and closed times."""

from functools import cached_property

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.dates import ParsedDates
from fastlstm.models._forecasting.times import frequency
from fastlstm.models._forecasting.times.clock import (
    DAY,
    EPOCH,
    HOUR,
    WEEK,
    LocalClock,
    convert_to_seconds,
)
from fastlstm.models._forecasting.times.closed_times import is_closed
from fastlstm.models._forecasting.times.grids import align_times
from fastlstm.models._forecasting.times.timeline import Timeline


class SortedDates:
    """The dates, periods or durations of one series, as a sorted DatetimeIndex with its clock."""

    def __init__(self, name: str, parsed: ParsedDates, fitted_time_zone: str | None) -> None:
        self.name = name
        self.original = parsed.times
        times = parsed.times
        if isinstance(times, pd.PeriodIndex):
            times = times.to_timestamp()
        elif isinstance(times, pd.TimedeltaIndex):
            times = EPOCH + times
        self.order = times.argsort()
        # Slicing keeps the index's freq, which sorting would lose.
        self.times = times[::-1] if times[0] > times[-1] else times
        if not self.times.is_monotonic_increasing:
            self.times = times[self.order]

        utc_offsets = None if parsed.utc_offsets is None else parsed.utc_offsets[self.order]
        self.time_zone = None if utc_offsets is not None else get_zone_name(times)
        # UTC and a named zone differ only in how they store times. Two named zones are two sites.
        uses_fitted_zone = "UTC" in (fitted_time_zone, get_zone_name(times))
        self.clock = LocalClock(
            self.times, fitted_time_zone if uses_fitted_zone else None, utc_offsets
        )

    def __len__(self) -> int:
        return len(self.times)

    @property
    def has_weekdays(self) -> bool:
        return not isinstance(self.original, pd.TimedeltaIndex)

    def convert_to_labels(self, times: pd.DatetimeIndex) -> pd.Index:
        """Returns `times` with the type and the name of the original index."""
        if isinstance(self.original, pd.PeriodIndex):
            times = times.to_period(self.original.freq)
        elif isinstance(self.original, pd.TimedeltaIndex):
            times = times - EPOCH
        return times.rename(self.original.name)


def get_zone_name(times: pd.DatetimeIndex) -> str | None:
    return "UTC" if str(times.tz) == "UTC" else getattr(times.tz, "key", None)


class DatedSteps:
    """The steps of one frequency from the first to the last row of a series, open or closed."""

    def __init__(self, dates: SortedDates, freq: offsets.BaseOffset, extra_step_count: int) -> None:
        self.dates = dates
        self.freq = freq
        self.step_seconds = frequency.get_step_seconds(freq)
        self.grid, self.grid_indices, self.deviation_seconds = align_times(
            dates.name, dates.times, dates.clock, freq, extra_step_count
        )
        self._extra_step_count = extra_step_count

    @cached_property
    def wall_seconds(self) -> Array:
        return convert_to_seconds(self.dates.clock.convert_to_wall(self.grid))

    def find_closed_rows(self, closed_times: Array) -> Array:
        is_outside = is_closed(closed_times, self.wall_seconds[self.grid_indices])
        if frequency.is_custom(self.freq):  # Its grid has only open steps.
            is_outside |= np.abs(self.deviation_seconds) > self.step_seconds / 2
        return is_outside

    def get_open_steps(self, closed_times: Array) -> tuple[Array, Array]:
        """Returns the wall time of each open step in seconds, and whether it has a row."""
        has_row = np.zeros(len(self.grid), bool)
        has_row[self.grid_indices] = True
        span = slice(self.grid_indices[0], self.grid_indices[-1] + 1)
        is_open = ~is_closed(closed_times, self.wall_seconds[span])
        return self.wall_seconds[span][is_open], has_row[span][is_open]

    def crosses_midnight(self, closed_times: Array) -> bool:
        """Whether a change of the UTC offset has moved daily rows onto a closed weekday."""
        is_moved = np.abs(self.deviation_seconds) == HOUR
        row_seconds = self.wall_seconds[self.grid_indices] + self.deviation_seconds
        return self.step_seconds == DAY and is_closed(closed_times, row_seconds[is_moved]).sum() > 1

    def build_timeline(
        self, closed_times: Array, horizon: int, follows_local_clock: bool
    ) -> Timeline:
        """Rows at closed times get the step index -1."""
        is_closed_row = self.find_closed_rows(closed_times)
        open_indices = np.flatnonzero(~is_closed(closed_times, self.wall_seconds))
        steps = np.searchsorted(open_indices, self.grid_indices[~is_closed_row])
        if steps[-1] + horizon >= len(open_indices):  # Too few of the extra steps are open.
            extra_step_count = 2 * self._extra_step_count + int(WEEK / self.step_seconds)
            extended_steps = DatedSteps(self.dates, self.freq, extra_step_count)
            return extended_steps.build_timeline(closed_times, horizon, follows_local_clock)

        label_indices = open_indices[steps[0] : steps[-1] + horizon + 1]
        step_indices = np.full(len(self.dates), -1)
        step_indices[self.dates.order[~is_closed_row]] = steps - steps[0]
        timeline = Timeline(
            self.dates.convert_to_labels(self.grid[label_indices]),
            step_indices,
            self.step_seconds,
            self.wall_seconds[label_indices],
        )
        return self._follow_local_clock(timeline, closed_times) if follows_local_clock else timeline

    def _follow_local_clock(self, timeline: Timeline, closed_times: Array) -> Timeline:
        """Numbers the steps by wall time, so that a daily season keeps its period."""
        seconds = timeline.clock_seconds
        is_fixed = not frequency.is_custom(self.freq) and self.step_seconds >= 1
        if seconds is None or self.grid.tz is None or not is_fixed or HOUR % self.step_seconds:
            return timeline
        positions = (seconds - seconds.min()) / self.step_seconds
        wall_indices = np.rint(positions).astype(int)
        if np.abs(positions - wall_indices).max() > 1e-3:  # The clock moved by part of a step.
            return timeline
        wall_grid = seconds.min() + self.step_seconds * np.arange(wall_indices.max() + 1)
        is_open = ~is_closed(closed_times, wall_grid)
        clock_indices = np.cumsum(is_open)[wall_indices] - 1
        return timeline._replace(clock_seconds=wall_grid[is_open], clock_indices=clock_indices)
