"""Parses an index as dates, for the forecaster and the plots. Requires pandas."""

import re
from collections.abc import Hashable
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import pandas as pd

_DATE_LIKE = re.compile(
    r"(?<!\d)(1[5-9]|2[01])\d\d(\D|\d{4}$|$)|\d\W\w+\W\d\d|^[A-Za-z]{3}[- ]\d\d$"
)
_IDENTIFIER = re.compile(r"[A-Za-z_]+\d+")  # Such as "item2001"
_UTC_OFFSET = r"(?<=:\d\d)((?:\.\d+)?)\s?(?:Z|[+-]\d\d:?\d\d)$"
_QUARTER = r"(?i)^(?:(\d{4})[- ]?Q([1-4])|Q([1-4])[- /]?(\d{4}))$"
_ISO_WEEK = r"(?i)^(\d{4})[- ]?W(\d\d?)$"
_TIME_FORMATS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_UNAMBIGUOUS_FORMATS = ["ISO8601", "%m/%Y", "%b-%y", "%b %y", "%YM%m", "%Y年%m月%d日", "%Y年%m月"]
_WEEKDAY_PREFIX = r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]*\s+"
# The format "mixed" is inferred per row, so it requires a month name or a leading year.
_FIXED_FIELD_ORDER = re.compile(r"(?i)jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|^\d{4}")
_NUMBER_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# By digit count: the largest quarter, week or day of the year that can follow a year
_MAX_SUBPERIODS = {5: 4, 6: 53, 7: 366}
MAX_TWO_DIGIT_YEAR = 2040  # pandas reads "59" as 2059, although 1959 is more likely.
_CONVERSION_HINT = "Convert them to dates with pandas.to_datetime(..., format=...)."


class ParsedDates(NamedTuple):
    times: pd.Index  # Of dates, periods or durations
    format: str | None = None
    utc_offsets: pd.Index | None = None  # Of each row, if `times` is text converted to UTC


def parse_date_candidates(
    name: str, index: pd.Index, *, parses_numbers: bool = False, in_utc: bool = False
) -> list[ParsedDates]:
    """Returns each valid interpretation of `index`: several if the field order is ambiguous.

    Args:
        name: The argument's name, for error messages.
        index: The values to parse. If they are not dates, the result is empty.
        parses_numbers: Whether numbers such as 20240131 are dates.
        in_utc: Whether text with offsets becomes UTC even if all rows have one time of day.
    """
    if isinstance(index.dtype, pd.ArrowDtype) and index.dtype.kind in "mM":
        index = pd.DatetimeIndex(index) if index.dtype.kind == "M" else pd.TimedeltaIndex(index)
    if index.dtype.kind in "mM" or isinstance(index, pd.PeriodIndex):
        return [ParsedDates(index)]
    if index.empty or index.dtype.kind == "b":
        return []
    if index.dtype.kind in "iuf":
        return _parse_numbers(name, index) if parses_numbers else []
    if not holds_dates(index):
        return []
    codes, unique_values = index.factorize(use_na_sentinel=False)
    return [
        ParsedDates(
            times[codes].rename(index.name),
            date_format,
            None if utc_offsets is None else utc_offsets[codes],
        )
        for times, date_format, utc_offsets in _parse_text(name, unique_values.astype(str), in_utc)
    ]


