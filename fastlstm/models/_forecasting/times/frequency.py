"""Classifies pandas frequencies, and proposes those that some times may have."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pandas as pd
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from fastlstm.models._forecasting.times.clock import DAY, HOUR, YEAR, convert_to_seconds
from fastlstm.models._forecasting.times.timeline import estimate_step

MONTH = YEAR / 12
MONTH_ANCHORS = (offsets.MonthBegin, offsets.MonthEnd, offsets.BMonthBegin, offsets.BMonthEnd)
_QUARTERLY = (offsets.QuarterBegin, offsets.QuarterEnd, offsets.BQuarterBegin, offsets.BQuarterEnd)
_YEARLY = (offsets.YearBegin, offsets.YearEnd, offsets.BYearBegin, offsets.BYearEnd)
_ROUNDING_UNITS = ("D", "h", "min", "s", "ms", "ns")


def parse_freq(freq: object) -> offsets.BaseOffset:
    try:
        offset = to_offset(freq)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"freq is {freq!r:.60}, expected a pandas frequency such as 'D', 'B', '15min' or 'MS', "
            f"or a number: {error!s:.200}"
        ) from None
    if offset.n < 1:
        raise ValueError(f"freq is {freq!r:.60}, expected a positive step.")
    return offset


def get_fixed_step(freq: offsets.BaseOffset) -> pd.Timedelta | None:
    """Returns None unless all steps have one length on the local clock."""
    if isinstance(freq, offsets.Day):
        return pd.Timedelta(days=freq.n)
    if isinstance(freq, offsets.Week):
        return pd.Timedelta(weeks=freq.n)
    return pd.Timedelta(freq) if isinstance(freq, offsets.Tick) else None


def get_month_count(freq: offsets.BaseOffset) -> int:
    """Returns 0 unless a step is a number of calendar months."""
    for offset_types, month_count in ((MONTH_ANCHORS, 1), (_QUARTERLY, 3), (_YEARLY, 12)):
        if isinstance(freq, offset_types):
            return int(month_count * freq.n)
    if type(freq) is offsets.DateOffset and freq.kwds.keys() <= {"months", "years"}:
        return int(freq.n * (freq.kwds.get("months", 0) + 12 * freq.kwds.get("years", 0)))
    return 0


def is_custom(freq: offsets.BaseOffset) -> bool:
    """Whether only pandas can enumerate the steps, as for business hours or holidays."""
    return get_fixed_step(freq) is None and not get_month_count(freq)


@lru_cache
def get_step_seconds(freq: offsets.BaseOffset) -> float:
    """The typical length of a step."""
    if (step := get_fixed_step(freq)) is not None:
        return float(step / pd.Timedelta(seconds=1))
    if month_count := get_month_count(freq):
        return month_count * MONTH
    sample = pd.date_range("2001-01-01", periods=25, freq=freq)
    return float(np.median(np.diff(convert_to_seconds(sample))))


def propose_frequencies(
    times: pd.DatetimeIndex, wall_times: pd.DatetimeIndex
) -> Iterator[offsets.BaseOffset]:
    """Yields the frequencies that at least two sorted times may have, the most plausible first."""
    if (times[1:] - times[:-1]).median() > pd.Timedelta(seconds=HOUR) and wall_times.is_unique:
        times = wall_times.sort_values()  # Long steps keep their length on the local clock.
    gaps = times[1:] - times[:-1]
    gap_fractions = gaps.value_counts(normalize=True)
    modal_gap = gap_fractions.index[gap_fractions == gap_fractions.max()].min()
    step_seconds = estimate_step(convert_to_seconds(times, times[0]))

    if 12 * DAY < step_seconds < 18 * DAY:
        for freq in (offsets.SemiMonthBegin(), offsets.SemiMonthEnd()):
            if all(map(freq.is_on_offset, times)):
                yield freq
    # Steps of 28 or 91 days are close to months, but move through the days of the month.
    is_fixed = gap_fractions.max() > 0.9 and times.day.nunique() > 2
    if step_seconds > 0.85 * MONTH and not is_fixed:
        month_count = round(step_seconds / MONTH)
        anchor = select_month_anchor(times, MONTH_ANCHORS)
        yield anchor(month_count) if anchor else offsets.DateOffset(months=month_count)
    has_modal_gap = gap_fractions.max() > 0.5
    if has_modal_gap:
        yield _convert_to_offset(modal_gap)
    if not has_modal_gap or step_seconds < 1:  # The times have jitter, or were rounded.
        estimate = pd.Timedelta(seconds=step_seconds)
        for unit in _ROUNDING_UNITS if step_seconds < DAY else _ROUNDING_UNITS[:1]:
            if abs(estimate.round(unit) - estimate) < estimate / 10:
                yield _convert_to_offset(estimate.round(unit))
    # For a weekly pattern, such as Monday, Wednesday and Friday
    yield _convert_to_offset(pd.Timedelta(int(np.gcd.reduce(gaps.asi8)), gaps.unit))


def select_month_anchor(
    wall_times: pd.DatetimeIndex, anchors: tuple[type[offsets.BaseOffset], ...]
) -> type[offsets.BaseOffset] | None:
    """Returns the first of the `anchors` that most times lie on, or None if half of them do not."""
    fractions = [np.mean(wall_times + anchor(0) == wall_times) for anchor in anchors]
    return anchors[int(np.argmax(fractions))] if max(fractions) > 0.5 else None


def _convert_to_offset(step: pd.Timedelta) -> offsets.BaseOffset:
    day_count, remainder = divmod(step, pd.Timedelta(days=1))
    return to_offset(step) if remainder else offsets.Day(day_count)
