"""Selects additive or multiplicative seasonality. The latter models log-transformed targets."""

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.tables import forward_fill
from fastlstm.models._forecasting.linear_stage import (
    ForecastTask,
    LinearStage,
    extract_segments,
    fit_linear_stage,
)
from fastlstm.models._forecasting.seasonality import find_short_period
from fastlstm.models._forecasting.structural import compute_one_step_errors

MIN_LEVEL_RATIO = 1.2  # Of the highest to the lowest quarter of a typical series
# The log transform must reduce the error by a margin, since it makes a trend exponential.
MAX_ERROR_RATIO = 0.93
MAX_COMPARED_SERIES_COUNT = 64
FLOOR_FRACTION = 0.5  # Of a target's minimum


def fit_best_linear_stage(task: ForecastTask) -> LinearStage:
    additive = fit_linear_stage(task, None)
    targets = [series.table[:, task.targets] for series in task.series]
    log_floors = FLOOR_FRACTION * np.nanmin(np.concatenate(targets), 0)
    structure = additive.structure
    has_season = structure.longest_period or find_short_period(structure.autocovariance)
    if (log_floors <= 0).any() or not has_season:
        return additive

    stride = len(task.series) // MAX_COMPARED_SERIES_COUNT + 1
    sample = task._replace(series=task.series[::stride])
    if _measure_level_ratio(targets[::stride]) < MIN_LEVEL_RATIO:
        return additive
    if stride == 1:
        multiplicative = fit_linear_stage(task, log_floors)
        return multiplicative if _has_lower_error(task, multiplicative, additive) else additive
    if np.isnan(np.concatenate([series.table for series in sample.series])).all(0).any():
        return additive
    is_better = _has_lower_error(
        sample, fit_linear_stage(sample, log_floors), fit_linear_stage(sample, None)
    )
    return fit_linear_stage(task, log_floors) if is_better else additive


def _measure_level_ratio(tables: list[Array]) -> float:
    ratios = []
    for table in tables:
        for column in table.T:
            values = column[~np.isnan(column)]
            if len(values) >= 4:
                means = [quarter.mean() for quarter in np.array_split(values, 4)]
                ratios.append(max(means) / min(means))
    return float(np.median(ratios or [1]))


def _has_lower_error(
    task: ForecastTask, multiplicative: LinearStage, additive: LinearStage
) -> bool:
    """Compares the errors in the units of the series, with equal weight for each segment."""
    errors = [_measure_errors(task, stage) for stage in (multiplicative, additive)]
    if errors[0].shape != errors[1].shape:  # The detected periods led to different segments.
        return bool(errors[0].mean() < MAX_ERROR_RATIO * errors[1].mean())
    multiplicative_share, additive_share = (errors / np.sum(errors, 0).clip(1e-300)).sum(1)
    return bool(multiplicative_share < MAX_ERROR_RATIO * additive_share)


def _measure_errors(task: ForecastTask, stage: LinearStage) -> Array:
    """The mean absolute error one step ahead, in the last three quarters of each segment."""
    structure = stage.structure
    tables = structure.filled.tables
    length = structure.segments.shape[1]
    errors = compute_one_step_errors(structure.segments, structure.autocovariance)
    # A segment does not record its column, so the scales and the values are segmented identically.
    scales = [np.broadcast_to(stage.preprocessing.scaling.scale, table.shape) for table in tables]
    errors *= extract_segments(scales, task.targets, length)[:, 1:]
    if stage.preprocessing.log_floors is not None:
        values = [
            np.nan_to_num(forward_fill(series.table[-len(table) :], [0]))
            for series, table in zip(task.series, tables, strict=True)
        ]
        errors = extract_segments(values, task.targets, length)[:, 1:] * np.expm1(
            -errors.clip(-100)
        )
    return np.asarray(np.abs(errors[:, length // 4 :]).mean(1))
