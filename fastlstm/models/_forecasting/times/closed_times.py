"""The times of the week at which a series has no steps, such as nights and weekends.

They are an (n, 2) array of sorted intervals [start, end), in seconds since Monday 00:00.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.intervals import merge_intervals
from fastlstm.models._forecasting.times.clock import DAY, WEEK

ALWAYS_OPEN = np.empty((0, 2))
WEEKEND = np.array([[5.0 * DAY, WEEK]])
# Bounds on the expected number of slots that are as empty by chance, with rows absent at random
CLOSURE_SIGNIFICANCE = 0.02
AMBIGUITY_SIGNIFICANCE = 0.001
MAX_AMBIGUOUS_RATE = 0.6  # Of a slot that has rows, relative to the slots that are clearly open
_EPOCH_WEEKDAY = 3  # 1970 began on a Thursday.
_WEEKDAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class _Slots(NamedTuple):
    """Intervals of one length that recur with one period, and how often each has a row."""

    period: int
    length: float
    starts: Array
    step_counts: Array
    row_counts: Array

    def compute_open_rate(self) -> float:
        """The fraction of steps that have a row, in the slots that are clearly open."""
        rates = self.row_counts / self.step_counts
        is_open = rates >= np.quantile(rates[rates > 0], 0.9) / 2
        return float(self.row_counts[is_open].sum() / self.step_counts[is_open].sum())

    def compute_chance_counts(self) -> Array:
        """For each slot, the expected number of slots with as few rows by chance."""
        probabilities = special.bdtr(self.row_counts, self.step_counts, self.compute_open_rate())
        return np.asarray(probabilities * len(self.starts))

    def is_recurring(self) -> Array:
        return np.asarray(self.step_counts >= (2 if self.length == DAY else 3))

    def describe_slot(self, index: int) -> str:
        weekday, second = divmod(int(self.starts[index]), DAY)
        parts = [_WEEKDAY_NAMES[weekday]] if self.period == WEEK else []
        if self.length < DAY:
            parts.append(pd.Timestamp(second, unit="s").strftime("%H:%M:%S"))
        return " ".join(parts)


def is_closed(closed_times: Array, wall_seconds: Array) -> Array:
    week_seconds = (wall_seconds + _EPOCH_WEEKDAY * DAY) % WEEK
    return np.asarray(np.searchsorted(closed_times.ravel(), week_seconds, "right") % 2 == 1)


def infer_closed_times(wall_seconds: Array, has_row: Array, step_seconds: float) -> Array:
    """Returns the slots of a grid that recur without a row more often than chance explains."""
    closed_times = ALWAYS_OPEN
    for slots in _count_rows_by_slot(wall_seconds, has_row, step_seconds):
        is_significant = slots.compute_chance_counts() < CLOSURE_SIGNIFICANCE
        starts = slots.starts[slots.is_recurring() & (slots.row_counts == 0) & is_significant]
        starts = np.add.outer(np.arange(0, WEEK, slots.period), starts).ravel()
        closed_times = np.r_[closed_times, np.c_[starts, starts + slots.length]]
    return merge_intervals(closed_times, max_end=WEEK)


def find_ambiguous_slot(wall_seconds: Array, has_row: Array, step_seconds: float) -> str | None:
    """Describes a slot among open steps that is neither clearly open nor clearly closed."""
    for slots in _count_rows_by_slot(wall_seconds, has_row, step_seconds):
        max_row_counts = MAX_AMBIGUOUS_RATE * slots.compute_open_rate() * slots.step_counts
        is_ambiguous = slots.row_counts <= max_row_counts
        is_ambiguous &= slots.compute_chance_counts() < AMBIGUITY_SIGNIFICANCE
        if slots.length == DAY:
            is_ambiguous |= slots.row_counts == 0
        is_ambiguous &= slots.is_recurring()
        if is_ambiguous.any():
            index = int(is_ambiguous.argmax())
            counts = f"{slots.row_counts[index]} of {slots.step_counts[index]}"
            return (
                f"{slots.describe_slot(index)} has a row in only {counts} occurrences, expected "
                f"a consistently open or closed slot"
            )
    return None


def _count_rows_by_slot(
    wall_seconds: Array, has_row: Array, step_seconds: float
) -> Iterator[_Slots]:
    """Yields the weekdays, the times of day, and their combinations.

    A week or a day without any row is an outage, and is excluded from the counts.
    """
    if step_seconds > DAY or has_row.all():
        return
    seconds = wall_seconds + _EPOCH_WEEKDAY * DAY
    days, day_indices = np.unique(seconds // DAY, return_inverse=True)
    day_has_row = np.bincount(day_indices, has_row) > 0
    is_counted = np.isin(days // 7, days[day_has_row] // 7)
    yield _count_rows(WEEK, DAY, days[is_counted] * DAY, day_has_row[is_counted])
    if step_seconds < DAY and step_seconds % 1 == 0 and DAY % step_seconds == 0:
        is_counted = day_has_row[day_indices]
        for period in (DAY, WEEK):
            yield _count_rows(period, step_seconds, seconds[is_counted], has_row[is_counted])


def _count_rows(period: int, length: float, seconds: Array, has_row: Array) -> _Slots:
    starts, indices, step_counts = np.unique(
        np.floor(seconds) % period, return_inverse=True, return_counts=True
    )
    return _Slots(period, length, starts, step_counts, np.bincount(indices, has_row).astype(int))
