"""Chooses which steps and columns of a window the network reads, and in which units."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._forecasting.linear_stage import ForecastTask, LinearStage, StructuralFit
from fastlstm.models._forecasting.seasonality import find_short_period
from fastlstm.models._forecasting.structural import StructuralModel

# With fewer values, the errors of the linear forecast are mostly noise.
MIN_RESIDUAL_VALUE_COUNT = 2000
MIN_RECENT_STEPS = 24
RECENT_SEASON_COUNT = 5
RESIDUAL_PATCH_COUNT = 24
DIRECT_PATCH_COUNT = 36  # A network that gives a whole forecast needs a finer resolution.
DRIFT_THRESHOLD = 0.1  # A column drifts if its quarters' means explain more of its variance.
MAX_CONSTANT_SPREAD = 1e-12  # In standard units
MAX_JOINT_TARGET_COUNT = 32
MAX_CORRELATION_LENGTH = 5000
MIN_CROSS_CORRELATION = 0.15  # In excess of 3.5 standard errors


class WindowConfig(NamedTuple):
    """docs/model-files.md explains the fields."""

    window: int
    horizon: int
    recent_steps: int
    patch_size: int
    column_groups: Array
    relative_columns: Array
    min_spreads: Array
    context_bounds: Array
    calendar_cycles: Array
    autocovariance: Array
    linear_weights: Array
    is_residual: bool
    imputes_targets: bool = True


def choose_window_config(task: ForecastTask, stage: LinearStage) -> WindowConfig:
    """ForecastTrainingData then refines `linear_weights` and `context_bounds`."""
    structure = stage.structure
    autocovariance = structure.autocovariance[: structure.window + task.horizon - 1]
    input_columns = np.setdiff1d(np.arange(len(stage.preprocessing.scaling.mean)), task.targets)
    value_count = structure.filled.count_values(task.targets)
    # Where other columns drive a target, they explain more than the linear forecast does.
    is_residual = value_count >= MIN_RESIDUAL_VALUE_COUNT and not len(input_columns)
    recent_steps, patch_size = _choose_patches(task, structure, autocovariance, is_residual)

    longest_targets = [table[:, task.targets] for table in structure.filled.longest]
    is_joint = _has_lagged_cross_correlation(longest_targets, autocovariance, recent_steps)
    target_groups = [task.targets] if is_joint else task.targets[:, None]
    column_groups = np.array([[*targets, *input_columns] for targets in target_groups])
    target_count = len(target_groups[0])

    drifts, min_spreads = _measure_variation(structure.filled.tables, column_groups, recent_steps)
    is_target = np.arange(column_groups.shape[1]) < target_count
    relative_columns = np.flatnonzero(is_target | drifts)
    # The mean of a drifting target would only encode the time, so it is clipped to zero.
    is_zeroed = np.concatenate([drifts[is_target], np.zeros(target_count, bool)])
    return WindowConfig(
        window=structure.window,
        horizon=task.horizon,
        recent_steps=recent_steps,
        patch_size=patch_size,
        column_groups=column_groups,
        relative_columns=relative_columns,
        min_spreads=min_spreads[relative_columns],
        context_bounds=np.where(is_zeroed, 0, [[-np.inf], [np.inf]]),
        calendar_cycles=stage.calendar_cycles,
        autocovariance=autocovariance,
        linear_weights=StructuralModel(autocovariance, structure.window).compute_forecast_weights(),
        is_residual=is_residual,
    )


def _choose_patches(
    task: ForecastTask, structure: StructuralFit, autocovariance: Array, is_residual: bool
) -> tuple[int, int]:
    """Returns the number of recent steps that the network reads, and how many at a time."""
    # With patches of one season, each input of the network keeps its phase.
    patch_size = find_short_period(autocovariance) if is_residual else 0
    preferred_steps = max(
        MIN_RECENT_STEPS,
        2 * task.horizon,
        structure.longest_period + min(structure.longest_period, MIN_RECENT_STEPS),
        RECENT_SEASON_COUNT * patch_size,
    )
    available_steps = min(max(structure.filled.median_length // 2, 1), structure.window)
    recent_steps = task.stated_window or min(preferred_steps, available_steps)
    if not 0 < 2 * patch_size <= recent_steps:
        patch_count = RESIDUAL_PATCH_COUNT if is_residual else DIRECT_PATCH_COUNT
        patch_size = max(round(recent_steps / patch_count), 1)
    return recent_steps - recent_steps % patch_size, patch_size


def _measure_variation(
    tables: list[Array], column_groups: Array, recent_steps: int
) -> tuple[Array, Array]:
    """For each column of a group: whether it drifts, and a low spread of `recent_steps` values."""
    frame = pd.DataFrame(np.concatenate(tables))
    lengths = np.array([len(table) for table in tables])
    series_indices = np.arange(len(tables)).repeat(lengths)
    steps_to_end = lengths.cumsum()[series_indices] - 1 - np.arange(len(frame))

    quarter_indices = 4 * steps_to_end // lengths[series_indices]
    quarter_means = frame.groupby([series_indices, quarter_indices]).mean()
    variances = frame.groupby(series_indices).var(ddof=0).clip(1e-18)
    explained_fractions = (quarter_means.groupby(level=0).var(ddof=0) / variances).median()
    drifts = explained_fractions.to_numpy()[column_groups].mean(0) > DRIFT_THRESHOLD

    # The median over a series ignores outliers, and the low quantile covers small-scale series.
    spreads = frame.groupby([series_indices, steps_to_end // recent_steps]).std(ddof=0)
    median_spreads = spreads[spreads > MAX_CONSTANT_SPREAD].groupby(level=0).median().to_numpy()
    grouped_spreads = pd.DataFrame(np.concatenate(median_spreads[:, column_groups]))
    min_spreads = grouped_spreads.quantile(0.05, interpolation="lower") / 2
    return drifts, min_spreads.fillna(1).to_numpy()


def _has_lagged_cross_correlation(
    tables: list[Array], autocovariance: Array, lag_count: int
) -> bool:
    """Whether the errors of one target predict those of another. If not, each is a group."""
    tables = [table[-MAX_CORRELATION_LENGTH:] for table in tables if len(table) > 2 * lag_count]
    if not tables or not 1 < tables[0].shape[1] <= MAX_JOINT_TARGET_COUNT:
        return False
    model = StructuralModel(autocovariance[:lag_count], lag_count)
    weights = model.compute_forecast_weights()[:, 0]
    errors = np.concatenate(
        [
            table[lag_count:] - sliding_window_view(table[:-1], lag_count, axis=0) @ weights
            for table in tables
        ]
    )
    errors = (errors - errors.mean(0)) / (errors.std(0) + MAX_CONSTANT_SPREAD)
    products = [errors[lag:].T @ errors[:-lag] for lag in range(1, lag_count + 1)]
    correlations = np.abs(products) / len(errors)
    # Unmodelled seasonality increases the autocorrelation equally, so subtract that.
    autocorrelations = np.einsum("lii->li", correlations)[..., None]
    threshold = MIN_CROSS_CORRELATION + 3.5 / np.sqrt(len(errors))
    return bool((correlations - autocorrelations).max() > threshold)
