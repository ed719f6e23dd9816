"""Validates the arguments of a stream's calls, and converts them to the engine's formats."""

from typing import NamedTuple

import numpy as np

from fastlstm._core.checks import array_checks, call_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, State
from fastlstm._core.config import Config


class StreamArguments(NamedTuple):
    x: Array
    rows: Array | None
    out: Array | None


def check_step(
    config: Config, batch_size: int, x: object, rows: object, out: object
) -> StreamArguments:
    batch_indices = check_rows(batch_size, rows)
    active_count = batch_size if batch_indices is None else len(batch_indices)
    array = array_checks.as_real_array("x", x)
    if array.shape == (0,):
        array = array.reshape(0, config.input_size)
    leading_shape = () if array.ndim == 1 and active_count == 1 else (active_count,)
    axis_names = "rows, input_size" if leading_shape else "input_size"
    array_checks.check_shape("x", array, (*leading_shape, config.input_size), axis_names)
    array = array_checks.as_contiguous_features(array, config.dtype)
    return StreamArguments(array, batch_indices, _check_out(config, out, leading_shape))


def check_chunk(
    config: Config, batch_size: int, x: object, rows: object, out: object
) -> tuple[StreamArguments, Axes]:
    batch_indices = check_rows(batch_size, rows)
    active_count = batch_size if batch_indices is None else len(batch_indices)
    array = call_checks.check_input(config, x)
    axes = Axes.from_shape(config, array.shape)
    if axes.batch_size != active_count:
        expected = Axes(
            axes.step_count, active_count, is_batched=True, batch_first=config.batch_first
        )
        shape = (*expected.shape, config.input_size)
        hint = "For one step, use step."
        array_checks.check_shape("x", array, shape, f"{expected.names}, input_size", hint)
    return StreamArguments(array, batch_indices, _check_out(config, out, axes.shape)), axes


def check_state(config: Config, batch_size: int, state: object) -> State | None:
    axes = Axes(1, batch_size, is_batched=True, batch_first=False)
    try:
        return call_checks.check_state(config, axes, state)
    except ValueError as error:
        if batch_size != 1:
            raise
        # A call on one sequence returns its state without a batch axis.
        try:
            unbatched = call_checks.check_state(config, axes._replace(is_batched=False), state)
        except ValueError:
            raise error from None
    assert unbatched is not None
    return call_checks.join_state([part[:, None] for part in call_checks.split_state(unbatched)])


def check_rows(batch_size: int, rows: object) -> Array | None:
    """Returns distinct batch indices, or None for the whole batch."""
    if rows is None:
        return None
    array = array_checks.as_real_array("rows", rows)
    if array.dtype == bool:
        array_checks.check_shape("rows", array, (batch_size,), "batch_size")
        array = np.flatnonzero(array)
    if array.dtype.kind == "f" and array.size:
        raise TypeError(
            "rows holds floats, expected booleans or integer indices. Convert it with "
            ".astype(bool) or .astype(int)."
        )
    if array.ndim > 1:
        raise ValueError(f"rows has shape {array.shape}, expected a 1-D array of indices.")
    indices = array_checks.validate_indices(
        "rows", np.atleast_1d(array), batch_size - 1, "batch_size - 1"
    )
    if len(set(indices.tolist())) < len(indices):
        occurrence_counts = np.bincount(indices)
        raise ValueError(
            f"rows holds {occurrence_counts.argmax()} {occurrence_counts.max()} times, expected "
            "distinct indices."
        )
    return indices


def _check_out(config: Config, out: object, leading_shape: tuple[int, ...]) -> Array | None:
    if out is None:
        return None
    if not isinstance(out, np.ndarray) or out.dtype != config.dtype:
        actual = f"has dtype {out.dtype}" if isinstance(out, np.ndarray) else "is not an array"
        raise TypeError(f"out {actual}, expected a NumPy array of {config.dtype}.")
    array_checks.check_shape("out", out, (*leading_shape, config.output_size), "")
    if not (out.flags.writeable and out.flags.aligned):
        actual = "unaligned" if out.flags.writeable else "read-only"
        raise ValueError(f"out is {actual}, expected a writable, aligned array.")
    return out.view(np.ndarray)
