"""Runs a layer under Keras's options: transforms its arguments, calls it, and transforms y."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastlstm._core.checks import call_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, StateLike
from fastlstm._core.config import Config
from fastlstm._core.time_reversal import get_reset_mask, reverse_resets
from fastlstm._keras_semantics import array_outputs
from fastlstm._keras_semantics.array_outputs import BackwardFn
from fastlstm._keras_semantics.output_rules import MaskedOutput, select_masked_output
from fastlstm.interop._keras.go_backwards import reverse_time, zero_second_direction
from fastlstm.interop._keras.options import KerasOptions
from fastlstm.nn._step_arguments import StepArguments


class StepMasks(NamedTuple):
    """Booleans of shape (steps, batch), in the time order of the wrapped layer's input."""

    active: Array
    resets: Array
    axes: Axes


# x, the initial state and the keywords for the wrapped layer; the masks, or None if no step can be
# masked; and `KerasTape.initial_resets`. It is a plain tuple because each call creates one.
type PreparedCall = tuple[ArrayLike, StateLike, StepArguments, StepMasks | None, Array | None]


def prepare_call(
    config: Config, options: KerasOptions, x: ArrayLike, state: StateLike, steps: StepArguments
) -> PreparedCall:
    is_masked = steps["lengths"] is not None or steps["mask"] is not None
    if not (is_masked or options.go_backwards):
        return x, state, steps, None, None
    x = call_checks.check_input(config, x)
    axes = Axes.from_shape(config, x.shape)
    selection = call_checks.check_steps(axes, **steps)
    active = selection.get_active_mask(axes)
    resets = get_reset_mask(selection, axes)
    initial_resets = None
    if options.go_backwards:
        has_resets = steps["reset"] is not None
        if has_resets:
            initial_resets = np.asarray(resets[:1].any(0))
            state = zero_second_direction(config, axes, state, initial_resets)
        x = reverse_time(x, axes)
        active = active[::-1]
        resets = reverse_resets(resets)
        steps = {
            "lengths": None,
            "mask": axes.restore_input_layout(active) if is_masked else None,
            "reset": axes.restore_input_layout(resets) if has_resets else None,
        }
    return x, state, steps, StepMasks(active, resets, axes) if is_masked else None, initial_resets


def transform_output(
    config: Config, options: KerasOptions, y: Array, masks: StepMasks | None, return_sequences: bool
) -> tuple[Array | tuple[Array, Array], list[BackwardFn]]:
    """Returns Keras's output and the backward function of each transform. `y` is modified."""
    backward_fns = []
    if masks is not None:
        rule = select_masked_output(
            options.zero_output_for_mask, return_sequences, config.bidirectional
        )
        if not return_sequences or rule is MaskedOutput.REPEAT:
            sources = array_outputs.find_source_steps(masks.active, masks.resets, config.directions)
            if return_sequences:
                backward_fns.append(array_outputs.repeat_outputs(y, sources, masks.axes))
            else:
                backward_fns.append(array_outputs.mask_last_output(y, sources, rule))
    if options.merge_mode == "concat":
        return y, backward_fns
    merged, merge_backward = array_outputs.merge_directions(y, options.merge_mode)
    return merged, [*backward_fns, merge_backward]
