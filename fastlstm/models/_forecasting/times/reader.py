"""Detects whether the index of a source holds dates, numeric times or row labels."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from fastlstm._core import dates
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.dates import ParsedDates
from fastlstm.models._forecasting.source import Source
from fastlstm.models._forecasting.times import numeric
from fastlstm.models._forecasting.times.calendar import Calendar, TimelineBuilder
from fastlstm.models._forecasting.times.timeline import Timeline


class TimeReader:
    """Reads the times of one call's series. A fit also completes `calendar`."""

    def __init__(self, calendar: Calendar, horizon: int, is_fit: bool) -> None:
        self.horizon = horizon
        self._is_fit = is_fit
        self._builder = TimelineBuilder(calendar, horizon, is_fit)
        # Series often share their times, which are slow to align.
        self._cache: dict[Hashable, Timeline] = {}

    @property
    def calendar(self) -> Calendar:
        return self._builder.calendar

    def parse_dates(self, name: str, source: Source, in_utc: bool = False) -> list[ParsedDates]:
        index = source.index
        may_be_dates = source.has_time_column or not isinstance(index, pd.RangeIndex)
        parses_numbers = may_be_dates and self.calendar.numeric_step is None
        return dates.parse_date_candidates(
            name, index, parses_numbers=parses_numbers, in_utc=in_utc
        )

    def read_timelines(self, name: str, source: Source) -> dict[Hashable, tuple[str, Timeline]]:
        """Returns the name and the timeline of each series in `source`."""
        parsed = None
        if candidates := self.parse_dates(name, source):
            samples = [
                _select_rows(candidate, source.get_longest_rows()) for candidate in candidates
            ]
            parsed = candidates[self._builder.select_date_format(name, samples)]
        has_numeric_times = parsed is None and self._has_numeric_times(name, source)
        index = source.index
        hashes = pd.util.hash_pandas_object(index, index=False, categorize=False).to_numpy()
        index_type = index.dtype, index.name, getattr(index, "freq", None), has_numeric_times

        timelines = {}
        for key, rows in sorted(source.rows_by_key.items(), key=lambda item: -np.size(item[1])):  # type: ignore[arg-type]
            series_name = name if source.ids is None else f"{name} {str(key)!r}"
            cache_key = hashes[rows].tobytes(), index_type
            if cache_key not in self._cache:
                if parsed is not None:
                    timeline = self._builder.build_dated(series_name, _select_rows(parsed, rows))
                elif has_numeric_times:
                    timeline = self._builder.build_numeric(series_name, index[rows])
                else:
                    timeline = numeric.build_row_timeline(index[rows], self.horizon)
                self._cache[cache_key] = timeline
            timelines[key] = series_name, self._cache[cache_key]
        return timelines

    def _has_numeric_times(self, name: str, source: Source) -> bool:
        """For an index without dates. Raises if its rows could be out of order."""
        index = source.index
        calendar = self.calendar
        is_numeric = index.dtype.kind in "iuf"
        if source.has_time_column and not is_numeric:
            raise ValueError(f"{name} has the time {index[0]!r:.60}, expected a date or a number.")
        is_stated = self._is_fit and not calendar.is_inferred
        if calendar.freq is not None and (is_stated or source.has_time_column):
            raise ValueError(
                f"The model's freq is {calendar.get_freq()!r}, but {name} has times such as "
                f"{index[0]!s:.60}, expected dates. Convert them with pandas.to_datetime."
            )
        was_fitted_on_rows = (
            not self._is_fit and calendar.is_inferred and calendar.get_freq() is None
        )
        if was_fitted_on_rows and index.name is None and index.is_monotonic_increasing:
            return False  # A slice of row numbers may look like years.
        if source.has_time_column or numeric.holds_years_or_unix_times(index):
            return True
        if is_stated and is_numeric:
            return True
        if not numeric.may_hold_times(index):
            return False
        if not all(index[rows].is_monotonic_increasing for rows in source.rows_by_key.values()):
            raise ValueError(
                f"The index of {name}, {index[:5].tolist()!r:.60} in the first rows, is not "
                "monotonically increasing, expected sorted times. If it is the time, use "
                "sort_index() or set time_column. If the rows are in order, use "
                "reset_index(drop=True)."
            )
        # In a long frame, such an index numbers the rows of all series together.
        return source.ids is None and (self._is_fit or calendar.numeric_step is not None)


def _select_rows(parsed: ParsedDates, rows: Array | slice) -> ParsedDates:
    utc_offsets = None if parsed.utc_offsets is None else parsed.utc_offsets[rows]
    return ParsedDates(parsed.times[rows], parsed.format, utc_offsets)
