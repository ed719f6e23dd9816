import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit

from fastlstm import nn
from fastlstm.models import Forecaster
from tests.models.forecasting.support import SHORT_FIT_SETTINGS, compute_rmse, make_wave
from tests.support.assertions import assert_allclose, assert_array_equal


def test_forecast_extrapolates_trend_and_seasonality():
    noise_free = 1e6 + 0.5 * np.arange(3000) + 10 * make_wave(3000)
    series = noise_free + np.random.default_rng(0).normal(0, 0.5, 3000)
    model = Forecaster(horizon=12, random_state=0).fit(series[:300])
    assert compute_rmse(model.predict(series[:-12]), noise_free[-12:]) < 0.7


def test_forecast_tracks_multiplicative_seasonality():
    series = np.exp(np.arange(300) / 100) * (1 + 0.2 * make_wave(300))
    forecast = Forecaster(horizon=12, random_state=0).fit(series[:200]).predict(series[:-12])
    assert_allclose(forecast, series[-12:], rtol=0.03)


def test_backtest_returns_unmodified_actual_values():
    series = np.r_[np.tile([0, 1, 0, 4, 2], 10), 99, 1]
    assert Forecaster(**SHORT_FIT_SETTINGS).fit(series).backtest(series, 50)[1].tolist() == [
        [99],
        [1],
    ]


def test_missing_values_are_excluded_from_training():
    noise_free = 100 + make_wave(600)
    series = np.where(np.random.default_rng(0).random(600) < 0.25, np.nan, noise_free)
    series[:30] = series[200:260] = series[-7] = np.nan
    model = Forecaster(horizon=6, random_state=0).fit(series[:500])
    assert compute_rmse(model.predict(series[:-6]), noise_free[-6:]) < 0.1


@pytest.mark.parametrize("missing_slice", [slice(-140, -116), slice(-36, -12), slice(-10, None)])
def test_forecast_is_robust_to_consecutive_missing_values(missing_slice):
    noise_free = 20 + 10 * make_wave(1464, 24)
    series = noise_free[:1440] + np.random.default_rng(0).normal(0, 0.5, 1440)
    series[missing_slice] = np.nan
    forecast = Forecaster(24, random_state=0).fit(series).predict(series)
    assert compute_rmse(forecast, noise_free[1440:]) < 0.3


@pytest.mark.parametrize("level", [400, 520], ids=["constant", "increasing"])
def test_imputation_uses_observations_after_missing_run(level):
    noise = np.random.default_rng(0).normal(0, 5, 310)
    training_series = 100 + np.arange(300) + noise[:300]
    history = np.r_[training_series, np.full(120, np.nan), level + noise[300:]]
    assert Forecaster(random_state=0).fit(training_series).predict(history) == pytest.approx(
        level, abs=45
    )


def test_backtest_imputation_has_no_lookahead():
    series = np.random.default_rng(0).normal(size=200).cumsum()
    model = Forecaster(2, window=20, **SHORT_FIT_SETTINGS).fit(series)
    series[[*range(3, 6), 100, 103, *range(110, 150)]] = np.nan
    per_origin_forecasts = model.predict([series[:origin] for origin in range(1, 199)])
    assert_allclose(model.backtest(series, 1)[0], per_origin_forecasts, atol=1e-6)


def test_trend_is_extrapolated_over_trailing_missing_values():
    series = np.r_[np.arange(195), np.full(5, np.nan)]
    forecast = Forecaster(3, random_state=0).fit(series).predict(series)
    assert_allclose(forecast, [200, 201, 202], atol=0.1)


def test_overfitted_network_is_downweighted_without_early_stopping():
    walk = 100 + np.random.default_rng(2).normal(size=900).cumsum()
    model = Forecaster(6, early_stopping=False, random_state=0).fit(walk[:300])
    forecasts, actual = model.backtest(walk, start=450)
    assert compute_rmse(forecasts, actual) < 1.1 * compute_rmse(walk[449:-6, None], actual)
    assert model.history_["validation_loss"] == []


