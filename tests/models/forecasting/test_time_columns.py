"""Detection and parsing of time columns, and reuse of the fitted time settings."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import fastlstm
from fastlstm.models import Forecaster
from tests.models.forecasting.support import SHORT_FIT_SETTINGS
from tests.support.assertions import assert_array_equal

DAYS = pd.date_range("2024-01-01", periods=127, name="day")
LINEAR_TREND = np.arange(125.0)
SALES = pd.DataFrame({"day": DAYS[:125], "sales": LINEAR_TREND})
DATE_CONVERTERS = {
    "dates": lambda days: days,
    "ISO text": lambda days: days.dt.strftime("%Y-%m-%d"),
    "day-first text": lambda days: days.dt.strftime("%d/%m/%Y"),
    "date objects": lambda days: days.dt.date,
    "periods": lambda days: days.dt.to_period("D"),
}


def predict_after_short_fit(series, **settings):
    return Forecaster(**SHORT_FIT_SETTINGS, **settings).fit(series).predict(series)


@pytest.mark.parametrize("fitted_date_type", DATE_CONVERTERS)
def test_date_column_type_and_order_may_differ_from_fit(fitted_date_type):
    model = Forecaster(**SHORT_FIT_SETTINGS).fit(
        SALES.assign(day=DATE_CONVERTERS[fitted_date_type](SALES["day"]))
    )
    assert (model.time_column_, model.freq_, model.columns_) == ("day", "D", ["sales"])
    for convert in DATE_CONVERTERS.values():
        history = SALES.assign(day=convert(SALES["day"]), shipped=DAYS[0])[::-1]
        ((day, sales),) = model.predict(history).to_numpy()
        assert (str(day)[:10], sales) == ("2024-05-05", pytest.approx(125, abs=0.5))


@pytest.mark.parametrize("times", [DAYS[:125], pd.Index(range(1900, 2025), name="year")])
def test_training_index_is_accepted_as_column(times):
    frame = pd.DataFrame({"sales": LINEAR_TREND}, times)
    forecast = Forecaster(**SHORT_FIT_SETTINGS).fit(frame).predict(frame[::-1].reset_index())
    assert forecast["sales"].item() == pytest.approx(125, abs=0.5)


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%m/%d/%Y"])
def test_fitted_date_format_resolves_ambiguous_history(date_format):
    series = pd.Series(LINEAR_TREND, DAYS[:125].strftime(date_format))
    model = Forecaster(**SHORT_FIT_SETTINGS).fit(series)
    assert model.calendar_.date_format == date_format
    assert list(model.predict(series[1:2]).index) == [DAYS[2]]


def test_set_params_after_fit_does_not_affect_predict():
    model = Forecaster(**SHORT_FIT_SETTINGS).fit(SALES)
    expected = model.predict(SALES)
    model.set_params(freq="W", missing_values=[124], id_column="day", horizon=9)
    pd.testing.assert_frame_equal(model.predict(SALES), expected)


def test_empty_rows_are_ignored():
    with_empty_rows = SALES.reindex([*range(50), -1, *range(50, 125), -2])
    pd.testing.assert_frame_equal(
        predict_after_short_fit(with_empty_rows), predict_after_short_fit(SALES)
    )


HOURS = pd.date_range("2024-01-29", periods=126, freq="h")
WEEKS = pd.date_range("2019-06-03", periods=126, freq="W-MON")
QUARTERS = pd.period_range("1970Q1", periods=126, freq="Q")


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (HOURS.strftime("%Y%m%d%H").astype(int), HOURS[-1]),
        (HOURS.strftime("%Y%m%d%H%M").astype(int), HOURS[-1]),
        (DAYS[:126].strftime("%Y%m%d").astype(float), DAYS[125]),
        (DAYS[:126].strftime("%y-%m-%d"), DAYS[125]),
        (DAYS[:126].strftime("%a %d/%m/%Y"), DAYS[125]),
        (DAYS[:126].strftime("%d %m %Y"), DAYS[125]),
        (HOURS.as_unit("s").asi8, HOURS[-1].timestamp()),
        (WEEKS.strftime("%G-W%V"), WEEKS[-1]),
        (QUARTERS.strftime("%Y Q%q"), QUARTERS[-1]),
        (QUARTERS.strftime("Q%q %Y"), QUARTERS[-1]),
    ],
)
@pytest.mark.parametrize("is_index", [False, True])
def test_encoded_times_are_sorted_and_reindexed(times, expected, is_index):
    series = pd.Series(LINEAR_TREND, pd.Index(times[:125]).rename(None)).iloc[np.r_[:105, 113:125]][
        ::-1
    ]
    if is_index:
        forecast = predict_after_short_fit(series)
    else:
        frame = series.rename_axis("time").reset_index(name="sales")
        forecast = predict_after_short_fit(frame, time_column="time").set_index("time")["sales"]
    assert forecast.to_dict() == {expected: pytest.approx(125, abs=0.5)}


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (WEEKS.strftime("%G%V").astype(int), "to_datetime"),
        (QUARTERS.strftime("%Y%q").astype(int), "to_datetime"),
        (QUARTERS.strftime("%Y0%q").astype(int), "absent every 12 steps"),
        (HOURS[12:36].strftime("%H:%M:%S"), "to_datetime"),
        (pd.date_range("2023-11-01", periods=99).strftime("%Y%j").astype(int), "to_datetime"),
        (HOURS.strftime("%Y%m%d%H").astype(int) + 1, "to_datetime"),
        (pd.bdate_range("2024-01-01", periods=60).as_unit("s").asi8, "to_datetime"),
        (pd.date_range("1959-01", "2009-07", freq="MS").strftime("%b-%y"), "four-digit years"),
        (pd.date_range("1949-01", "1960-12", freq="MS").strftime("%m/%d/%y"), "four-digit years"),
        (pd.date_range("2023-01-01", "2023-12-31").strftime("%b-%d"), "four-digit years"),
    ],
)
def test_ambiguous_time_encodings_are_rejected(times, message):
    with pytest.raises(ValueError, match=message):
        Forecaster().fit(pd.Series(1.0, times))


def test_numeric_freq_disables_date_parsing():
    series = pd.Series(LINEAR_TREND[:50], pd.Index(np.arange(200_001, 200_051), name="sample"))
    assert list(predict_after_short_fit(series, freq=1).index) == [200_051]


@pytest.mark.parametrize("series", [LINEAR_TREND, pd.Series(LINEAR_TREND, range(1900, 2025))])
def test_calendar_freq_requires_dates(series):
    with pytest.raises(ValueError, match="expected dates"):
        Forecaster(freq="D").fit(series)


@pytest.mark.parametrize("first_time", [1900, 0])
@pytest.mark.parametrize("name", [None, "year"])
def test_future_is_matched_by_numeric_times(first_time, name):
    times = pd.Index(first_time + np.arange(64), name="year")
    frame = pd.DataFrame({"a": LINEAR_TREND[:64], "b": LINEAR_TREND[:64] % 3}, times)
    model = Forecaster(3, known="b", **SHORT_FIT_SETTINGS).fit(frame[:60])
    expected = model.predict(frame[:60], [0, 1, 2])
    future = frame[["b"]].rename_axis(name)
    reversed_future = future[60:63][::-1]
    for rows in (reversed_future, dict(reversed_future), future, future[60:63].to_numpy()):
        pd.testing.assert_frame_equal(model.predict(frame[:60], rows), expected)
    with pytest.raises(ValueError, match=f"future lacks {times[60]}"):
        model.predict(frame[:60], frame[61:])


@pytest.mark.parametrize(
    "freq",
    [
        "B",
        pd.Timedelta(days=1),
        pd.DateOffset(months=1),
        pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue", holidays=["2024-05-06"]),
        pd.offsets.BusinessHour(start=["08:00", "14:00"], end=["12:00", "18:00"]),
    ],
    ids=str,
)
def test_freq_is_preserved_by_save_and_clone(freq, tmp_path):
    times = pd.date_range("2024-01-01 08:00", periods=60, freq=freq)
    history = pd.Series(LINEAR_TREND[:50], list(times[:50]))
    model = clone(Forecaster(10, freq=freq, **SHORT_FIT_SETTINGS)).fit(history)
    model.save(tmp_path / "model")
    loaded = fastlstm.load(tmp_path / "model")
    assert loaded.freq_ == model.freq_
    assert list(loaded.predict(history[-1:]).index) == list(times[50:])
    assert list(clone(loaded).fit(history).predict(history).index) == list(times[50:])


def test_future_year_column_matches_unnamed_index():
    frame = pd.DataFrame({"a": LINEAR_TREND[:63], "b": LINEAR_TREND[:63] % 3}, range(1900, 1963))
    model = Forecaster(3, known="b", **SHORT_FIT_SETTINGS).fit(frame[:60])
    future = {"year": [1962, 1961, 1960], "b": [2, 1, 0]}
    assert model.predict(frame[:60], future).equals(model.predict(frame[:60], [0, 1, 2]))


def test_renamed_time_column_is_rejected():
    frame = pd.DataFrame({"t": LINEAR_TREND, "sales": LINEAR_TREND})
    model = Forecaster(time_column="t", **SHORT_FIT_SETTINGS).fit(frame)
    with pytest.raises(ValueError, match="lacks the column 't'"):
        model.predict(frame.rename(columns={"t": "T"})[::-1])


def test_row_indices_are_not_parsed_as_years_after_fit():
    series = pd.Series(np.arange(2100.0)).sample(frac=0.5, random_state=0).sort_index()
    model = Forecaster(**SHORT_FIT_SETTINGS).fit(series)
    assert_array_equal(model.predict(series[-128:]), model.predict(series.array[-128:]))


def test_numeric_freq_is_rejected_for_dates():
    with pytest.raises(ValueError, match="freq is 7, but series has dates"):
        Forecaster(freq=7).fit(SALES)


def test_backtest_accepts_timedelta_start():
    series = pd.Series(LINEAR_TREND, pd.to_timedelta(LINEAR_TREND, "s"))
    model = Forecaster(**SHORT_FIT_SETTINGS).fit(series)
    assert model.backtest(series, pd.Timedelta(seconds=100))[1].iloc[0, 0] == 100
    with pytest.raises(ValueError, match="start is '2024-01-01'"):
        model.backtest(series, "2024-01-01")