def holds_dates(values: pd.Index | pd.Series) -> bool:
    """Whether `values` are dates, periods, or text that resembles dates. Numbers never are."""
    if values.dtype.kind == "M" or isinstance(values.dtype, pd.PeriodDtype):
        return True
    if values.dtype.kind in "biufm" or (present := values.dropna()).empty:
        return False
    sample = present.array[len(present) // 2]  # The first or last row may be a title or a total.
    text = "" if isinstance(sample, int | float) else str(sample).strip()
    return bool(_DATE_LIKE.search(text)) and not _IDENTIFIER.fullmatch(text)


def find_date_columns(frame: pd.DataFrame) -> list[Hashable]:
    """Returns no column if the index already holds dates."""
    if holds_dates(frame.index) or frame.index.dtype.kind == "m":
        return []
    is_numeric = [dtype.kind in "biuf" for dtype in frame.dtypes]
    columns = frame.loc[:, [not numeric for numeric in is_numeric]].items()
    return [name for name, column in columns if holds_dates(column)]


def _parse_numbers(name: str, index: pd.Index) -> list[ParsedDates]:
    if index.hasnans or not ((index >= 19_000) & (index < 1e14) & (index % 1 == 0)).all():
        return []
    digit_count = len(str(int(index.min())))
    years, subperiods = divmod(index.astype("int64"), 10 ** (digit_count - 4))
    if years.min() < 1900 or years.max() > 2099:
        return []
    text = index.astype("int64").astype(str)
    if date_format := _NUMBER_FORMATS.get(digit_count):
        with suppress(ValueError):
            return [ParsedDates(pd.to_datetime(text, format=date_format), date_format)]
    if digit_count in _MAX_SUBPERIODS:
        is_date_code = subperiods.min() >= 1 and subperiods.max() <= _MAX_SUBPERIODS[digit_count]
    else:  # For example, the hours may run from 1 to 24.
        is_date_code = pd.to_datetime(text.str[:8], format="%Y%m%d", errors="coerce").notna().all()
    if is_date_code:
        raise ValueError(
            f"The index of {name} holds integers such as {text[-1]} that match a year followed by "
            f"a period number, expected dates. {_CONVERSION_HINT} If they are not dates, set freq "
            "to their step."
        )
    return []


def _parse_text(name: str, text: pd.Index, in_utc: bool) -> list[ParsedDates]:
    text = text.str.strip().str.replace(_WEEKDAY_PREFIX, "", regex=True)
    if text.str.match(_QUARTER).all():
        quarters = text.str.replace(_QUARTER, r"\1\4Q\2\3", regex=True)
        return [ParsedDates(pd.PeriodIndex(quarters, freq="Q"))]
    if text.str.match(_ISO_WEEK).all():
        mondays = text.str.replace(_ISO_WEEK, r"\1-W\2-1", regex=True)
        with suppress(ValueError):  # Week 53 of a year that has 52
            return [ParsedDates(pd.to_datetime(mondays, format="%G-W%V-%u"), "%G-W%V")]

    local_text = text.str.replace(_UTC_OFFSET, r"\1", regex=True)
    # With daylight saving time, daily data is regular in local time, and hourly data in UTC.
    is_utc = not local_text.equals(text) and (in_utc or local_text.str[-8:].nunique() > 1)
    sample = str(text[len(text) // 2])
    ambiguous_formats = _list_ambiguous_formats(sample)
    candidates: list[ParsedDates] = []
    fallback_formats = ["mixed"] if _FIXED_FIELD_ORDER.search(sample) else []
    for date_format in ambiguous_formats or _UNAMBIGUOUS_FORMATS + fallback_formats:
        with suppress(ValueError):
            candidate = ParsedDates(pd.to_datetime(local_text, format=date_format), date_format)
            if is_utc:
                utc_format = date_format + "%z" if ambiguous_formats else date_format
                times = pd.to_datetime(text, format=utc_format, utc=True)
                utc_offsets = candidate.times - times.tz_localize(None)
                candidate = ParsedDates(times, date_format, utc_offsets)
            if not any(candidate.times.equals(other.times) for other in candidates):
                candidates.append(candidate)
        if candidates and not ambiguous_formats:
            break
    if not candidates:
        example = next((item for item in text if not _DATE_LIKE.search(str(item))), sample)
        raise ValueError(
            f"The index of {name} holds {example!r:.60}, which cannot be parsed as a date, "
            "expected one date format for all rows. Convert the index with pandas.to_datetime, or "
            "drop it to treat each row as one step."
        )
    return _reject_ambiguous_years(name, text, candidates)


def _list_ambiguous_formats(sample: str) -> list[str]:
    """For "01/02/2024", pandas infers month-first if that is valid, and otherwise day-first."""
    if not (match := re.match(r"\d\d?([/. -])\d\d?\1\d", sample)):
        return []
    field_orders = ["%m %d %Y", "%m %d %y", "%d %m %Y", "%d %m %y", "%y %m %d"]
    return [
        fields.replace(" ", match[1]) + time_format
        for fields, time_format in product(field_orders, _TIME_FORMATS)
    ]


def _reject_ambiguous_years(
    name: str, text: pd.Index, candidates: list[ParsedDates]
) -> list[ParsedDates]:
    if text.str.contains(r"\d{4}").all():
        return candidates
    valid = [parsed for parsed in candidates if parsed.times.year.max() <= MAX_TWO_DIGIT_YEAR]
    if valid and (date_format := str(valid[0].format)).startswith("%b"):
        # "Jul-09" is a day if the rows are in order as days and not as years.
        days = pd.to_datetime("2000" + text, format="%Y%b" + date_format[2] + "%d", errors="coerce")
        if is_sorted(days) and not is_sorted(valid[0].times):
            valid = []
    if not valid:
        raise ValueError(
            f"The index of {name} holds dates such as {text[0]!r:.60} with an ambiguous year or "
            "century, expected datetime values or strings with four-digit years."
        )
    return valid


def is_sorted(times: pd.Index) -> bool:
    return bool(times.is_monotonic_increasing or times.is_monotonic_decreasing)
