"""The lines, images and labels that fastlstm.plot draws."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import fastlstm
from fastlstm import plot
from fastlstm.models import Forecaster, SequenceRegressor
from tests.support.assertions import assert_array_equal

X = np.random.default_rng(0).normal(size=(3, 6, 2))
SPECIAL_LABELS = ["$\\broken{$", "_hidden"]  # Invalid mathtext, and a label that legends omit


@pytest.fixture(autouse=True)
def _render_and_close_figures():
    matplotlib.use("Agg")
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()  # Invalid text or data raises only when rendered.
    pyplot.close("all")


def test_gates_plots_unpadded_steps_of_selected_sequence():
    *_, tape = fastlstm.LSTM(2, 4, batch_first=True).forward(X, lengths=[6, 2, 5])
    panels = [ax for ax in plot.gates(tape, row=1, labels=SPECIAL_LABELS).axes if ax.images]
    for ax, values in zip(panels, [*tape.gates().values(), tape.cells()], strict=True):
        assert_array_equal(ax.images[0].get_array(), values[1, :2].T)
    assert panels[1].get_ylabel().startswith("forget gate")
    assert [label.get_text() for label in panels[-1].get_xticklabels()] == SPECIAL_LABELS


def test_gradient_flow_plots_step_norms_of_each_result():
    gradients = {}
    for name, layer in zip(SPECIAL_LABELS, [fastlstm.RNN(2, 4), fastlstm.GRU(2, 4)], strict=True):
        y, _, tape = layer.forward(X, return_sequences=False)
        gradients[name] = layer.backward(tape, y)
    (ax,) = plot.gradient_flow(gradients).axes
    for line, grads in zip(ax.lines, gradients.values(), strict=True):
        assert_array_equal(line.get_ydata(), grads.step_norms[0])
    assert ax.get_yscale() == "log"
    assert [text.get_text() for text in ax.get_legend().get_texts()] == SPECIAL_LABELS


def test_training_curves_plots_model_history():
    model = SequenceRegressor(epochs=3).fit(X, [1, 2, 3], validation_data=(X, [1, 2, 3]))
    figure, ax = pyplot.subplots()
    assert plot.training_curves(model, ax=ax) is figure
    assert [list(line.get_ydata()) for line in ax.lines] == list(model.history_.values())


def test_forecast_starts_after_history():
    history, actual, forecast = plot.forecast(np.arange(9), [1, 2], [3, 4], past=3).axes[0].lines
    assert history.get_xydata().tolist() == [[6, 6], [7, 7], [8, 8]]
    assert actual.get_xydata().tolist() == [[9, 3], [10, 4]]
    assert forecast.get_xydata().tolist() == [[9, 1], [10, 2]]


def test_forecast_takes_columns_and_dates_from_pandas():
    frame = pd.DataFrame(X[0], pd.period_range("2020-01", periods=6, freq="M"), SPECIAL_LABELS)
    (ax,) = plot.forecast(frame[:4], frame[SPECIAL_LABELS[0]][4:]).axes
    assert ax.get_ylabel() == SPECIAL_LABELS[0]
    assert_array_equal(ax.lines[0].get_ydata(), X[0, :4, 0])
    assert ax.lines[1].get_xdata()[0] == np.datetime64("2020-05-01")


def test_forecast_sorts_dates_and_falls_back_to_step_numbers():
    predicted = pd.Series([7.0], pd.to_datetime(["2020-01-04"]))
    history = pd.Series([3, 2, 1], ["2020-01-03", "2020-01-02", "2020-01-01"])
    assert list(plot.forecast(history, predicted, past=2).axes[0].lines[0].get_ydata()) == [2, 3]
    history.index = ["01/02/2020", *SPECIAL_LABELS]
    lines = plot.forecast(history, pd.Series([7.0], [3])).axes[0].lines
    assert [list(line.get_xdata()) for line in lines] == [[0, 1, 2], [3]]


def test_invalid_argument_raises_with_its_name():
    with pytest.raises(ValueError, match="history has 2 columns"):
        plot.forecast(X[0], [1, 2])
    with pytest.raises(ValueError, match="labels has 1 items"):
        plot.gates(fastlstm.GRU(2, 4).forward(X)[2], labels=["a"])
    with pytest.raises(TypeError, match="expected a fitted model"):
        plot.training_curves(SequenceRegressor())


def test_prediction_intervals_span_quantile_pairs():
    quantiles = [[0, 1, 2, 3, 4], [10, 11, 12, 13, 14]]
    outer, inner = plot.forecast(np.arange(9), [2, 12], quantiles=quantiles).axes[0].collections
    assert set(outer.get_paths()[0].vertices[:, 1]) == {0, 4, 10, 14}
    assert set(inner.get_paths()[0].vertices[:, 1]) == {1, 3, 11, 13}


def test_backtest_plots_each_forecast_at_its_target_time():
    dates = pd.date_range("2020-01-01", periods=30)
    frame = pd.DataFrame({"a": np.arange(30.0), "b": np.arange(30.0) % 3}, dates)
    forecasts, actual = Forecaster(3, epochs=1).fit(frame).backtest(frame, start=20)
    first, second = plot.backtest(forecasts, actual).axes
    assert (first.get_ylabel(), second.get_ylabel()) == ("a", "b")
    actual_line, _, last_step_line = second.lines
    assert_array_equal(actual_line.get_ydata(), frame["b"][20:28])
    assert last_step_line.get_xdata()[0] == dates[22]
    assert last_step_line.get_ydata()[0] == forecasts[3, "b"].iloc[0]


def test_date_column_is_plotted_like_date_index():
    frame = pd.DataFrame({"ds": pd.date_range("2020", periods=30), "y": np.arange(30.0) % 4})
    model = Forecaster(3, quantiles=(0.1, 0.9), epochs=1).fit(frame)
    line_data = []
    for history in (frame, frame.set_index("ds")):
        (ax,) = plot.forecast(
            history, model.predict(history), quantiles=model.predict_quantiles(history)
        ).axes
        lines = [*ax.lines, *plot.backtest(*model.backtest(history)).axes[0].lines]
        line_data.append([line.get_xydata().tolist() for line in lines])
    assert line_data[0] == line_data[1]
