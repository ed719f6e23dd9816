"""Infers the calendar of a model, and applies it to each series.

An inferred calendar is accepted only if it matches the rows unambiguously. Otherwise the error
asks for an explicit `freq`.
"""

import warnings
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.dates import ParsedDates, is_sorted
from fastlstm.models._forecasting.times import frequency, numeric
from fastlstm.models._forecasting.times.clock import DAY
from fastlstm.models._forecasting.times.closed_times import (
    ALWAYS_OPEN,
    WEEKEND,
    find_ambiguous_slot,
    infer_closed_times,
)
from fastlstm.models._forecasting.times.dated import DatedSteps, SortedDates
from fastlstm.models._forecasting.times.timeline import (
    MIN_ALIGNED_FRACTION,
    MIN_CHECKED_ROW_COUNT,
    IrregularTimesError,
    Timeline,
    check_distinct_times,
    find_irregularity,
    find_recurring_gaps,
    find_sparsity,
)

MAX_STEP_RATIO = 1.25  # Two frequencies within it have the same step, as "SMS" and "SME" do.
_FREQ_HINT = (
    "Set freq to the step, such as 'D' or 'h', to treat absent steps as missing values. If they "
    "are zeros, use resample(...).sum(). To treat each row as one step, drop the times."
)
_CLOSED_HINT = (
    "If local times are stored in UTC, convert them with tz_convert. Otherwise drop the "
    "exceptional rows, or set freq to the calendar that applies: for example 'B' or 'D' for days, "
    "and pandas.offsets.BusinessHour(start=..., end=...) for hours."
)


class Calendar(NamedTuple):
    """The time metadata of a model. docs/model-files.md explains the fields."""

    freq: offsets.BaseOffset | None = None
    numeric_step: float | None = None
    closed_times: tuple[Array, ...] = ()  # One pattern for each kind of series
    is_inferred: bool = True
    date_format: str | None = None
    time_zone: str | None = None
    follows_local_clock: bool = True
    nominal_step_seconds: float | None = None

    @classmethod
    def from_setting(cls, freq: object) -> Calendar:
        if freq is None:
            return cls()
        if isinstance(freq, Real):
            return cls(
                numeric_step=scalar_checks.validate_positive("freq", freq), is_inferred=False
            )
        offset = frequency.parse_freq(freq)
        if offset == offsets.BusinessDay():
            return cls(offsets.Day(), closed_times=(WEEKEND,), is_inferred=False)
        return cls(offset, closed_times=(ALWAYS_OPEN,), is_inferred=False)

    def get_freq(self) -> offsets.BaseOffset | float | None:
        has_only_weekends = [np.array_equal(pattern, WEEKEND) for pattern in self.closed_times] == [
            True
        ]
        if self.freq == offsets.Day() and has_only_weekends:
            return offsets.BusinessDay()
        return self.numeric_step if self.freq is None else self.freq


