"""The native backend: the engine's forward and backward pass on tensors, in eager autograd."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, from_numpy
from torch.nn import Parameter

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import ALL_STEPS, Axes, StepSelection
from fastlstm._core.native import ArrayFormat, NativeWeights, OptionalState, Recording
from fastlstm.torch._arguments import make_step_arrays, validate_shapes
from fastlstm.torch._backends import eager
from fastlstm.torch._internals import has_storage, is_graph_retained, is_transform_active
from fastlstm.torch._layer_spec import LayerSpec
from fastlstm.torch._layouts import Layout, StepTensors
from fastlstm.torch._tensors import as_contiguous, as_contiguous_features

# y, then h, then c for an LSTM. For a cell, y is unspecified and may be None.
type Outputs = Sequence[Tensor]


class CallInfo(NamedTuple):
    """The non-differentiable arguments of a call."""

    spec: LayerSpec
    layout: Layout
    axes: Axes
    steps: StepSelection
    seed: int | None  # None unless `spec.uses_random_masks`


class AutogradContext(Protocol):
    """The members of PyTorch's `ctx` that the backends use."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def run_inference(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> Outputs:
    call = _make_call_info(spec, layout, x, lengths, mask, reset)
    # The engine applies random masks only in a call that writes a tape.
    tape = allocate_tape(spec, call.axes, call.steps, x.dtype) if spec.uses_random_masks else None
    return run_forward(spec, layout, x, state, weights, call.steps, call.seed, tape)


