"""The Forecaster on tables with dates, periods and numeric times."""

from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastlstm
from fastlstm._core.saving import file_format
from fastlstm._core.saving.saveable import deserialize
from fastlstm.models import Forecaster
from tests.models.forecasting.support import SHORT_FIT_SETTINGS, fit_and_predict
from tests.support.assertions import assert_allclose

FIXTURES = Path(__file__).parents[2] / "fixtures" / "version_1"
DAYS = pd.date_range("2024-01-01", periods=201, name="day")
LINEAR_TREND = np.arange(200.0)


@pytest.mark.parametrize(
    "date_format",
    [
        "%m/%d/%Y",
        "%d/%m/%Y",
        "%Y/%m/%d",
        "%d.%m.%y",
        "%d %b %Y",
        "%B %d, %Y",
        "%Y%m%d",
        "%d-%b-%y",
        "%m/%d/%y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%Y年%m月%d日",
    ],
)
def test_date_strings_are_parsed_and_sorted(date_format):
    forecast = fit_and_predict(pd.Series(LINEAR_TREND, DAYS[:200].strftime(date_format))[::-1])
    assert forecast.to_dict() == {DAYS[200]: pytest.approx(200, abs=0.5)}


@pytest.mark.parametrize(
    ("index", "expected_time"),
    [
        (pd.RangeIndex(1800, 2000), 2000),
        (DAYS[:200], DAYS[200]),
        (DAYS[:200].strftime("%Y%m%d").astype(int), DAYS[200]),
        (pd.Index(DAYS[:200].date), DAYS[200]),
        (pd.Index(DAYS[:200], "timestamp[us][pyarrow]"), DAYS[200]),
        (pd.date_range("2000-01-01", periods=200, freq="MS").strftime("%d/%m/%Y"), "2016-09-01"),
        (pd.date_range("2000-01-01", periods=200, freq="MS").strftime("%b-%y"), "2016-09-01"),
        (pd.period_range("1970Q1", periods=200, freq="Q").astype(str), "2020Q1"),
    ],
)
def test_time_index_types_are_sorted(index, expected_time):
    forecast = fit_and_predict(pd.Series(LINEAR_TREND, index)[::-1])
    assert forecast.loc[expected_time] == pytest.approx(200, abs=0.5)


def test_integer_row_index_preserves_row_order():
    assert fit_and_predict(pd.Series(LINEAR_TREND[::-1])[::-1]).item() == pytest.approx(
        200, abs=0.5
    )


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([f"01/{n:02}/2024" for n in range(1, 13)], "day or the month first"),
        ([*DAYS[:11].strftime("%Y-%m-%d"), "Total"], "holds 'Total'"),
        (pd.Index(range(12, 0, -1), name="t"), "not monotonically increasing"),
        (2000 - np.arange(12) / 12, "not monotonically increasing"),
        ([f"2020-H{n}" for n in range(1, 13)], "cannot be parsed as a date"),
        (["Total", *DAYS[:11].strftime("%Y-%m-%d")], "holds 'Total'"),
    ],
)
def test_ambiguous_times_are_rejected(index, message):
    with pytest.raises(ValueError, match=message):
        Forecaster().fit(pd.Series(LINEAR_TREND[:12], index))


CALENDARS = {
    "holidays": pd.offsets.CustomBusinessDay(holidays=["2024-03-27", "2024-01-15"]),
    "Sunday to Thursday": pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"),
    "from 8 to 18": pd.offsets.BusinessHour(start="08:00", end="18:00"),
}


@pytest.mark.parametrize(
    ("name", "keeps_freq"),
    [*((name, True) for name in CALENDARS), *zip(list(CALENDARS)[1:], [False] * 2, strict=True)],
)
def test_forecast_index_excludes_closed_times(name, keeps_freq):
    times = pd.date_range("2024-01-01 08:00", periods=75, freq=CALENDARS[name])
    frame = pd.DataFrame({"a": LINEAR_TREND[:75], "b": 1}, times if keeps_freq else list(times))
    model = Forecaster(15, known="b", **SHORT_FIT_SETTINGS).fit(frame[:60])
    assert list(model.predict(frame[:60], frame[60:]).index) == list(times[60:])