def test_forecast_uses_future_and_static_covariates():
    rng = np.random.default_rng(0)
    signs = np.resize([1, -1], 40)
    # The covariate is sparse, so most windows do not identify the sign of its effect.
    rains = [(rng.random(80) < 0.15) * 1.0 for _ in signs]
    basins = [pd.DataFrame({"rain": r, "flow": s * r}) for r, s in zip(rains, signs, strict=True)]
    static = pd.DataFrame({"sign": signs, "area": rng.random(40)})
    model = Forecaster(3, window=4, target="flow", known="rain", epochs=30, random_state=0)
    model.fit(basins, static=static)

    zero_history, future = (
        pd.DataFrame({"flow": [0] * 4, "rain": 0}),
        pd.DataFrame({"rain": [0, 1, 0]}),
    )
    forecasts = model.predict(
        [zero_history, zero_history], future=[future, future], static=static[:2]
    )
    assert_allclose(forecasts, [[0, 1, 0], [0, -1, 0]], atol=0.15)
    assert_array_equal(model.predict(zero_history, future, static=static.iloc[1]), forecasts[1])


def test_network_inputs_match_between_fit_and_predict(monkeypatch):
    table, recorded_inputs = np.c_[make_wave(100), np.arange(100) % 3], []
    original_call = nn.Sequential.__call__
    monkeypatch.setattr(
        nn.Sequential,
        "__call__",
        lambda net, x, *a, **k: recorded_inputs.append(x) or original_call(net, x, *a, **k),
    )
    model = Forecaster(2, target=0, known=1, **SHORT_FIT_SETTINGS).fit(table)
    validation_inputs = recorded_inputs[0]
    model.predict(table[:90], table[90:92, 1])
    assert model.network_share_ < 1
    assert np.abs(validation_inputs - recorded_inputs[-1]).max((1, 2)).min() < 1e-6


def test_windows_do_not_cross_series_boundaries():
    series = [size * (3 + make_wave(60 + n)) for n, size in enumerate([1e-2, 1, 1e4] * 4)]
    model = Forecaster(horizon=4, window=12, epochs=40, random_state=0).fit(series)
    for values, forecast in zip(series, model.predict([s[:-4] for s in series]), strict=True):
        assert_allclose(forecast, values[-4:], rtol=0.03)


@pytest.mark.parametrize("known", [None, 2])
def test_backtest_matches_predict(known):
    table = np.random.default_rng(0).normal(size=(80, 3)).cumsum(0)
    table[[5, 59, 61], 1] = np.nan
    model = Forecaster(4, target=[1, 0], known=known, bidirectional=True, **SHORT_FIT_SETTINGS).fit(
        table[:50]
    )
    forecasts, actual = model.backtest(table, start=60)
    future = table[60:64, 2] if known else None
    assert_allclose(forecasts[0], model.predict(table[:60], future), rtol=1e-12)
    assert_allclose(actual[0], table[60:64, [1, 0]], rtol=0, equal_nan=True)


def test_peak_memory_is_independent_of_window():
    series, peaks = make_wave(300_000), []
    for window in (10, 400):
        model = Forecaster(window=window, **SHORT_FIT_SETTINGS).fit(series[:1000])
        tracemalloc.start()
        model.backtest(series, start=260_000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 40_000 * 400  # A copy would take four bytes each or more.


@pytest.mark.parametrize(
    "index",
    [
        *(pd.date_range("2020-01-01", periods=63, freq=f) for f in ("D", "B", "MS", "15min", "W")),
        pd.date_range("2020-03-27", periods=63, freq="h", tz="Europe/Oslo", name="time"),
        *(pd.date_range("2020-01-01", periods=63, freq=f) for f in ("ME", "QE", "SMS", "BMS")),
        pd.date_range("2020-01-15", periods=63, freq=pd.DateOffset(months=1), name="month"),
        pd.date_range("2020-02-15 12:00", periods=63, freq=pd.DateOffset(months=3), tz="CET"),
        pd.date_range("2020-03-01", periods=63, tz="UTC").tz_convert("America/New_York"),
        pd.date_range("1950-07-04", periods=63, freq=pd.DateOffset(years=1)),
        pd.DatetimeIndex([pd.Timestamp("2020-01-30") + pd.DateOffset(months=n) for n in range(63)]),
        pd.period_range("2020-01", periods=63, freq="M"),
        pd.timedelta_range(0, periods=63, freq="s"),
        pd.Index(1700 + 5 * np.arange(63), name="year"),
    ],
    ids=lambda index: str(getattr(index, "freqstr", "years")),
)
def test_forecast_extends_pandas_index(index):
    series = pd.Series(make_wave(63), index, name="level")
    is_time = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex)
    missing_indices = [7, 30] if is_time else []
    history = series.iloc[np.delete(np.arange(60), missing_indices)]
    forecast = Forecaster(3, target="level", **SHORT_FIT_SETTINGS).fit(history).predict(history)
    assert (forecast.name, forecast.index.name) == ("level", index.name)
    assert list(forecast.index) == list(index[60:])
    with_missing = series.iloc[:60].mask(np.isin(np.arange(60), missing_indices))
    assert_array_equal(
        forecast, Forecaster(3, **SHORT_FIT_SETTINGS).fit(with_missing).predict(with_missing)
    )


