"""Timelines of series whose times are numbers, or that have no times."""

import numpy as np
import pandas as pd

from fastlstm.models._forecasting.times.grids import check_step_count
from fastlstm.models._forecasting.times.timeline import (
    IrregularTimesError,
    Timeline,
    estimate_step,
    find_irregularity,
    find_recurring_gaps,
)

MIN_YEAR = 1500
MAX_YEAR = 2200
MIN_UNIX_TIME = 10**8
_HINT = (
    "Convert them to dates with pandas.to_datetime, or set freq to their step to treat absent "
    "steps as missing values. To treat each row as one step, drop the times."
)


def holds_years_or_unix_times(index: pd.Index) -> bool:
    """Whether the numbers in `index` are times, even without time_column or freq."""
    if index.dtype.kind not in "iuf" or index.empty or index.hasnans:
        return False
    numbers = index.to_numpy()
    are_years = ((numbers >= MIN_YEAR) & (numbers <= MAX_YEAR) & (numbers % 1 == 0)).all()
    return bool(are_years or numbers.min() > MIN_UNIX_TIME)


def may_hold_times(index: pd.Index) -> bool:
    """Plain row numbers are integers without a name."""
    return index.dtype.kind == "f" or (index.dtype.kind in "iu" and index.name is not None)


def infer_numeric_step(times: pd.Index) -> float:
    numbers = np.sort(times.to_numpy())
    step = estimate_step((numbers - numbers[0]).astype(float))
    return round(step) if times.dtype.kind in "iu" else float(f"{step:.12g}")


def build_numeric_timeline(
    name: str, times: pd.Index, step: float, horizon: int, is_strict: bool
) -> Timeline:
    numbers = times.to_numpy()
    order = np.argsort(numbers)
    last_time = numbers[order[-1]]
    positions = -(last_time - numbers[order]).astype(float) / step
    phase = np.median(positions - np.rint(positions))
    check_step_count(name, -positions[0], len(numbers))
    steps = np.rint(positions - phase).astype(int)
    problem = find_irregularity(steps, positions - phase - steps, is_strict)
    if is_strict:
        problem = problem or find_recurring_gaps(steps)
    if problem is not None:
        raise IrregularTimesError(name, f"with freq={step:g}, {problem}", _HINT)

    shift = phase * step
    if times.dtype.kind in "iu" and step % 1 == 0:
        shift, step, last_time = round(shift), int(step), int(last_time)
    elif abs(phase) < 1e-6:  # Rounding errors of floats
        shift = 0
    labels = last_time + shift + step * np.arange(steps[0], steps[-1] + horizon + 1)
    step_indices = np.empty_like(steps)
    step_indices[order] = steps - steps[0]
    return Timeline(pd.Index(labels, name=times.name), step_indices, step)


def build_row_timeline(index: pd.Index, horizon: int) -> Timeline:
    """Each row is one step, in the given order."""
    row_count = len(index)
    if index.dtype.kind in "iuf":
        numbers = index.to_numpy()
        step = np.quantile(np.diff(numbers), 0.5, method="lower") if row_count > 1 else 1
        future_labels = pd.Index(numbers[-1] + step * np.arange(1, horizon + 1), name=index.name)
    else:
        future_labels = pd.RangeIndex(row_count, row_count + horizon)
    return Timeline(index.append(future_labels), np.arange(row_count))