class TimelineBuilder:
    """Builds the timelines of one call. The first series sets the unset fields of `calendar`.

    Only a fit may add closed times to a calendar that has some.
    """

    def __init__(self, calendar: Calendar, horizon: int, is_fit: bool) -> None:
        self.calendar = calendar
        self._horizon = horizon
        self._is_fit = is_fit
        self._time_zones: set[str | None] = set()
        self._infers_closed_times = not calendar.closed_times or (is_fit and calendar.is_inferred)

    def build_numeric(self, name: str, times: pd.Index) -> Timeline:
        check_distinct_times(name, times)
        step = self.calendar.numeric_step
        is_strict = self.calendar.is_inferred and len(times) >= MIN_CHECKED_ROW_COUNT
        if step is None and len(times) > 1:
            step = numeric.infer_numeric_step(times)
            is_strict = self.calendar.is_inferred
            self.calendar = self.calendar._replace(numeric_step=step)
        return numeric.build_numeric_timeline(name, times, step or 1, self._horizon, is_strict)

    def select_date_format(self, name: str, candidates: list[ParsedDates]) -> int:
        """Returns the index of the candidate that is in the known format, or clearly regular."""
        formats = [candidate.format for candidate in candidates]
        if self.calendar.date_format in formats:
            return formats.index(self.calendar.date_format)
        index = 0 if len(candidates) == 1 else self._find_regular_candidate(name, candidates)
        if self.calendar.date_format is None:
            self.calendar = self.calendar._replace(date_format=formats[index])
        return index

    def _find_regular_candidate(self, name: str, candidates: list[ParsedDates]) -> int:
        densities = np.array([self._measure_density(name, candidate) for candidate in candidates])
        indices = np.flatnonzero(densities > densities.max() / 2).tolist() or [0]
        indices = [index for index in indices if is_sorted(candidates[index].times)] or indices
        if len(indices) > 1:
            raise ValueError(
                f"The dates of {name} are regular in {len(indices)} formats, "
                f"{[candidates[index].format for index in indices]}, expected 1: they may have the "
                "day or the month first. Convert them with pandas.to_datetime(..., format=...)."
            )
        return int(indices[0])

    def _measure_density(self, name: str, candidate: ParsedDates) -> float:
        """The fraction of the steps that have a row, or 0 if the dates are irregular."""
        try:
            builder = TimelineBuilder(self.calendar, self._horizon, self._is_fit)
            return len(candidate.times) / builder.build_dated(name, candidate).step_count
        except IrregularTimesError:
            return 0

    def build_dated(self, name: str, parsed: ParsedDates) -> Timeline:
        check_distinct_times(name, parsed.times)
        calendar = self.calendar
        if self._is_fit and not calendar.is_inferred and calendar.freq is None:
            raise ValueError(
                f"freq is {calendar.numeric_step:g}, but {name} has dates, expected a pandas "
                "frequency such as '7D'."
            )
        if not self.calendar.follows_local_clock:
            parsed = parsed._replace(utc_offsets=None)
        dates = SortedDates(name, parsed, None if self._is_fit else self.calendar.time_zone)
        sets_freq = self.calendar.freq is None
        errors = []
        for freq in self._list_frequencies(dates):
            try:
                return self._build_for_frequency(dates, freq, sets_freq)
            except IrregularTimesError as error:
                errors.append(error)
        raise errors[0]

    def _list_frequencies(self, dates: SortedDates) -> Iterable[offsets.BaseOffset]:
        model_freq = self.calendar.freq
        index_freq = dates.times.freq if isinstance(dates.original, pd.DatetimeIndex) else None
        index_frequencies = [] if index_freq is None else [index_freq]
        if step_seconds := self.calendar.nominal_step_seconds:
            # The model stores only the length of a step, and 14 days may also be half a month.
            is_ambiguous = step_seconds > DAY and len(dates) > 1
            proposals = [*index_frequencies, *(_propose_frequencies(dates) if is_ambiguous else [])]
            return [*_select_by_length(proposals, step_seconds), model_freq]

        if index_freq == offsets.BusinessDay():  # Its weekend becomes closed times.
            index_frequencies = [offsets.Day()]
        if model_freq is not None:
            # The freq of the index may include holidays after the training period.
            custom = filter(frequency.is_custom, index_frequencies)
            return _select_by_length(custom, frequency.get_step_seconds(model_freq)) or [model_freq]
        if not index_frequencies and len(dates) == 1:
            raise ValueError(
                f"{dates.name} has 1 date, expected at least 2 to infer freq. Set freq."
            )
        return index_frequencies or _propose_frequencies(dates)

    def _build_for_frequency(
        self, dates: SortedDates, freq: offsets.BaseOffset, sets_freq: bool
    ) -> Timeline:
        steps = DatedSteps(dates, freq, self._horizon)
        is_decisive = sets_freq or len(dates) >= MIN_CHECKED_ROW_COUNT
        is_strict = self.calendar.is_inferred and is_decisive
        closed_times = self._select_closed_times(steps, is_decisive)
        self._check_closed_times(steps, closed_times, is_strict)
        timeline = steps.build_timeline(
            closed_times, self._horizon, self.calendar.follows_local_clock
        )
        if problem := self._find_irregularity(steps, timeline, is_strict):
            is_stated_in_this_call = self._is_fit and not self.calendar.is_inferred
            if not (sets_freq or is_stated_in_this_call):
                step = pd.Timedelta(seconds=steps.step_seconds)
                problem = f"expected the step {step} of the first series in fit, but {problem}"
            raise self._make_error(steps, problem, _FREQ_HINT)

        calendar = self.calendar._replace(freq=freq) if sets_freq else self.calendar
        if not any(np.array_equal(closed_times, pattern) for pattern in calendar.closed_times):
            calendar = calendar._replace(closed_times=(*calendar.closed_times, closed_times))
        if self._is_fit:
            self._time_zones.add(dates.time_zone)
            has_one_zone = len(self._time_zones) == 1
            calendar = calendar._replace(time_zone=dates.time_zone if has_one_zone else None)
        self.calendar = calendar
        return timeline

    def _find_irregularity(
        self, steps: DatedSteps, timeline: Timeline, is_strict: bool
    ) -> str | None:
        step_indices = timeline.step_indices[steps.dates.order]
        deviations = steps.deviation_seconds[step_indices >= 0] / steps.step_seconds
        step_indices = step_indices[step_indices >= 0]
        problem = find_irregularity(step_indices, deviations, is_strict)
        if self.calendar.is_inferred:
            problem = problem or find_sparsity(step_indices, min_adjacent_fraction=0)
        if is_strict and steps.step_seconds > DAY:  # Shorter steps have closed times instead.
            problem = problem or find_recurring_gaps(step_indices)
        return problem

    def _select_closed_times(self, steps: DatedSteps, is_decisive: bool) -> Array:
        """Returns the most restrictive stored pattern that excludes no row, or infers one."""
        if frequency.is_custom(steps.freq) or not steps.dates.has_weekdays:
            return ALWAYS_OPEN
        if self._infers_closed_times and steps.dates.times.freq == offsets.BusinessDay():
            return WEEKEND

        def rank_pattern(closed_times: Array) -> tuple[int, int]:
            open_step_count = len(steps.get_open_steps(closed_times)[0])
            return int(steps.find_closed_rows(closed_times).sum()), open_step_count

        stored_pattern = min(self.calendar.closed_times, key=rank_pattern, default=None)
        if stored_pattern is not None and not self._infers_closed_times:
            return stored_pattern
        if stored_pattern is not None and not steps.find_closed_rows(stored_pattern).any():
            open_steps = steps.get_open_steps(stored_pattern)
            if not (is_decisive and len(infer_closed_times(*open_steps, steps.step_seconds))):
                return stored_pattern
        if not is_decisive:
            return ALWAYS_OPEN
        return infer_closed_times(*steps.get_open_steps(ALWAYS_OPEN), steps.step_seconds)

    def _check_closed_times(self, steps: DatedSteps, closed_times: Array, is_strict: bool) -> None:
        if steps.crosses_midnight(closed_times):
            problem = "rows are shifted by 1 hour into a closed day, expected only open days"
            raise self._make_error(steps, problem, _CLOSED_HINT)
        closed_rows = steps.dates.times[steps.find_closed_rows(closed_times)]
        if len(closed_rows):
            problem = (
                f"{len(closed_rows)} rows, such as {closed_rows[0]}, are at closed times, "
                "expected 0"
            )
            is_rare = len(closed_rows) <= max((1 - MIN_ALIGNED_FRACTION) * len(steps.dates), 1)
            if self.calendar.is_inferred or not is_rare or len(steps.dates) == 1:
                raise self._make_error(steps, problem, _CLOSED_HINT)
            message = f"Dropping the rows of {steps.dates.name} that are outside freq: {problem}."
            warnings.warn(message, stacklevel=2)
        has_weekly_slots = steps.dates.has_weekdays and not frequency.is_custom(steps.freq)
        if is_strict and has_weekly_slots:
            open_steps = steps.get_open_steps(closed_times)
            if ambiguity := find_ambiguous_slot(*open_steps, steps.step_seconds):
                raise self._make_error(steps, ambiguity, _CLOSED_HINT)

    def _make_error(self, steps: DatedSteps, problem: str, hint: str) -> IrregularTimesError:
        freq = self.calendar.get_freq()
        if not isinstance(freq, offsets.BaseOffset):
            context = f"with the inferred freq={steps.freq.freqstr!r}"
        else:
            context = f"with the model's freq={freq.freqstr!r}"
        if not self._is_fit:
            hint += " To change freq, call fit again."
        return IrregularTimesError(steps.dates.name, f"{context}, {problem}", hint)


def _propose_frequencies(dates: SortedDates) -> Iterable[offsets.BaseOffset]:
    return frequency.propose_frequencies(dates.times, dates.clock.convert_to_wall(dates.times))


def _select_by_length(
    frequencies: Iterable[offsets.BaseOffset], step_seconds: float
) -> list[offsets.BaseOffset]:
    return [
        freq
        for freq in frequencies
        if 1 / MAX_STEP_RATIO < frequency.get_step_seconds(freq) / step_seconds < MAX_STEP_RATIO
    ]