def run_differentiable(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> Outputs:
    call = _make_call_info(spec, layout, x, lengths, mask, reset)
    return _apply_recurrent_function(call, x, *state, *weights)


def run_nondifferentiable(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    state: Sequence[Tensor],
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> Outputs:
    """Runs packed weights on inputs that require gradients. The backward pass raises."""
    with torch.no_grad():
        outputs = run_inference(spec, layout, x, state, (), lengths, mask, reset)
    return _RaiseOnBackward.apply(outputs, x, *state)  # type: ignore[no-any-return]


def draw_seed() -> Tensor:
    """Draws from PyTorch's generator, so that manual_seed and checkpoints reproduce the masks."""
    return torch.randint(2**62, (), device="cpu")


def allocate_tape(
    spec: LayerSpec, axes: Axes, steps: StepSelection, dtype: torch.dtype, keeps_x: bool = True
) -> Array:
    layer = spec.native_layers[dtype]
    return layer.allocate_tape(axes, steps, training=spec.uses_random_masks, keeps_x=keeps_x)


def run_forward(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    steps: StepSelection = ALL_STEPS,
    seed: int | None = None,
    tape: Array | None = None,
    tape_keeps_x: bool = True,
) -> Outputs:
    """An empty `state` means zeros."""
    dtype = x.dtype
    array_format = layout.array_formats[dtype]
    native_weights = spec.packed_weights or _bind_weights(spec, weights, dtype, array_format)
    native_x = layout.to_native(x)
    native_state = _as_native_state(state)
    try:
        if tape is None:
            y, final_state = native_weights.infer(
                native_x, native_state, steps, array_format=array_format
            )
        else:
            recording = Recording(tape, (), *steps, seed=seed, x=None if tape_keeps_x else native_x)
            y, final_state = native_weights.forward(
                native_x, native_state, recording, array_format=array_format
            )
    except ValueError:
        validate_shapes(spec, layout, x, state)  # Raises with the caller's names and shapes.
        raise
    if y is not None:
        y = layout.from_native(y)
    return (y, *final_state) if isinstance(final_state, tuple) else (y, final_state)


def run_backward(
    call: CallInfo,
    weights: Sequence[Tensor],
    tape: Tensor | Array,
    d_outputs: Sequence[Tensor | None],
    needs_input_gradient: bool,
    x: Tensor | None = None,
) -> tuple[Tensor | None, Sequence[Tensor], list[Tensor]]:
    """Returns the gradients of x, the state and the weights. None in `d_outputs` means zeros.

    `tape` has the dtype of the weights. `x` is required if `tape` holds no copy of it.
    """
    spec, layout, axes, steps, seed = call
    dtype = weights[0].dtype
    dy = d_outputs[0]
    input_shape = layout.get_native_input_shape(axes, spec.config.input_size)
    native_x = None if x is None else as_contiguous_features(x)
    recording = Recording(tape, input_shape, *steps, seed=seed, x=native_x)
    array_format = layout.array_formats[dtype]
    dx, d_state, d_weights, _ = _bind_weights(spec, weights, dtype, array_format).backward(
        recording,
        None if dy is None else layout.to_native(dy),
        _as_native_state(d_outputs[1:]),
        input_gradient=needs_input_gradient,
        array_format=array_format,
    )
    if dx is not None:
        dx = layout.from_native(dx)
    return dx, d_state if isinstance(d_state, tuple) else (d_state,), d_weights


def needs_eager_backward(d_outputs: Sequence[Tensor | None]) -> bool:
    """Whether the current backward pass is itself being differentiated or batched."""
    if torch.is_grad_enabled() or is_transform_active(d_outputs):
        return True
    for d_output in d_outputs:  # noqa: SIM110  A generator would cost more than the checks.
        if d_output is not None and not has_storage(d_output):
            return True
    return False


def run_eager_backward(
    call: CallInfo, inputs: Sequence[Tensor], d_outputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Returns the gradients of `inputs`, (x, *state, *weights), with the engine's random masks."""
    steps = StepTensors(*(None if array is None else from_numpy(array) for array in call.steps))
    weight_count = len(call.spec.weight_names)

    def recompute_outputs(x: Tensor, *state_and_weights: Tensor) -> list[Tensor]:
        state = state_and_weights[:-weight_count]
        weights = state_and_weights[-weight_count:]
        return eager.run_layer(call.spec, call.layout, x, state, weights, steps, call.seed)

    return eager.compute_gradients(recompute_outputs, inputs, d_outputs)


def _make_call_info(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> CallInfo:
    axes = layout.get_axes(spec.config, x)
    steps = ALL_STEPS
    if not (lengths is None and mask is None and reset is None):
        steps = make_step_arrays(layout, axes, lengths, mask, reset)
    seed = int(draw_seed()) if spec.uses_random_masks else None
    return CallInfo(spec, layout, axes, steps, seed)


def _bind_weights(
    spec: LayerSpec, weights: Sequence[Tensor], dtype: torch.dtype, array_format: ArrayFormat
) -> NativeWeights:
    """Binds the tensors for one call, so that the engine reads their current values."""
    torch.get_num_threads()  # On a new thread, this passes PyTorch's thread count to OpenMP.
    # An ordinary Parameter skips the slower test for a null data pointer in `as_contiguous`: at
    # offset 0, the extension detects that itself.
    tensors = [
        weight
        if type(weight) is Parameter
        and weight.is_contiguous()
        and not (weight.storage_offset() or weight.is_neg())
        else as_contiguous(weight)
        for weight in weights
    ]
    layer = spec.native_layers[dtype]
    try:
        return layer.bind(tensors, may_change=True, array_format=array_format)
    except ValueError:
        _validate_weights(spec, weights, dtype)
        if all(tensor.data_ptr() for tensor in tensors):
            raise
    # A Parameter is a ZeroTensor, or its storage was freed.
    return layer.bind(list(map(as_contiguous, tensors)), may_change=True, array_format=array_format)


def _validate_weights(spec: LayerSpec, weights: Sequence[Tensor], dtype: torch.dtype) -> None:
    for weight, (name, shape) in zip(weights, spec.weight_shapes.items(), strict=True):
        if (weight.shape, weight.dtype) != (shape, dtype):
            actual = f"{tuple(weight.shape)} of {weight.dtype}"
            raise ValueError(f"{name} is {actual}, expected {shape} of {dtype}.") from None


def _as_native_state(parts: Sequence[Tensor | None]) -> OptionalState[Tensor]:
    """Returns a state or its gradient as contiguous h or (h, c). None means zeros."""
    if not parts:
        return None
    h = None if parts[0] is None else as_contiguous(parts[0])
    if len(parts) == 1:
        return h
    return h, None if parts[1] is None else as_contiguous(parts[1])


class _RecurrentContext(AutogradContext, Protocol):
    call: CallInfo
    tape_reference: weakref.ref[Array]
    tape_keeps_x: bool


class RecurrentFunction(torch.autograd.Function):
    """The autograd node of a call. Its inputs are (call, x, *state, *weights)."""

    @staticmethod
    def forward(
        ctx: _RecurrentContext, call: CallInfo, x: Tensor, *state_and_weights: Tensor
    ) -> Outputs:
        spec, layout, axes, steps, seed = call
        # Autograd saves x, but a copy in the tape is faster for one step or if x needs conversion.
        tape_keeps_x = axes.step_count == 1 or layout.is_packed or x.stride(-1) != 1
        tape = allocate_tape(spec, axes, steps, x.dtype, tape_keeps_x)
        ctx.call = call
        ctx.tape_reference = weakref.ref(tape)
        ctx.tape_keeps_x = tape_keeps_x
        ctx.set_materialize_grads(False)
        # As a saved tensor, the tape is freed by the backward pass and dropped by checkpoints. Its
        # dtype is uint8, so saved-tensor hooks that cast floating-point tensors skip it.
        ctx.save_for_backward(from_numpy(tape.view(np.uint8)), x, *state_and_weights)
        weight_count = len(spec.weight_names)
        state = state_and_weights[:-weight_count]
        weights = state_and_weights[-weight_count:]
        return run_forward(spec, layout, x, state, weights, steps, seed, tape, tape_keeps_x)

    @staticmethod
    def backward(ctx: _RecurrentContext, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # A compiled function has called `backward`.
            return torch.compiler.disable(RecurrentFunction.backward)(ctx, *d_outputs)  # type: ignore[no-any-return, no-untyped-call]
        tape_bytes, x, *state_and_weights = ctx.saved_tensors
        call = ctx.call
        if not is_graph_retained():
            del ctx.call  # Otherwise its masks and indices have the lifetime of the loss.
        if needs_eager_backward(d_outputs):
            return None, *run_eager_backward(call, [x, *state_and_weights], d_outputs)
        # Tensor.view takes about 4% of a cell's training step. It is needed only if a saved-tensor
        # hook or a checkpoint has freed the original array.
        tape = ctx.tape_reference()
        state_count = len(state_and_weights) - len(call.spec.weight_names)  # 0 for a zero state
        dx, d_state, d_weights = run_backward(
            call,
            state_and_weights[state_count:],
            tape_bytes.view(x.dtype) if tape is None else tape,
            d_outputs,
            needs_input_gradient=ctx.needs_input_grad[1],
            x=None if ctx.tape_keeps_x else x,
        )
        return None, dx, *d_state[:state_count], *d_weights


# Bypasses Function.apply, which is slow and only adds support for torch.func. The router sends
# those calls to the eager backend.
_apply_recurrent_function: Callable[..., Outputs] = super(
    torch.autograd.Function, RecurrentFunction
).apply


class _RaiseOnBackward(torch.autograd.Function):
    """Returns `outputs` unchanged. Without it, preceding layers would silently get no gradients."""

    @staticmethod
    def forward(ctx: object, outputs: Outputs, *inputs: Tensor) -> Outputs:
        return tuple(outputs)

    @staticmethod
    def backward(ctx: object, *d_outputs: Tensor) -> NoReturn:
        raise RuntimeError(
            "A quantized module is for inference only, and has no backward pass. Train the float "
            "model."
        )
