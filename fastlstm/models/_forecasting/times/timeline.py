"""The steps of one series, and the checks that all kinds of time share."""

import sys
from datetime import date, timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd

from fastlstm._core import dates
from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array

# Tolerances for accepting an inferred step.
MAX_DEVIATION = 0.25  # Of a row from its step, in steps
MIN_ALIGNED_FRACTION = 0.9  # Of the rows, within MAX_DEVIATION
MIN_ADJACENT_FRACTION = 2 / 3  # Of consecutive rows, one step apart
MAX_STEPS_PER_ROW = 20
MIN_RECURRING_GAP_COUNT = 3
MIN_CHECKED_ROW_COUNT = 10  # A shorter series may be sparse if another has set the steps.


class IrregularTimesError(ValueError):
    def __init__(self, name: str, problem: str, hint: str = "") -> None:
        super().__init__(name, problem, hint)

    def __str__(self) -> str:
        name, problem, hint = self.args
        return f"The times of {name} are not regular: {problem}. {hint}".strip()


class Timeline(NamedTuple):
    labels: pd.Index  # Of each step of the series, and of the `horizon` steps after it
    step_indices: Array  # Of each given row, or -1 for a row outside the calendar
    step_size: float = 0.0  # In seconds for dates. It is 0 for rows without times.
    # For dates: the local clock's time at each of its steps, in seconds since 1970
    clock_seconds: Array | None = None
    # For each label, its step of the local clock, if that clock skips or repeats steps
    clock_indices: Array | None = None

    @property
    def step_count(self) -> int:
        return int(self.step_indices.max()) + 1

    def get_start_index(self, start: object) -> int:
        """Returns the first step after `start` given rows, or from the date `start` on."""
        has_durations = isinstance(self.labels, pd.TimedeltaIndex)
        if has_durations and isinstance(start, timedelta | np.timedelta64):
            return int(self.labels.searchsorted(start))
        if not isinstance(start, str | date | np.datetime64 | pd.Period):
            row_count = scalar_checks.validate_integer("start", start, 1, sys.maxsize)
            later_steps = np.sort(self.step_indices[self.step_indices >= 0])[row_count:]
            return int(later_steps[0]) if len(later_steps) else len(self.labels)
        text = pd.Index([str(getattr(start, "start_time", start))])
        in_utc = getattr(self.labels, "tz", None) is not None
        candidates = dates.parse_date_candidates("start", text, in_utc=in_utc)
        if len(candidates) != 1 or self.clock_seconds is None or has_durations:
            raise ValueError(
                f"start is {start!r:.60}, expected a row count or, for a series with dates, an "
                "unambiguous date such as '2024-01-31'."
            )
        time = candidates[0].times[0]
        time = getattr(time, "start_time", time)  # Of a period
        return int(self.labels.searchsorted(str(time) if time.tz is None else time))


def check_distinct_times(name: str, index: pd.Index) -> None:
    if index.hasnans:
        raise ValueError(
            f"The times of {name} contain {index[index.isna()][0]} in {index.isna().sum()} rows, "
            "expected no missing times."
        )
    if index.has_duplicates:
        raise ValueError(
            f"The times of {name} contain the duplicate {index[index.duplicated()][0]}, expected "
            "each time exactly once. For multiple series in one table, set id_column."
        )


def find_irregularity(step_indices: Array, deviations: Array, is_strict: bool) -> str | None:
    """Describes how the sorted rows mismatch the step grid, or returns None if they match.

    `deviations` is each row's distance from its step, in steps. `is_strict` also requires that
    few steps lack a row, since an absent row could mean zero as well as a missing value.
    """
    gaps = np.diff(step_indices)
    if not gaps.all():
        return f"{np.count_nonzero(gaps == 0)} rows map to the same step as another row, expected 0"
    if len(step_indices) > 3 and (divisor := np.gcd.reduce(gaps)) > 1:
        return f"all row intervals are multiples of {divisor} steps, expected a common divisor of 1"
    if not is_strict or not len(gaps):
        return None
    misaligned_fraction = np.mean(np.abs(deviations) > MAX_DEVIATION)
    if misaligned_fraction > 1 - MIN_ALIGNED_FRACTION:
        return (
            f"{misaligned_fraction:.0%} of the rows deviate by more than {MAX_DEVIATION} steps, "
            f"expected at most {1 - MIN_ALIGNED_FRACTION:.0%}"
        )
    return find_sparsity(step_indices, MIN_ADJACENT_FRACTION)


def find_sparsity(step_indices: Array, min_adjacent_fraction: float) -> str | None:
    gaps = np.diff(step_indices)
    step_count = gaps.sum() + 1
    if step_count > MAX_STEPS_PER_ROW * len(step_indices):
        return (
            f"only {len(step_indices)} of {step_count} steps have a row, expected at least "
            f"{1 / MAX_STEPS_PER_ROW:.0%}"
        )
    adjacent_count = np.count_nonzero(gaps == 1)
    if adjacent_count < min_adjacent_fraction * len(gaps):
        return (
            f"only {adjacent_count} of {len(gaps)} row intervals are 1 step, expected at least "
            f"{min_adjacent_fraction:.0%}"
        )
    return None


def find_recurring_gaps(step_indices: Array) -> str | None:
    gap_ends = step_indices[1:][np.diff(step_indices) > 1]
    if len(gap_ends) < MIN_RECURRING_GAP_COUNT:
        return None
    intervals, counts = np.unique(np.diff(gap_ends), return_counts=True)
    if counts.max() <= counts.sum() / 2:
        return None
    return f"rows are absent every {intervals[counts.argmax()]} steps, expected no periodic gaps"


def estimate_step(offsets: Array) -> float:
    """Estimates the sampling interval of sorted `offsets` with jitter and missing samples."""
    gaps = np.diff(offsets)
    median_gap = np.quantile(gaps, 0.5, method="lower")
    initial_step_estimate = gaps[np.abs(gaps - median_gap) <= median_gap / 2].mean()
    step_indices = np.cumsum(np.r_[0, np.maximum(np.rint(gaps / initial_step_estimate), 1)])
    centered_indices = step_indices - step_indices.mean()
    return float(centered_indices @ offsets / (centered_indices @ centered_indices))