def test_future_is_aligned_by_month_with_jittered_dates():
    dates = pd.date_range("2020-01-15", periods=42, freq=pd.DateOffset(months=1))
    frame = pd.DataFrame({"a": make_wave(42), "b": np.arange(42) % 5}, dates)
    model = Forecaster(2, known="b", **SHORT_FIT_SETTINGS).fit(frame[:40])
    jittered_frame = frame.set_axis(dates + pd.to_timedelta(1 * (np.arange(42) % 4 == 0), "D"))
    forecast = model.predict(jittered_frame[:40], jittered_frame)
    assert list(forecast.index) == list(dates[40:])
    assert_array_equal(forecast, model.predict(frame[:40], [0, 1]))


@pytest.mark.parametrize("names", [("W-SUN", "W-WED"), ("MS", "ME"), ("ME", "M")])
def test_series_with_equal_step_may_differ_in_anchor(names):
    index_factories = [pd.period_range if name == "M" else pd.date_range for name in names]
    indexes = [
        make_index("2020", periods=42, freq=f)
        for make_index, f in zip(index_factories, names, strict=True)
    ]
    series = [pd.Series(make_wave(40), index[:40]) for index in indexes]
    for order in (1, -1):
        forecasts = Forecaster(2, **SHORT_FIT_SETTINGS).fit(series[::order]).predict(series)
        assert [list(f.index) for f in forecasts] == [list(index[40:]) for index in indexes]


@pytest.mark.parametrize("step", ["h", "D"])
def test_date_strings_may_have_mixed_utc_offsets(step):
    dates = pd.date_range("2020-03-28", periods=61, freq=step, tz="Europe/Oslo")
    frame = pd.DataFrame({"a": make_wave(61), "b": 1}, dates.map(str))
    history = frame[:60][::-1]
    forecast = Forecaster(known="b", **SHORT_FIT_SETTINGS).fit(history).predict(history, frame[60:])
    assert list(forecast.index) == [dates[60] if step == "h" else dates[60].tz_localize(None)]


def test_future_and_static_accept_dicts():
    frame = pd.DataFrame({"a": make_wave(40), "b": np.arange(40) % 2})
    static = pd.DataFrame({"x": [1, 2], "y": [5, 3]})
    model = Forecaster(2, known="b", **SHORT_FIT_SETTINGS).fit([frame, frame], static=static)
    assert_array_equal(
        model.predict(frame, {"b": [0, 1]}, static={"y": 5, "x": 1}),
        model.predict(frame, [0, 1], static=[1, 5]),
    )


def test_single_future_is_broadcast_to_all_histories():
    frames = [pd.DataFrame({"a": n * make_wave(40), "b": np.arange(40) % 2}) for n in (1, 2)]
    model, future = (
        Forecaster(2, known="b", **SHORT_FIT_SETTINGS).fit(frames),
        pd.DataFrame({"b": [0, 1]}),
    )
    assert_array_equal(model.predict(frames, future), model.predict(frames, [future] * 2))
    assert_array_equal(model.predict(frames[:1], [future]), model.predict(frames[:1], future))


