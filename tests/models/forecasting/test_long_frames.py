"""The Forecaster on long frames, and on the frames of other libraries."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastlstm
from fastlstm import plot
from fastlstm.models import Forecaster, SequenceClassifier
from tests.models.forecasting.support import SHORT_FIT_SETTINGS, fit_and_predict
from tests.support.assertions import assert_allclose, assert_array_equal

DAYS = pd.date_range("2024-01-01", periods=201, name="day")
LINEAR_TREND = np.arange(200.0)


def make_shops(ids=("north", "east", "west"), times=DAYS):
    parts = [
        pd.DataFrame(
            {
                "shop": shop,
                "day": times[: 40 + n],
                "sales": 10.0**n * (2 + np.sin(LINEAR_TREND[: 40 + n])),
            }
        )
        for n, shop in enumerate(ids)
    ]
    return pd.concat(parts, ignore_index=True)


def create_long_model(**options):
    return Forecaster(2, id_column="shop", time_column="day", **SHORT_FIT_SETTINGS, **options)


@pytest.mark.parametrize(
    "frame", [make_shops(), make_shops([7, 3, 5], np.arange(50))], ids=["dates", "numbers"]
)
def test_long_frame_forecasts_match_list_forecasts(frame):
    series = [rows.set_index("day")["sales"] for _, rows in frame.groupby("shop", sort=False)]
    expected = Forecaster(2, **SHORT_FIT_SETTINGS).fit(series).predict(series)
    model = create_long_model().fit(frame)
    actual = model.predict(frame)
    assert list(actual.dtypes.items()) == list(frame.dtypes.items())
    assert list(actual["shop"]) == list(frame["shop"].unique().repeat(2))
    assert list(actual["day"]) == list(pd.concat(expected).index)
    assert_array_equal(actual["sales"], pd.concat(expected))
    for variant in (frame.sample(frac=1, random_state=0), frame.set_index(["shop", "day"])):
        merged = actual.merge(model.predict(variant), on=["shop", "day"])
        assert_allclose(merged["sales_y"], actual["sales"])


FRAME_CONVERTERS = {
    "polars": pl.from_pandas,
    "polars with Date": lambda frame: pl.from_pandas(frame).cast(
        {"day": pl.Date, "shop": pl.Categorical}
    ),
    "polars with a zone": lambda frame: pl.from_pandas(
        frame.assign(day=frame["day"].dt.tz_localize("CET"))
    ),
    "Arrow": lambda frame: pa.table(frame.astype({"shop": object})).replace_schema_metadata(),
}


@pytest.mark.parametrize("convert", FRAME_CONVERTERS.values(), ids=FRAME_CONVERTERS)
def test_forecast_preserves_dataframe_library(convert):
    frame = make_shops()
    expected = convert(create_long_model().fit(frame).predict(frame))
    assert create_long_model().fit(convert(frame)).predict(convert(frame)).equals(expected)


def test_single_date_column_is_inferred_as_time_column():
    frame = pl.DataFrame({"day": DAYS[:200].date.tolist(), "n": LINEAR_TREND}).reverse()
    assert fit_and_predict(frame).rows() == [(DAYS[200].date(), pytest.approx(200, abs=0.5))]


def test_classifier_accepts_arrow_and_polars_frames():
    X, y = np.random.default_rng(0).normal(size=(10, 5, 2)), np.arange(10) % 2
    model = SequenceClassifier(**SHORT_FIT_SETTINGS).fit(
        [pa.table({"a": x[:, 0], "b": x[:, 1]}) for x in X], y
    )
    swapped = [pl.DataFrame({"b": x[:, 1], "a": x[:, 0]}) for x in X]
    assert_array_equal(model.predict_proba(swapped), model.predict_proba(X))


def test_quantiles_and_backtest_preserve_long_format():
    frame = make_shops()
    model = create_long_model(quantiles=(0.1, 0.9)).fit(frame)
    assert list(model.predict_quantiles(frame)) == ["shop", "day", "sales_0.1", "sales_0.9"]
    forecasts, actual = model.backtest(frame, start=DAYS[39])
    assert list(forecasts) == ["shop", "day", "step_ahead", "sales"]
    assert list(actual["shop"]) == ["east"] * 2 + ["west"] * 4
    merged = actual.merge(frame, on=["shop", "day"])
    assert list(merged["sales_x"]) == list(merged["sales_y"]) == list(actual["sales"])


def test_future_and_static_are_matched_by_id_and_time():
    full_frame = make_shops().assign(offer=lambda frame: frame.index % 3)
    frame = full_frame.groupby("shop").head(-2)
    static = pd.DataFrame({"shop": ["north", "east", "west"], "size": [1, 5, 2]})
    model = create_long_model(known="offer").fit(frame, static=static[::-1])
    futures = [rows["offer"].tolist()[-2:] for _, rows in full_frame.groupby("shop", sort=False)]
    pd.testing.assert_frame_equal(
        model.predict(frame, full_frame[::-1], static=static.set_index("shop")[::-1]),
        model.predict(frame, futures, static=[[1], [5], [2]]),
    )
    with pytest.raises(ValueError, match="one row for each of the series"):
        model.predict(frame, futures, static=static[:2])
    with pytest.raises(ValueError, match=r"future lacks 2024-02-09.*'east'"):
        model.predict(frame, full_frame[full_frame["shop"] != "east"], static=static)


def test_static_rows_are_matched_by_series_name():
    series = [
        pd.Series(np.sin(LINEAR_TREND[:40] * n), name=name) for n, name in enumerate("abc", 1)
    ]
    static = pd.DataFrame({"size": [1, 5, 2]}, list("abc"))
    model = Forecaster(**SHORT_FIT_SETTINGS).fit(series, static=static[::-1])
    expected = (
        Forecaster(**SHORT_FIT_SETTINGS)
        .fit(series, static=[1, 5, 2])
        .predict(series[1], static=[5])
    )
    assert model.predict(series[1], static=static).equals(expected)
    with pytest.raises(ValueError, match="one row for each of the series"):
        model.predict(series, static=static.set_axis(list("abx")))


def test_long_frame_without_id_column_is_rejected():
    with pytest.raises(ValueError, match=r"\['shop', 'day'\].*form a grid of ids and times"):
        Forecaster().fit(make_shops([7, 3, 5], np.arange(50)).sample(frac=1, random_state=0))
    with pytest.raises(ValueError, match="set id_column"):
        Forecaster().fit(make_shops([7, 3, 5]))
    months = pd.DataFrame({"year": 2000 + np.arange(48) // 12, "month": 1 + np.arange(48) % 12})
    assert len(fit_and_predict(months.assign(n=LINEAR_TREND[:48]), target="n", epochs=1)) == 1
    days = pd.DataFrame({"Month": DAYS.month, "Day": DAYS.day, "n": 0.5})
    assert len(fit_and_predict(days, target="n", epochs=1)) == 1


@pytest.mark.parametrize("rows", [[26], [3, 7, 26], [3, 4, 5, 12, 19, 20, 26]])
def test_sparse_series_uses_shared_calendar(rows):
    frame = pd.concat(
        [pd.DataFrame({"shop": "new", "day": DAYS[rows], "sales": 1.0}), make_shops()]
    )
    assert list(create_long_model().fit(frame).predict(frame)["day"][:2]) == list(DAYS[27:29])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_multiple_id_columns_form_composite_key(convert, tmp_path):
    full_frame = make_shops(["a1", "a2", "b1"]).assign(offer=lambda frame: frame.index % 3)
    static = pd.DataFrame({"shop": ["b1", "a1", "a2"], "size": [1, 5, 2]})
    history = full_frame.groupby("shop").head(-2)
    model = create_long_model(known="offer").fit(history, static=static)
    expected = model.predict(history, full_frame, static=static)

    def split_ids(frame):
        keys = {"store": frame["shop"].str[0], "item": frame["shop"].str[1].astype(int)}
        return pd.DataFrame(keys).join(frame.drop(columns="shop"))

    history, full_frame, static = (
        convert(split_ids(table)) for table in (history, full_frame, static)
    )
    model.set_params(id_column=["store", "item"]).fit(history, static=static)
    model.save(tmp_path / "model")
    actual = fastlstm.load(tmp_path / "model").predict(history, full_frame, static=static)
    assert actual.equals(convert(split_ids(expected)))
    with pytest.raises(ValueError, match="expected all of"):
        model.predict(history[["store", "day", "sales", "offer"]], full_frame, static=static)


def test_string_column_error_suggests_id_column():
    with pytest.raises(ValueError, match="set time_column or id_column"):
        Forecaster().fit(make_shops())


@pytest.mark.parametrize(
    "frame", [make_shops(), make_shops([7, 3, 5], np.arange(50))], ids=["dates", "numbers"]
)
def test_plot_accepts_single_series_of_long_frame(frame):
    model = create_long_model(quantiles=(0.1, 0.9)).fit(frame)
    forecasts = model.predict(frame)
    history, forecast, quantiles = (
        table[table["shop"] == frame["shop"][0]]
        for table in (frame, forecasts, model.predict_quantiles(frame))
    )
    (axes,) = plot.forecast(history, forecast, quantiles=quantiles).axes
    for line, rows in zip(axes.lines, (history, forecast), strict=True):
        assert list(line.get_xdata()) == list(rows["day"])
        assert list(line.get_ydata()) == list(rows["sales"])
    with pytest.raises(ValueError, match="contains 3 series, expected 1"):
        plot.forecast(frame, forecasts)
