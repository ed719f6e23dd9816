"""Applies the output rules and `merge_mode` to NumPy arrays, and returns their backward functions.

Before the first active step the output is zero, as on the TensorFlow and PyTorch back ends.
"""

from collections.abc import Callable

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes
from fastlstm._core.time_reversal import reverse_resets
from fastlstm._keras_semantics.output_rules import MaskedOutput

MERGE_MODES = ("concat", "sum", "ave", "mul", None)

# Maps the gradient of a transform's output to the gradient of its input.
type BackwardFn = Callable[[Array], Array]


def find_source_steps(active: Array, resets: Array, direction_count: int) -> list[Array]:
    """Returns the index of the latest active step since the latest reset, or -1 if there is none.

    `active` and `resets` are (steps, batch). The result has one such array per direction, in the
    processing order of that direction.
    """
    steps = np.arange(len(active))[:, None]
    directions = [(active, resets), (active[::-1], reverse_resets(resets))]
    source_steps = []
    for is_active, is_reset in directions[:direction_count]:
        latest_active = np.maximum.accumulate(np.where(is_active, steps, -1))
        latest_reset = np.maximum.accumulate(np.where(is_reset, steps, 0))
        source_steps.append(np.where(latest_active >= latest_reset, latest_active, -1))
    return source_steps


def repeat_outputs(y: Array, source_steps: list[Array], axes: Axes) -> BackwardFn:
    """Copies the output of its source step, if it has one, to each masked step of `y` in place."""
    width = y.shape[-1] // len(source_steps)

    def view_direction(array: Array, direction: int) -> Array:
        view = axes.to_time_major(array)[..., direction * width : (direction + 1) * width]
        return view[::-1] if direction else view

    index_pairs = []
    for direction, sources in enumerate(source_steps):
        masked_indices = np.nonzero(
            (sources >= 0) & (sources < np.arange(axes.step_count)[:, None])
        )
        _, batch_indices = masked_indices
        source_indices = sources[masked_indices], batch_indices
        outputs = view_direction(y, direction)
        outputs[masked_indices] = outputs[source_indices]
        index_pairs.append((source_indices, masked_indices))

    def backward(dy: Array) -> Array:
        dy = dy.astype(np.result_type(dy, np.float32))
        for direction, (source_indices, masked_indices) in enumerate(index_pairs):
            gradients = view_direction(dy, direction)
            np.add.at(gradients, source_indices, gradients[masked_indices])
        return dy

    return backward


def mask_last_output(y: Array, source_steps: list[Array], rule: MaskedOutput) -> BackwardFn:
    """`y` is the final h of each direction. Zeroes it in place where `rule` gives no output."""
    step_count = len(source_steps[0])
    min_source_step = step_count - 1 if rule is MaskedOutput.ZERO else 0
    by_direction = [np.all(sources[-1:] < min_source_step, axis=0) for sources in source_steps]
    width = y.shape[-1] // len(source_steps)
    is_zeroed = np.stack(by_direction, -1).repeat(width, -1).reshape(y.shape)
    np.copyto(y, 0, where=is_zeroed)
    return lambda dy: np.where(is_zeroed, 0, dy)


def merge_directions(y: Array, mode: str | None) -> tuple[Array | tuple[Array, Array], BackwardFn]:
    """Merges the two halves of the last axis of `y`. `mode` is any merge mode except "concat"."""
    width = y.shape[-1] // 2
    y_forward = y[..., :width]
    y_backward = y[..., width:]
    if mode is None:
        return (y_forward, y_backward), lambda dy: np.concatenate(dy, axis=-1)
    if mode == "mul":
        product = y_forward * y_backward
        return product, lambda dy: np.concatenate([dy * y_backward, dy * y_forward], axis=-1)
    scale = 0.5 if mode == "ave" else 1
    merged = y_forward + y_backward
    if mode == "ave":
        merged *= scale
    return merged, lambda dy: np.concatenate([dy * scale] * 2, axis=-1)
