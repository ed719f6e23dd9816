"""The custom_op backend: the engine as torch.library operators, for compilation and export.

Eager calls bypass the operators, whose dispatch overhead with autograd exceeds one step of a cell.
Exported programs store the operators' names and schemas, so neither may change.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from fastlstm._core.checks.call_checks import ALL_STEPS, Axes
from fastlstm._core.native import MIN_TOKENS_TO_QUANTIZE, TapeSize
from fastlstm.torch import _internals
from fastlstm.torch._arguments import make_step_arrays
from fastlstm.torch._backends import native
from fastlstm.torch._backends.native import AutogradContext, CallInfo
from fastlstm.torch._layer_spec import LayerSpec, parse_layer_spec
from fastlstm.torch._layouts import PADDED, Layout, StepTensors

# The arguments of `recurrent`
type _OperatorInputs = tuple[
    str,
    Tensor,
    list[Tensor],
    list[Tensor],
    Tensor | None,
    Tensor | None,
    Tensor | None,
    Tensor | None,
    int,
]


class _OperatorContext(AutogradContext, Protocol):
    serialized_spec: str
    has_tape: bool


def run_layer(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    steps: StepTensors,
    requires_grad: bool,
) -> list[Tensor]:
    """Returns y and the final state tensors."""
    seed = native.draw_seed() if spec.uses_random_masks else None
    optional_inputs = [*steps, seed]
    is_exporting = torch.compiler.is_exporting()
    if is_exporting:  # draft_export reports an argument of None as mutated.
        optional_inputs = [
            x.new_empty(0, dtype=torch.int64) if tensor is None else tensor
            for tensor in optional_inputs
        ]
    # An exported program may run on another ISA, and usually has no backward pass.
    writes_tape = requires_grad and not is_exporting
    y, *final_state, _ = recurrent(
        spec.serialized,
        layout.to_canonical(x),
        [layout.state_to_canonical(part) for part in state],
        list(weights),
        *optional_inputs,
        spec.tape_sizes[x.dtype].per_token if writes_tape else 0,
    )
    outputs = [
        layout.from_canonical(y),
        *(layout.state_from_canonical(part) for part in final_state),
    ]
    # The outputs have no aliases, and tracked views would reject detach_(), which torch.nn allows.
    return [_internals.make_untracked_view(output) for output in outputs]


def _parse_call_info(
    serialized_spec: str, input_shape: Sequence[int], seed: Tensor | None, *steps: Tensor | None
) -> CallInfo:
    """`steps` is (lengths, mask, reset). An empty tensor is equivalent to None."""
    seed, lengths, mask, reset = (
        tensor if tensor is not None and tensor.numel() else None for tensor in (seed, *steps)
    )
    spec = parse_layer_spec(serialized_spec)
    axes = Axes.from_shape(spec.config, tuple(input_shape))
    step_arrays = make_step_arrays(PADDED, axes, lengths, mask, reset)
    mask_seed = None
    if spec.uses_random_masks:
        mask_seed = 0 if seed is None else int(seed)
    return CallInfo(spec, PADDED, axes, step_arrays, mask_seed)


@torch.library.custom_op("fastlstm::recurrent", mutates_args=(), device_types="cpu")
def recurrent(
    spec: str,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    frame_size: int,
) -> list[Tensor]:
    """Returns y, the final state tensors and the tape, which is empty if `frame_size` is 0.

    `frame_size` is the tape's element count per token. It depends on the ISA, so passing it as an
    argument prevents a cached graph from being reused with another ISA.
    """
    if _internals.is_forward_mode_active():  # PyTorch would silently return zero tangents.
        raise NotImplementedError(
            "fastlstm::recurrent has no forward-mode derivative. Use the module instead of its "
            "exported program."
        )
    layer_spec, layout, axes, steps, mask_seed = _parse_call_info(
        spec, x.shape, seed, lengths, mask, reset
    )
    for tensor in (x, *state):
        if tensor.dtype != weights[0].dtype:
            name = "input" if tensor is x else "hx"
            raise ValueError(
                f"{name} has dtype {tensor.dtype}, expected {weights[0].dtype} like the weights."
            )
    tape = None
    if frame_size or layer_spec.uses_random_masks:
        # Sized for all steps, because an output's shape must not depend on the values of `lengths`.
        tape = native.allocate_tape(layer_spec, axes, ALL_STEPS, x.dtype)
    # The engine does not write the tape's padding, and an operator must be deterministic.
    tape_output = torch.from_numpy(tape).zero_() if frame_size else x.new_empty(0)
    outputs = native.run_forward(layer_spec, layout, x, state, weights, steps, mask_seed, tape)
    return [*outputs, tape_output]


@recurrent.register_fake
def _make_fake_outputs(
    spec: str,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    frame_size: int,
) -> list[Tensor]:
    layer_spec = parse_layer_spec(spec)
    config = layer_spec.config
    axes = Axes.from_shape(config, x.shape)
    y = x.new_empty(*axes.shape, config.directions * config.output_size)
    tape_length = _compute_tape_length(layer_spec.tape_sizes[x.dtype], axes) if frame_size else 0
    return [y, *(part.new_empty(part.shape) for part in state), x.new_empty(tape_length)]


def _compute_tape_length(size: TapeSize, axes: Axes) -> int:
    """Equals `NativeLayer.get_tape_length`, but accepts symbolic sizes."""
    token_count = axes.step_count * axes.batch_size
    early_token_count: int = torch.sym_min(token_count, MIN_TOKENS_TO_QUANTIZE)  # type: ignore[assignment]
    return (
        size.per_token * token_count
        + size.per_early_token * early_token_count
        + size.per_sequence * axes.batch_size
        + size.fixed
    )


@torch.library.custom_op("fastlstm::recurrent_backward", mutates_args=(), device_types="cpu")
def recurrent_backward(
    spec: str,
    d_outputs: list[Tensor],
    weights: list[Tensor],
    tape: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    input_gradient: bool,
) -> list[Tensor]:
    """Returns the gradients of x (empty unless `input_gradient`), the state and the weights."""
    call = _parse_call_info(spec, d_outputs[0].shape, seed, lengths, mask, reset)
    dx, d_state, d_weights = native.run_backward(call, weights, tape, d_outputs, input_gradient)
    return [tape.new_empty(0) if dx is None else dx, *d_state, *d_weights]


@recurrent_backward.register_fake
def _make_fake_gradients(
    spec: str,
    d_outputs: list[Tensor],
    weights: list[Tensor],
    tape: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    input_gradient: bool,
) -> list[Tensor]:
    dy, *d_final_state = d_outputs
    input_size = parse_layer_spec(spec).config.input_size
    dx = dy.new_empty((*dy.shape[:-1], input_size) if input_gradient else (0,))
    return [dx, *(tensor.new_empty(tensor.shape) for tensor in (*d_final_state, *weights))]


def _save_context(ctx: _OperatorContext, inputs: _OperatorInputs, output: list[Tensor]) -> None:
    serialized_spec, x, state, weights, lengths, mask, reset, seed, frame_size = inputs
    tape = output[-1]
    ctx.serialized_spec = serialized_spec
    ctx.has_tape = bool(frame_size)
    ctx.mark_non_differentiable(tape)
    ctx.save_for_backward(tape, lengths, mask, reset, seed, x, *state, *weights)


def _compute_gradients(ctx: _OperatorContext, d_outputs: list[Tensor]) -> tuple[object, ...]:
    tape, lengths, mask, reset, seed, x, *state_and_weights = ctx.saved_tensors
    spec = parse_layer_spec(ctx.serialized_spec)
    steps = (lengths, mask, reset)
    d_outputs = d_outputs[:-1]  # Excludes the tape.
    state_count = len(spec.state_widths)
    state = state_and_weights[:state_count]
    weights = state_and_weights[state_count:]
    if native.needs_eager_backward(d_outputs):
        call = _parse_call_info(spec.serialized, x.shape, seed, *steps)
        dx, *gradients = native.run_eager_backward(call, [x, *state_and_weights], d_outputs)
    else:
        if not ctx.has_tape:
            frame_size = spec.tape_sizes[x.dtype].per_token
            tape = recurrent(spec.serialized, x, state, weights, *steps, seed, frame_size)[-1]
        needs_input_gradient = ctx.needs_input_grad[1]
        dx, *gradients = recurrent_backward(
            spec.serialized, d_outputs, weights, tape, *steps, seed, needs_input_gradient
        )
        dx = dx if needs_input_gradient else None
    return None, dx, gradients[:state_count], gradients[state_count:], None, None, None, None, None


recurrent.register_autograd(_compute_gradients, setup_context=_save_context)
