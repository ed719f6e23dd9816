"""Reset flags as time-major arrays, and their conversion to reversed time."""

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, StepSelection


def get_reset_mask(steps: StepSelection, axes: Axes) -> Array:
    """Returns booleans of shape (steps, batch). Resets beyond `steps.lengths` are cleared."""
    resets = False if steps.reset is None else axes.to_time_major(steps.reset)
    return steps.get_length_mask(axes) & resets


def reverse_resets(resets: Array) -> Array:
    """Returns the flags of the same sequence boundaries in reversed time.

    A flag marks the boundary before its step, so the reversed flags are shifted by one step.
    """
    return np.concatenate([np.zeros_like(resets[:1]), resets[:0:-1]])
