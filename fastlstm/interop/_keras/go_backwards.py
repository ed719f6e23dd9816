"""Implements `go_backwards` by reversing the inputs of a layer that runs forward in time."""

import numpy as np

from fastlstm._core.checks import call_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, State
from fastlstm._core.config import Config


def reverse_time(array: Array, axes: Axes) -> Array:
    return axes.restore_input_layout(axes.to_time_major(array)[::-1])


def zero_second_direction(
    config: Config, axes: Axes, state: object, initial_resets: Array
) -> State | None:
    """Zeroes the second direction's state, or its gradient, where `initial_resets` is true.

    With `go_backwards` that direction starts at step 0 of x, so a reset there discards its state.
    """
    validated_state = call_checks.check_state(config, axes, state)
    if validated_state is None:
        return None
    is_second = np.arange(config.num_layers * config.directions) % config.directions == 1
    is_zeroed = np.logical_and.outer(is_second, initial_resets.reshape(axes.batch_shape))[..., None]
    parts = call_checks.split_state(validated_state)
    return call_checks.join_state([np.where(is_zeroed, 0, part) for part in parts])
