"""Finds the periods that the structural model tries: from the values, and from the dates."""

from typing import NamedTuple

import numpy as np
from scipy import signal

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._forecasting.times.clock import DAY, WEEK, YEAR

MAX_PERIOD = 400
MAX_SHORT_PERIOD = 52
MIN_REPETITION_COUNT = 3
MIN_AUTOCORRELATION = 0.3
MIN_PROMINENCE = 0.2  # Above the lowest autocorrelation at a shorter lag
UNDATED_PERIODS = (4, 7, 12)
HARMONICS = (1, 2, 3)
# Periods are detected in the last steps of the first targets.
MAX_DETECTION_LENGTH = 20_000
MAX_DETECTION_COLUMN_COUNT = 16


class CalendarSeasons(NamedTuple):
    periods: tuple[int, ...]  # In steps: those of the day, week and year that fit into the data
    cycles: Array  # In seconds: the sinusoids of the date that the network reads
    is_dated: bool


def find_calendar_seasons(
    clock_seconds: Array | None, step_seconds: float, median_length: int
) -> CalendarSeasons:
    """`clock_seconds` is the wall time of each step of the longest series."""
    if clock_seconds is None:
        return CalendarSeasons(UNDATED_PERIODS, np.empty(0), is_dated=False)
    periods = []
    cycles = []
    for cycle in (DAY, WEEK, YEAR):
        # Closed times have no steps, so a week of business days has five.
        ends = np.searchsorted(clock_seconds, clock_seconds + cycle - step_seconds / 2)
        step_counts = (ends - np.arange(len(ends)))[ends < len(ends)]
        period = int(np.median(step_counts)) if len(step_counts) else 0
        if cycle < 2 * step_seconds or period < 2:
            continue
        periods.append(period)
        if 2 * period <= median_length:
            cycles += [cycle / order for order in HARMONICS if cycle / order >= 2 * step_seconds]
    return CalendarSeasons(tuple(periods), np.array(cycles), is_dated=True)


def detect_periods(values: Array) -> list[int]:
    """Returns the shortest and the strongest period of `values`, or zeros. NaN is not allowed."""
    max_period = min(MAX_PERIOD, len(values) // MIN_REPETITION_COUNT)
    if max_period < 3:
        return [0, 0]
    steps = np.arange(len(values))
    detrended = values - np.polynomial.Polynomial.fit(steps, values, 2)(steps)
    lag_count = max_period + 2
    products = signal.correlate(detrended, detrended)[len(values) - 1 :][:lag_count]
    autocorrelation = products / (1 - steps[:lag_count] / len(values)) / (products[0] or 1)
    peaks, _ = signal.find_peaks(autocorrelation, height=MIN_AUTOCORRELATION)
    prominences = autocorrelation - np.minimum.accumulate(autocorrelation)
    peaks = peaks[prominences[peaks] > MIN_PROMINENCE]
    if not len(peaks):
        return [0, 0]
    # Each multiple of a period is a peak of about the same height.
    strongest_peaks = peaks[autocorrelation[peaks] > 0.9 * autocorrelation[peaks].max()]
    return [int(peaks[0]), int(strongest_peaks[0])]


def detect_common_periods(tables: list[Array], targets: Array) -> set[int]:
    """Returns the periods of each target in the median table. It may include 0 for none."""
    columns = targets[:MAX_DETECTION_COLUMN_COUNT]
    periods = [
        [detect_periods(table[-MAX_DETECTION_LENGTH:, column]) for column in columns]
        for table in tables
    ]
    return set(np.sort(periods, axis=0)[len(tables) // 2].ravel().tolist())


def find_short_period(autocovariance: Array) -> int:
    """Returns the lag at which a fitted model's differences clearly repeat, or 0."""
    autocorrelation = autocovariance[: MAX_SHORT_PERIOD + 2] / autocovariance[0]
    peaks, _ = signal.find_peaks(autocorrelation, height=0.1, prominence=0.1)
    return int(peaks[autocorrelation[peaks].argmax()]) if len(peaks) else 0