@pytest.mark.parametrize(
    ("step", "days", "expected_time"),
    [("30s", [0, 1, 2, 3, 4], "2024-01-22 09:00"), ("h", [5, 6], "2024-01-27 09:00")],
)
def test_forecast_index_skips_long_closed_interval(step, days, expected_time):
    times = pd.date_range("2024-01-01", "2024-01-22", freq=step)
    times = times[times.day_of_week.isin(days) & (times.hour >= 9) & (times.hour < 20)]
    series = pd.Series(np.sin(np.arange(len(times))), times)
    forecast = Forecaster(window=4, **SHORT_FIT_SETTINGS).fit(series).predict(series)
    assert list(forecast.index) == [pd.Timestamp(expected_time)]


@pytest.mark.parametrize("step", ["7min", "2h"])
def test_unobserved_times_of_day_are_not_inferred_as_closed(step):
    times = pd.date_range(end="2024-03-31 06:00", periods=902, freq=step, tz="CET")
    series = pd.Series(np.sin(np.arange(900)), list(times[:900]))
    assert list(Forecaster(2, **SHORT_FIT_SETTINGS).fit(series).predict(series).index) == list(
        times[900:]
    )


@pytest.mark.parametrize("step", [10, 0.1])
def test_numeric_times_use_fitted_step(step):
    frame = pd.DataFrame(
        {"t": np.arange(102) * step, "a": np.sin(LINEAR_TREND[:102]), "b": LINEAR_TREND[:102]}
    )
    model = Forecaster(2, time_column="t", known="b", **SHORT_FIT_SETTINGS).fit(frame[:100])
    for rows in ([99], [97, 99], [94, 96, 99], range(100)):
        assert_allclose(model.predict(frame.iloc[rows], frame)["t"], frame["t"][100:])
    with pytest.raises(ValueError, match="not regular: with freq="):
        model.predict(frame[:100].assign(t=frame["t"] / 2), frame)


@pytest.mark.parametrize("step", ["B", CALENDARS["from 8 to 18"]])
@pytest.mark.parametrize("keeps_freq", [False, True])
def test_short_history_uses_fitted_closed_times(step, keeps_freq):
    times = pd.date_range("2024-01-01 08:00", periods=151, freq=step)
    series = pd.Series(LINEAR_TREND[:150], list(times[:150]))
    model = Forecaster(**SHORT_FIT_SETTINGS).fit(
        series.set_axis(times[:150]) if keeps_freq else series
    )
    assert list(model.predict(series[-3:]).index) == [times[150]]


def test_version_1_model_treats_closed_days_as_missing_values():
    description, tensors = file_format.read(FIXTURES / "forecaster.safetensors")
    description["arguments"]["fitted"]["frequency_"] = "D"
    model = deserialize(description, tensors)
    frame = pd.DataFrame(dict.fromkeys(model.columns_, LINEAR_TREND[:41]), DAYS[:41])
    frame[frame.index.day_of_week == 6] = np.nan
    with_rows, without_rows = (
        model.predict(history, {"offer": [0, 1]}, static=[0.7])
        for history in (frame, frame.dropna())
    )
    assert without_rows.equals(with_rows)


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2024", periods=201, freq="100ns"),
        (2000 + np.arange(201) / 12).round(3),
        (100 + np.arange(201) / 100).astype("f4"),
    ],
)
def test_high_resolution_or_rounded_times_are_extrapolated(times):
    forecast = fit_and_predict(
        pd.DataFrame({"t": times[:200], "n": LINEAR_TREND}), time_column="t", epochs=1
    )
    assert abs(forecast["t"][0] - times[200]) < (times[1] - times[0]) / 10


