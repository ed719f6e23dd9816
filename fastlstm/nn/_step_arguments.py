"""The `lengths`, `mask` and `reset` arguments that a Sequential passes to its recurrent members."""

from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from fastlstm._core.checks import array_checks, call_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes
from fastlstm._core.time_reversal import get_reset_mask, reverse_resets


class StepArguments(TypedDict):
    lengths: ArrayLike | None
    mask: ArrayLike | None
    reset: ArrayLike | None


def zero_masked_steps(
    x: ArrayLike, steps: StepArguments, *, has_features: bool, batch_first: bool
) -> tuple[Array, Array | None]:
    """Returns a copy of `x` that is zero at masked and padded steps, and the validated mask.

    `has_features` is False if `x` holds token indices, and so has no feature axis.
    """
    array = array_checks.as_real_array("x", x)
    leading_shape = array.shape[:-1] if has_features else array.shape
    if len(leading_shape) not in (1, 2):
        raise ValueError(
            f"x has shape {array.shape}, expected {1 + has_features} axes for one sequence or "
            f"{2 + has_features} for a batch."
        )
    if len(leading_shape) == 1:
        axes = Axes(leading_shape[0], batch_size=1, is_batched=False, batch_first=False)
    else:
        step_count, batch_size = leading_shape[::-1] if batch_first else leading_shape
        axes = Axes(step_count, batch_size, is_batched=True, batch_first=batch_first)
    selection = call_checks.check_steps(axes, steps["lengths"], steps["mask"], None)
    active = axes.restore_input_layout(selection.get_active_mask(axes))
    return np.where(active[..., None] if has_features else active, array, 0), selection.mask


def reverse_steps(
    axes: Axes, caller_steps: StepArguments, combined_steps: StepArguments
) -> tuple[StepArguments, StepArguments]:
    """Returns both sets of arguments for the members after one whose output is time-reversed.

    `combined_steps` is `caller_steps` with the masks of `Layer.steps_kept`. Only the caller's
    arguments are reversed: those masks keep their order within each sequence's active steps.
    """
    if all(value is None for value in caller_steps.values()):
        return caller_steps, combined_steps
    selection = call_checks.check_steps(axes, **caller_steps)
    active = selection.get_active_mask(axes)
    resets = get_reset_mask(selection, axes)
    # A reset at step 0 refers to the initial state, so it stays at step 0.
    resets = np.concatenate([resets[:1], reverse_resets(resets)[1:]])
    combined_active = call_checks.check_steps(axes, **combined_steps).get_active_mask(axes)
    combined_mask = np.zeros_like(active)
    combined_mask.T[active[::-1].T] = combined_active.T[active.T]
    reversed_steps: StepArguments = {
        "lengths": None,
        "mask": axes.restore_input_layout(active[::-1]),
        "reset": axes.restore_input_layout(resets),
    }
    return reversed_steps, {**reversed_steps, "mask": axes.restore_input_layout(combined_mask)}
