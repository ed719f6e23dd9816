"""Timelines against pandas's own date ranges, without fitting a network."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastlstm._core.dates import ParsedDates
from fastlstm.models._forecasting.times.calendar import Calendar, TimelineBuilder
from tests.support.assertions import assert_array_equal

HORIZON = 14
HOLIDAYS = pd.offsets.CustomBusinessDay(holidays=["2024-03-27", "2024-01-15"])
REGULAR_FREQUENCIES = [
    *("s", "15min", "7min", "h", "90min", "6h", "D", "B", "W-WED", "2W", "28D", "SMS", "SME"),
    *("MS", "ME", "BMS", "BME", "QS-FEB", "QE", "YS", "YE-JUN"),
    pd.DateOffset(months=1),
    pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"),
    pd.offsets.CustomBusinessDay(weekmask="Mon Wed Fri"),
    pd.offsets.CustomBusinessDay(weekmask="Tue Fri"),
]


def remove_freq(times):
    return pd.DatetimeIndex(times, freq=None)


def create_builder(freq=None):
    return TimelineBuilder(Calendar.from_setting(freq), HORIZON, is_fit=True)


def build_timeline(times, freq=None):
    return create_builder(freq).build_dated("series", ParsedDates(remove_freq(times)))


def assert_future_labels_equal(history, expected, freq=None):
    assert list(build_timeline(history, freq).labels[-HORIZON:]) == list(expected[:HORIZON])


def make_market_hours(start, end):
    times = pd.date_range(start, end, freq="30min", tz="America/New_York")
    return times[times.day_of_week < 5].to_series().between_time("09:30", "15:30").index


@given(
    freq=st.sampled_from(REGULAR_FREQUENCIES),
    start=st.dates(pd.Timestamp("1990-01-01").date(), pd.Timestamp("2030-01-01").date()),
    missing_indices=st.sets(st.integers(1, 78), max_size=3),
    seed=st.integers(0, 9),
)
def test_regular_times_match_date_range(freq, start, missing_indices, seed):
    expected = pd.date_range(start.replace(day=min(start.day, 28)), periods=80 + HORIZON, freq=freq)
    indices = np.random.default_rng(seed).permutation(
        np.setdiff1d(np.arange(80), list(missing_indices))
    )
    timeline = build_timeline(expected[indices])
    assert list(timeline.labels) == list(expected)
    assert_array_equal(timeline.step_indices, indices)


@pytest.mark.parametrize(
    "freq", ["B", "D", "W", "MS", "15min", HOLIDAYS, pd.offsets.BusinessHour()]
)
@pytest.mark.parametrize("row_count", [1, 3, 60])
def test_explicit_freq_matches_date_range(freq, row_count):
    expected = pd.date_range("2024-01-01 09:00", periods=row_count + HORIZON, freq=freq)
    assert_future_labels_equal(expected[:row_count], expected[row_count:], freq)


@pytest.mark.parametrize("row_count", [30, 260])
def test_single_saturday_in_business_days_requires_freq(row_count):
    days = pd.bdate_range("2024-01-01", periods=row_count + HORIZON)
    history = days[:row_count].union([pd.Timestamp("2024-01-20")])
    with pytest.raises(ValueError, match=r"Saturday has a row in only 1 of.*freq"):
        build_timeline(history)
    with pytest.warns(UserWarning, match="2024-01-20"):
        assert_future_labels_equal(history, days[row_count:], "B")


def test_single_row_outside_market_hours_requires_freq():
    times = make_market_hours("2024-04-01", "2024-06-01")
    with pytest.raises(ValueError, match="freq"):
        build_timeline(times.union([times[200].replace(hour=3)]))


def test_frequent_rows_outside_explicit_freq_are_rejected():
    with pytest.raises(ValueError, match="closed times"):
        build_timeline(pd.date_range("2024-01-01", periods=60), "B")


@pytest.mark.parametrize("index", [0, 150, 299])
def test_daily_freq_is_inferred_with_one_misaligned_timestamp(index):
    days = pd.date_range("2024-01-01", periods=300 + HORIZON)
    history = days[:300] + pd.to_timedelta(12 * (np.arange(300) == index), "h")
    assert_future_labels_equal(history, days[300:])
    with pytest.raises(ValueError, match="freq"):
        build_timeline(history.union(days[:300]))


@pytest.mark.parametrize("fraction", [0.1, 0.26, 0.5])
def test_sparse_dates_require_freq(fraction):
    days = pd.date_range("2024-01-01", periods=365)
    history = days[np.random.default_rng(0).random(365) < fraction]
    with pytest.raises(ValueError, match="Set freq"):
        build_timeline(history)
    assert_future_labels_equal(history, pd.date_range(history[-1], periods=HORIZON + 1)[1:], "D")


@pytest.mark.parametrize("freq", ["D", "B", "h"])
@pytest.mark.parametrize("seed", range(3))
def test_random_and_consecutive_missing_rows_infer_no_closed_times(freq, seed):
    times = pd.date_range("2024-01-01", periods=900 + HORIZON, freq=freq)
    is_present = np.random.default_rng(seed).random(900) < 0.8
    is_present[300:500] = False
    is_present[-1] = True
    assert_future_labels_equal(times[:900][is_present], times[900:])


def test_business_hours_are_inferred_per_weekday():
    hours = pd.date_range("2024-01-01", "2024-03-01", freq="h")
    closing_hours = np.array([17, 17, 17, 20, 17, 13, 0])[hours.day_of_week]
    times = hours[(hours.hour >= 9) & (hours.hour < closing_hours)]
    end = times.searchsorted("2024-02-17")
    assert_future_labels_equal(times[:end], times[end:])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("keeps_freq", [False, True])
def test_closed_weekdays_are_inferred_per_series(order, keeps_freq):
    builder = create_builder()
    for freq in ["D", "B"][::order]:
        times = pd.date_range("2024-01-01", periods=60 + HORIZON, freq=freq)
        history = times[:60] if keeps_freq else remove_freq(times[:60])
        assert list(builder.build_dated("series", ParsedDates(history)).labels) == list(times)


@pytest.mark.parametrize(("fitted", "actual"), [("D", "B"), ("B", "D"), ("D", "W"), ("D", "h")])
def test_history_with_mismatched_calendar_is_rejected(fitted, actual):
    builder = create_builder()
    builder.build_dated("series", ParsedDates(pd.date_range("2024-01-01", periods=60, freq=fitted)))
    history = ParsedDates(pd.date_range("2024-01-01", periods=60, freq=actual))
    with pytest.raises(ValueError, match="freq"):
        TimelineBuilder(builder.calendar, HORIZON, is_fit=False).build_dated("history", history)


@pytest.mark.parametrize("freq", ["10s", "min", "h", "D"])
@pytest.mark.parametrize("unit", ["s", "ms"])
def test_delayed_timestamps_align_to_grid(freq, unit):
    times = pd.date_range("2024-01-01", periods=400 + HORIZON, freq=freq)
    delays = pd.to_timedelta(np.random.default_rng(0).uniform(-0.4, 2.4, 400), "s").round(unit)
    history = (times[:400] + abs(delays)).delete([17, 200, 201])
    assert_future_labels_equal(history, times[400:])


@pytest.mark.parametrize("hertz", [3, 30, 128, 256])
def test_sampling_rate_is_inferred_from_rounded_timestamps(hertz):
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(2000 + HORIZON) / hertz, "s")
    timeline = build_timeline(times[:2000].round("ms"))
    assert_array_equal(timeline.step_indices, np.arange(2000))
    assert abs(timeline.labels - times).max() < pd.Timedelta("1ms")


@pytest.mark.parametrize("index", [0, 30, 59])
@pytest.mark.parametrize("days", [-3, 1])
def test_weekly_freq_is_inferred_with_one_shifted_date(index, days):
    weeks = pd.date_range("2024-01-01", periods=60 + HORIZON, freq="W-MON")
    assert_future_labels_equal(
        weeks[:60] + pd.to_timedelta(days * (np.arange(60) == index), "D"), weeks[60:]
    )


@pytest.mark.parametrize("end", ["2024-03-09", "2024-04-20", "2024-11-02"])
def test_market_hours_use_local_time_across_dst(end):
    times = make_market_hours("2024-01-08", "2024-11-30")
    history = times[times < end]
    assert_future_labels_equal(history, times[len(history) :])


@pytest.mark.parametrize("end", ["2024-03-13", "2024-04-20", "2024-11-09"])
def test_market_hours_in_utc_require_time_zone(end):
    times = make_market_hours("2024-01-08", end)
    with pytest.raises(ValueError, match="tz_convert"):
        build_timeline(times.tz_convert("UTC"))


@pytest.mark.parametrize("end", ["2024-04-20", "2024-12-01"])
def test_business_days_crossing_utc_midnight_require_time_zone(end):
    days = pd.bdate_range("2024-01-01", end, tz="Europe/London")
    with pytest.raises(ValueError, match="tz_convert"):
        build_timeline(days.tz_convert("UTC"))


@pytest.mark.parametrize("freq", ["6h", "12h", "D"])
@pytest.mark.parametrize("zone", ["Europe/Oslo", "America/Santiago"])
@pytest.mark.parametrize("end", ["2024-03-29", "2024-09-05", "2024-09-08 13:00", "2024-11-01"])
def test_multi_hour_steps_preserve_wall_time(freq, zone, end):
    wall_times = pd.date_range("2024-02-01", "2024-12-01", freq=freq)
    times = wall_times.tz_localize(zone, nonexistent="shift_forward")
    history = times[wall_times < end]
    assert_future_labels_equal(history, times[len(history) :])


@pytest.mark.parametrize("start", ["2024-03-30", "2024-10-26"])
@pytest.mark.parametrize("freq", ["h", "30min"])
def test_clock_seconds_match_wall_time_of_labels(start, freq):
    times = pd.date_range(start, periods=120, freq=freq, tz="Europe/Oslo")
    timeline = build_timeline(times[:-HORIZON])
    assert list(timeline.labels) == list(times)
    clock_times = pd.to_datetime(timeline.clock_seconds, unit="s")
    assert list(clock_times) == list(pd.date_range(clock_times[0], clock_times[-1], freq=freq))
    assert list(clock_times[timeline.clock_indices]) == list(times.tz_localize(None))


def test_outlier_timestamp_exceeding_grid_limit_is_rejected():
    seconds = pd.date_range("2024-01-01", periods=100, freq="s")
    for freq in (None, "s"):
        with pytest.raises(ValueError, match="incorrect timestamp"):
            build_timeline(seconds.union([pd.Timestamp("2204-01-01")]), freq)


@pytest.mark.parametrize("freq", ["daily", "-1D", 0, ["D"]])
def test_invalid_freq_is_rejected(freq):
    with pytest.raises((TypeError, ValueError), match="freq"):
        Calendar.from_setting(freq)


def test_daily_calendar_rejects_short_monthly_history():
    builder = create_builder()
    builder.build_dated("series", ParsedDates(pd.date_range("2024-01-01", periods=60)))
    with pytest.raises(ValueError, match="freq"):
        builder.build_dated("history", ParsedDates(pd.date_range("2024", periods=5, freq="MS")))


def test_custom_freq_preserves_modal_time_of_day():
    days = pd.date_range("2024-01-01 16:00", periods=40 + HORIZON, freq=HOLIDAYS)
    history = days[:40] - pd.to_timedelta(3 * (np.arange(40) == 0), "h")
    assert_future_labels_equal(history, days[40:], HOLIDAYS)