@pytest.mark.parametrize("zone", ["Europe/Oslo", "Europe/London", "Africa/Cairo"])
@pytest.mark.parametrize("in_utc", [False, True])
@pytest.mark.parametrize("step", ["D", "W", "MS"])
def test_local_midnight_timestamps_are_aligned_across_dst(zone, in_utc, step):
    times = pd.date_range("2023-03-01", periods=101, freq=step)
    times = times.tz_localize(zone, nonexistent="shift_forward", ambiguous=np.ones(101, bool))
    times = times.tz_convert("UTC") if in_utc else times
    forecast = fit_and_predict(pd.Series(LINEAR_TREND[:100], times[:100]), epochs=20)
    assert abs(forecast.index[0] - times[100]) <= pd.Timedelta(hours=int(in_utc))
    assert forecast.item() == pytest.approx(100, abs=0.5)


def test_multiindex_column_is_accepted_as_target(tmp_path):
    frame = pd.DataFrame({("Close", "X"): LINEAR_TREND, ("Open", "X"): 1.0}, DAYS[:200])
    Forecaster(target=("Close", "X"), **SHORT_FIT_SETTINGS).fit(frame).save(tmp_path / "model")
    assert fastlstm.load(tmp_path / "model").predict(frame).name == ("Close", "X")


@pytest.mark.parametrize(
    ("legacy_alias", "freq"),
    [("H", "h"), ("15T", "15min"), ("M", "ME"), ("A-DEC", "YE"), ("3 months", "QS")],
)
def test_legacy_pandas_frequency_aliases_are_migrated(legacy_alias, freq):
    series = pd.Series(LINEAR_TREND[:40], pd.date_range("1980-01-01", periods=40, freq=freq))
    description, tensors = file_format.read(FIXTURES / "forecaster.safetensors")
    description["arguments"]["fitted"]["frequency_"] = legacy_alias
    model = deserialize(description, tensors)
    frame = pd.DataFrame(dict.fromkeys(model.columns_, series))
    assert len(model.predict(frame, {"offer": [0, 1]}, static=[0.7])) == 2
    with pytest.raises(ValueError, match=r"expected the step .* of the first series"):
        model.predict(frame[::3], {"offer": [0, 1]}, static=[0.7])


def test_backtest_accepts_row_count_or_date_as_start():
    series = pd.Series(LINEAR_TREND, DAYS[:200]).drop(DAYS[20:80])
    model = Forecaster(2, **SHORT_FIT_SETTINGS).fit(series[:100])
    forecasts, actual = model.backtest(series, start=100)
    assert list(actual.index) == list(forecasts.index) == list(DAYS[160:199])
    assert actual.loc[DAYS[160]].to_dict() == {1: 160, 2: 161}
    assert_allclose(forecasts.iloc[0], model.predict(series[:100]))
    for start in (DAYS[160], "2024-06-09", date(2024, 6, 9), np.datetime64("2024-06-09")):
        pd.testing.assert_frame_equal(model.backtest(series, start)[0], forecasts)
        assert model.backtest(series.tz_localize("CET"), start)[1].iloc[0, 0] == 160
        assert model.backtest(series.to_period("D"), start)[1].iloc[0, 0] == 160
    for start in ("01/06/2024", "soon"):
        with pytest.raises(ValueError, match=f"start is '{start}'"):
            model.backtest(series, start)


@pytest.mark.parametrize("step", ["W", "M", "Q"])
def test_backtest_accepts_period_start(step):
    series = pd.Series(LINEAR_TREND[:50], pd.period_range("2020", periods=50, freq=step))
    model = Forecaster(**SHORT_FIT_SETTINGS).fit(series)
    assert model.backtest(series, start=series.index[40])[1].iloc[0, 0] == 40


@pytest.mark.parametrize("make_frame", [pl.DataFrame, pa.table])
def test_quarters_remain_strings_in_polars_and_arrow(make_frame):
    quarters = list(map(str, pd.period_range("2010Q1", periods=20, freq="Q")))
    forecast = fit_and_predict(
        make_frame({"t": quarters, "n": LINEAR_TREND[:20]}), time_column="t", epochs=1
    )
    assert pl.DataFrame(forecast)["t"].to_list() == ["2015Q1"]
