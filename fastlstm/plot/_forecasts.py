"""Plots of forecasts and backtests."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm.plot import _frames
from fastlstm.plot._figures import create_panels, disable_markup

_MAX_PANEL_COUNT = 12
_COLORS = {"history": "0.25", "actual": "0.65", "forecast": "C3"}


class _Curve(NamedTuple):
    times: Array  # Or a pandas index
    values: Array  # (steps, targets)


def forecast(
    history: ArrayLike,
    predicted: ArrayLike,
    actual: ArrayLike | None = None,
    *,
    quantiles: ArrayLike | None = None,
    past: int = 200,
) -> Figure:
    """Plots the last `past` steps of a series, its forecast and the actual values, per target.

    If all arguments are pandas objects, their dates or numeric indices give the time axis, and the
    forecast's column names select the targets. `quantiles` is the result of `predict_quantiles`,
    and is drawn as prediction intervals.
    """
    past = scalar_checks.validate_integer("past", past, 1, 2**31)
    key_columns = _frames.get_key_columns(predicted)

    def convert_input(name: str, value: object) -> object:
        return _frames.index_by_time(name, _frames.remove_key_columns(name, value, key_columns))

    inputs = {
        name: convert_input(name, value)
        for name, value in {"history": history, "actual": actual, "forecast": predicted}.items()
        if value is not None
    }
    target_names = _get_target_names(inputs["forecast"])
    curves = _create_curves(inputs, target_names)
    horizon, target_count = curves["forecast"].values.shape
    quantile_values = np.empty((horizon, target_count, 0))
    if quantiles is not None:
        quantile_values = _frames.unflatten_columns(
            "quantiles", convert_input("quantiles", quantiles), horizon, target_count
        )
    for name, curve in curves.items():
        if (column_count := curve.values.shape[1]) != target_count:
            raise ValueError(
                f"{name} has {column_count} columns, expected {target_count} as in the forecast."
            )

    figure, panels = _create_target_panels(target_names, target_count)
    for target_index, ax in enumerate(panels):
        _draw_intervals(ax, curves["forecast"].times, quantile_values[:, target_index])
        for name, (times, values) in curves.items():
            start = -past if name == "history" else 0
            (line,) = ax.plot(
                times[start:], values[start:, target_index], label=name, color=_COLORS[name]
            )
            if name != "history":
                line.set_marker(".")
    panels[0].legend()
    figure.autofmt_xdate()
    return figure


def backtest(forecasts: ArrayLike, actual: ArrayLike) -> Figure:
    """Plots the actual values, and their forecasts from 1 step and from `horizon` steps earlier.

    Takes the pair that `Forecaster.backtest` returns for one series, and draws a panel per target.
    """
    wide_forecasts = _frames.pivot_backtest("forecasts", forecasts)
    wide_actual = _frames.pivot_backtest("actual", actual)
    times, horizon, target_names = _get_backtest_axes(wide_forecasts)
    forecast_values = _frames.unflatten_columns("forecasts", wide_forecasts, len(times), horizon)
    actual_values = _frames.unflatten_columns("actual", wide_actual, len(times), horizon)
    figure, panels = _create_target_panels(target_names, forecast_values.shape[2])
    for target_index, ax in enumerate(panels):
        ax.plot(times, actual_values[:, 0, target_index], color="0.25", label="actual")
        for step in sorted({0, horizon - 1}):
            values = forecast_values[: max(len(times) - step, 0), step, target_index]
            ax.plot(times[step:], values, color="C0" if step else "C3", label=f"{step + 1} ahead")
    panels[0].legend()
    figure.autofmt_xdate()
    return figure


def _get_target_names(predicted: object) -> list[Hashable]:
    """Returns [None] if `predicted` has neither column names nor a name."""
    return list(getattr(predicted, "columns", [getattr(predicted, "name", None)]))


def _create_curves(inputs: dict[str, object], target_names: list[Hashable]) -> dict[str, _Curve]:
    """Uses the indices as times if all are dates or all are numeric, and otherwise step numbers."""
    frames = {name: value for name, value in inputs.items() if _frames.is_pandas(value)}
    index_kinds = {frame.index.dtype.kind for frame in frames.values()}
    if len(frames) == len(inputs) and (index_kinds == {"M"} or index_kinds <= set("iuf")):
        if frames["forecast"].index.min() > frames["history"].index.max():
            frames = {name: frame.sort_index() for name, frame in frames.items()}
        return {
            name: _Curve(frame.index, _frames.select_targets(name, frame, target_names))
            for name, frame in frames.items()
        }
    arrays = {
        name: _frames.select_targets(name, value, target_names) for name, value in inputs.items()
    }
    curves = {}
    for name, values in arrays.items():
        first_step = 0 if name == "history" else len(arrays["history"])
        curves[name] = _Curve(first_step + np.arange(len(values)), values)
    return curves


def _get_backtest_axes(forecasts: object) -> tuple[Array, int, list[Hashable]]:
    """Returns the forecast origins, the horizon and the target names of a wide backtest."""
    if _frames.is_pandas(forecasts):
        columns = forecasts.columns
        if columns.names[0] == "step_ahead":
            target_names: list[Hashable] = [None]
            if columns.nlevels > 1:
                target_names = list(forecasts[1].columns)
            return forecasts.index, columns.get_level_values(0).max(), target_names
        problem = f"has the column levels {list(columns.names)!r:.60}, expected 'step_ahead' first"
    elif len(shape := np.asarray(forecasts).shape) >= 2:
        return np.arange(shape[0]), shape[1], [None]
    else:
        problem = f"has shape {shape}, expected at least 2 axes"
    raise ValueError(f"forecasts {problem}. Pass the result of Forecaster.backtest for one series.")


def _draw_intervals(ax: Axes, times: Array, quantile_values: Array) -> None:
    """Fills between the outermost quantiles, then between the next pair, and so on."""
    bounds = np.sort(quantile_values).T
    for index in range(len(bounds) // 2):
        lower, upper = bounds[index], bounds[-1 - index]
        ax.fill_between(times, lower, upper, color=_COLORS["forecast"], alpha=0.2, lw=0)


def _create_target_panels(
    target_names: list[Hashable], target_count: int
) -> tuple[Figure, list[Axes]]:
    if target_count > _MAX_PANEL_COUNT:
        raise ValueError(
            f"The forecast has {target_count} columns, expected at most {_MAX_PANEL_COUNT}."
        )
    figure, panels = create_panels(target_count, panel_height=3.5 if target_count == 1 else 2)
    if target_names != [None]:
        for ax, name in zip(panels, target_names, strict=False):
            disable_markup([ax.set_ylabel(str(name))])
    return figure, panels