def test_leading_missing_values_cause_no_lookahead():
    table = np.random.default_rng(0).normal(size=(200, 3))
    model = Forecaster(2, window=5, target=[0, 1], **SHORT_FIT_SETTINGS).fit(table)
    table[:20, 1:] = np.nan
    perturbed_table = table.copy()
    perturbed_table[20:] += 1
    forecasts, perturbed_forecasts = (
        model.backtest(values)[0][:16] for values in (table, perturbed_table)
    )
    assert_allclose(forecasts, perturbed_forecasts, atol=1e-6, equal_nan=True)
    assert np.isfinite(forecasts[..., 0]).all()
    assert np.isnan(forecasts[..., 1]).all()


def test_forecast_is_invariant_to_column_order_dtypes_and_extra_columns():
    dates = pd.date_range("2020-01-01", periods=50)
    frame = pd.DataFrame({"a": make_wave(50), "b": np.arange(50.0) % 3}, dates)
    frame.iloc[9, 1] = np.nan
    model = Forecaster(2, **SHORT_FIT_SETTINGS).fit(frame)
    variant = frame.astype({"b": "Int64"}).assign(note="x").set_axis(dates.strftime("%Y-%m-%d"))
    expected = model.predict(frame)
    assert list(expected.columns) == ["a", "b"]
    assert_array_equal(model.predict(variant.iloc[::-1, ::-1]), expected)
    undated = model.predict(frame.reset_index(drop=True))
    assert_array_equal(model.predict(frame.to_numpy().tolist()), undated)


def test_grid_search_selects_effective_learning_rate():
    model = Forecaster(2, window=12, hidden_size=8, epochs=30, random_state=0)
    search = GridSearchCV(model, {"learning_rate": [1e-9, 0.02]}, cv=TimeSeriesSplit(2))
    assert search.fit(make_wave(240)).best_params_ == {"learning_rate": 0.02}


DATES = pd.to_datetime(["2020-01-01 00:00:07", "2020-01-01 05:00:00", "2020-03-09 00:00:01"])


@pytest.mark.parametrize(
    ("options", "series", "message"),
    [
        (
            {},
            pd.DataFrame({"a": make_wave(30), "wind": "NW"}),
            "Column 'wind' of series holds text",
        ),
        (
            {},
            pd.DataFrame({"day": DATES, "paid": DATES}),
            "series has 2 date columns.*'day'.*index",
        ),
        ({}, pd.Series(1, DATES), "not regular"),
        ({}, pd.Series(1, DATES[[0, 0, 1]]), "exactly once"),
        ({}, [1.0], "too short"),
        (
            {"id_column": "shop"},
            pd.DataFrame({"id": "a", "n": make_wave(9)}),
            "lacks the column 'shop'",
        ),
        ({}, pd.DataFrame(np.ones((9, 2)), columns=["a", "a"]), "2 columns named 'a'"),
        ({"window": 10**9}, make_wave(20), "expected at most 10000"),
        ({"quantiles": [0.5, 95]}, make_wave(20), "between 0 and 1"),
        ({}, [list(make_wave(50))] * 2, "rows of one table"),
        (
            {"known": 1, "cell_options": {"reverse": True}},
            np.ones((30, 2)),
            "reverse is True.*expected False",
        ),
        ({"target": "b"}, pd.DataFrame({"a": make_wave(30)}), r"target contains 'b'.*\['a'\]"),
        ({"target": 0, "known": 0}, np.ones((30, 2)), "expected disjoint columns"),
        ({}, np.full(30, np.nan), "only missing values"),
        ({}, [], "too short"),
    ],
)
def test_fit_rejects_invalid_series(options, series, message):
    with pytest.raises(ValueError, match=message):
        Forecaster(**options).fit(series)


