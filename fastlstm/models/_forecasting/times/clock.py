"""Converts between the times of a series and the wall time of its local clock."""

import numpy as np
import pandas as pd

from fastlstm._core.checks.array_checks import Array

EPOCH = pd.Timestamp(0, unit="s")
HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = 365.2425 * DAY


class LocalClock:
    """The clock of sorted `times`.

    Args:
        times: Naive times are wall times already.
        time_zone: Replaces the zone of `times`.
        utc_offsets: Of each of `times`, which are then in UTC. They replace a time zone.
    """

    def __init__(
        self,
        times: pd.DatetimeIndex,
        time_zone: str | None = None,
        utc_offsets: pd.Index | None = None,
    ) -> None:
        self._times = times
        self._time_zone = time_zone or times.tz
        self._utc_offsets = None if time_zone else utc_offsets

    def convert_to_wall(self, times: pd.DatetimeIndex) -> pd.DatetimeIndex:
        if self._times.tz is None:
            return times
        if self._utc_offsets is None:
            return times.tz_convert(self._time_zone).tz_localize(None)
        nearest_rows = find_nearest(convert_to_seconds(self._times), convert_to_seconds(times))
        return times.tz_localize(None) + self._utc_offsets[nearest_rows]

    def convert_from_wall(self, wall_times: pd.DatetimeIndex) -> pd.DatetimeIndex:
        """A repeated wall time is its first occurrence, and a skipped one the next valid time."""
        if self._times.tz is None:
            return wall_times
        if self._utc_offsets is not None:
            in_utc = wall_times.tz_localize("UTC")
            return in_utc - (self.convert_to_wall(in_utc) - wall_times)
        is_first = np.ones(len(wall_times), bool)
        times = wall_times.tz_localize(self._time_zone, is_first, "shift_forward")
        return times.unique().tz_convert(self._times.tz)


def convert_to_seconds(times: pd.DatetimeIndex, origin: pd.Timestamp | None = None) -> Array:
    """Seconds since `origin`, or since 1970. A near origin keeps nanoseconds exact in float64."""
    if origin is None:
        origin = EPOCH if times.tz is None else EPOCH.tz_localize("UTC")
    return np.asarray((times - origin).to_numpy() / np.timedelta64(1, "s"))


def find_nearest(sorted_values: Array, values: Array) -> Array:
    """Returns indices into `sorted_values`. A tie goes to the earlier one, as noon to its day."""
    return np.searchsorted((sorted_values[1:] + sorted_values[:-1]) / 2, values)