def test_predict_and_score_reject_invalid_inputs():
    frame = pd.DataFrame({"a": make_wave(40), "b": 1.0}, pd.date_range("2020-01-01", periods=40))
    model = Forecaster(2, window=5, known="b", **SHORT_FIT_SETTINGS).fit(frame)
    for history, future, message in [
        (frame[:0], [1, 1], "too short"),
        (frame, None, "future is None, expected 2 steps"),
        (frame, [1, 1, 1], r"future has shape \(3, 1\)"),
        (frame, frame, "future lacks 2020-02-10"),
        (frame[["b"]], [1, 1], "lacks the column 'a'"),
        (frame[::7], [1, 1], "expected the step 1 days"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(history, future)
    with pytest.raises(ValueError, match="only missing values in the second half"):
        model.score(frame.assign(a=frame["a"][:10]))


@pytest.mark.parametrize("sentinel_count", [1, 25])
def test_sentinels_in_training_data_are_missing_values(sentinel_count):
    noise_free = 20 + 5 * make_wave(600)
    series = noise_free + np.random.default_rng(0).normal(0, 0.3, 600)
    series[np.random.default_rng(1).choice(500, sentinel_count, replace=False)] = -9999
    model = Forecaster(6, random_state=0).fit(series[:500])
    assert compute_rmse(model.backtest(series, start=500)[0][:, 0], noise_free[500:595]) < 0.25


def test_forecast_is_clipped_at_zero():
    rng = np.random.default_rng(0)
    solar = np.maximum(make_wave(720, 24), 0) * rng.uniform(0.3, 1, 30).repeat(24)
    model = Forecaster(24, quantiles=[0.05, 0.5], **SHORT_FIT_SETTINGS).fit(solar)
    assert model.backtest(solar)[0].min() == model.predict_quantiles(solar).min() == 0
    assert model.predict(solar - 5).max() < 0
    assert model.set_params(non_negative=False).fit(solar).backtest(solar)[0].min() < 0
    assert model.set_params(non_negative=True).fit(solar - 5).predict(solar - 5).min() == 0


def test_targets_are_grouped_only_if_cross_correlated():
    noise = np.random.default_rng(0).normal(size=(1502, 2))
    table = np.stack([noise[2:, 0], noise[:-2, 0]], 1)
    forecasts, actual = Forecaster(random_state=0).fit(table[:1200]).backtest(table, start=1200)
    assert compute_rmse(forecasts[..., 1], actual[..., 1]) < 0.3
    assert len(Forecaster(**SHORT_FIT_SETTINGS).fit(noise).window_config_.column_groups) == 2


def test_calendar_features_capture_period_longer_than_window():
    days = pd.date_range("2020-01-01", periods=700)
    series = pd.Series(1.0 * (days.day_of_week == 5), days)
    model = Forecaster(window=2, random_state=0).fit(series[:600])
    assert compute_rmse(*model.backtest(series, start=600)) < 0.1


@pytest.mark.parametrize("lengths", [[2], [3, 1], [300, 300, 4, 1], [20]])
@pytest.mark.parametrize("window", [None, 1, 30])
def test_predict_supports_any_series_length(lengths, window):
    series = [5 + make_wave(length) for length in lengths]
    model = Forecaster(30, window=window, quantiles=[0.1, 0.9], **SHORT_FIT_SETTINGS).fit(series)
    assert np.isfinite(model.predict_quantiles([*series, np.ones(1)])).all()
    assert np.shape(model.predict(series)) == (len(series), 30)


def test_short_series_does_not_reduce_window_or_accuracy():
    series = [n + make_wave(150 + n) for n in range(20)]
    model = Forecaster(6, random_state=0).fit([*series, make_wave(5)])
    assert model.window_ == Forecaster(6, **SHORT_FIT_SETTINGS).fit(series).window_
    assert_allclose(model.predict(7 + make_wave(30)), 7 + make_wave(36)[30:], atol=0.1)


def test_score_origins_are_independent_of_window():
    months = 100 + np.arange(144) + 10 * make_wave(144)
    search = GridSearchCV(
        Forecaster(12, **SHORT_FIT_SETTINGS), {"window": [2, 36]}, cv=TimeSeriesSplit()
    )
    assert np.isfinite(search.fit(months).cv_results_["mean_test_score"]).all()
    assert search.best_params_ == {"window": 36}
    for window in (2, 36):
        model = Forecaster(1, window=window, **SHORT_FIT_SETTINGS).fit(months)
        assert model.score(months) == pytest.approx(
            -compute_rmse(*model.backtest(months, start=72))
        )
