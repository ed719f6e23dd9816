"""The router: applies autocast to a call, selects its backend and precision, and copies inputs.

| Call                                         | Backend                                      |
|----------------------------------------------|----------------------------------------------|
| Eager, on the CPU, in float32 or float64     | `native`: the engine                         |
| The same under torch.compile or torch.export | `custom_op`: the engine, as a graph operator |
| Under torch.func or forward mode             | `eager`: a loop of torch operations          |
| Any other                                    | `aten` if it supports the call, else `eager` |

Every entry point calls `prepare_inputs`, and then `run_native` unless that returns a fallback
reason. They differ in their fallback: `run_module` selects another backend, `run_quantized` raises,
and the kernels of `enable` redispatch to ATen.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, is_grad_enabled

from fastlstm.torch import _arguments, _internals
from fastlstm.torch._arguments import TensorState
from fastlstm.torch._backends import aten, custom_op, eager, native
from fastlstm.torch._backends.native import Outputs
from fastlstm.torch._internals import (
    get_fp32_precision,
    is_any_autocast_enabled,
    is_tracing_operations,
    is_transform_active,
)
from fastlstm.torch._layer_spec import LayerSpec
from fastlstm.torch._layouts import Layout, StepTensors
from fastlstm.torch._tensors import DTYPE_NAMES

_PLAIN_TENSOR_TYPES = {Tensor, torch.nn.Parameter}


class InputPolicy(NamedTuple):
    """The rules of `prepare_inputs` that depend on the entry point."""

    # Whether the engine may read a tensor subclass that does not override __torch_dispatch__
    accepts_subclasses: bool
    # Whether the autocast of any device, and not only of the CPU, permits mismatched dtypes
    follows_any_autocast: bool


# A module passes a subclass to ATen, so that its __torch_function__ is called.
MODULE_POLICY = InputPolicy(accepts_subclasses=False, follows_any_autocast=True)
QUANTIZED_POLICY = InputPolicy(accepts_subclasses=True, follows_any_autocast=True)
# __torch_function__ has already run when a call reaches the dispatcher.
DISPATCHER_POLICY = InputPolicy(accepts_subclasses=True, follows_any_autocast=False)


def run_module(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    hx: TensorState | None,
    weights: Sequence[Tensor],
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
) -> Outputs:
    """Runs a call on the fastest backend that supports it. Outputs have the weights' dtype."""
    state = _arguments.parse_state(spec, hx)
    dtype = weights[0].dtype
    if torch.compiler.is_compiling():
        x, state = _apply_autocast(MODULE_POLICY, x, state, dtype) or (x, state)
    else:
        x, state, fallback_reason = prepare_inputs(MODULE_POLICY, x, state, weights, dtype)
        if fallback_reason is None:
            return run_native(spec, layout, x, state, weights, lengths, mask, reset)
    _arguments.validate_dtypes(x, state, dtype)
    return _run_traceable(spec, layout, x, state, weights, lengths, mask, reset)


def run_quantized(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    hx: TensorState | None,
    weights: Sequence[Tensor],
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
) -> Outputs:
    """Like `run_module` for a spec with packed weights, which only the native backend can read."""
    if torch.compiler.is_dynamo_compiling():
        run_uncompiled = torch.compiler.disable(run_quantized)  # type: ignore[no-untyped-call]
        return run_uncompiled(spec, layout, x, hx, weights, lengths, mask, reset)  # type: ignore[no-any-return]
    state = _arguments.parse_state(spec, hx)
    x, state, fallback_reason = prepare_inputs(QUANTIZED_POLICY, x, state, weights, torch.float32)
    if fallback_reason is not None:
        _arguments.validate_dtypes(x, state, torch.float32)
        raise ValueError(
            f"A quantized module runs only eagerly on the CPU, not with {fallback_reason}."
        )
    return run_native(spec, layout, x, state, weights, lengths, mask, reset)


def prepare_inputs(
    policy: InputPolicy,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    dtype: torch.dtype,
) -> tuple[Tensor, Sequence[Tensor], str | None]:
    """Returns x and the state after autocast, and why the native backend cannot run them, or None.

    `dtype` is that of the weights. No shape is read, so symbolic sizes get no guards.
    """
    fallback_reason = _get_fallback_reason(policy, (x, *state, *weights), dtype)
    if fallback_reason is not None and (converted := _apply_autocast(policy, x, state, dtype)):
        x, state = converted
        fallback_reason = _get_fallback_reason(policy, (x, *state, *weights), dtype)
    return x, state, fallback_reason


def run_native(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> Outputs:
    """Runs inputs for which `prepare_inputs` returned no fallback reason."""
    if spec.int16_spec and x.numel() >= spec.min_numel_to_quantize and _is_precision_reduced():
        spec = spec.int16_spec
    selects_steps = not (lengths is None and mask is None and reset is None)
    if not (is_grad_enabled() and _requires_grad(x, state, weights)):
        if selects_steps or spec.uses_random_masks:
            return native.run_inference(spec, layout, x, state, weights, lengths, mask, reset)
        return native.run_forward(spec, layout, x, state, weights)  # Needs no CallInfo.
    if spec.packed_weights:
        return native.run_nondifferentiable(spec, layout, x, state, lengths, mask, reset)
    x, state = _copy_mutable_inputs(layout, x, state, weights, selects_steps)
    return native.run_differentiable(spec, layout, x, state, weights, lengths, mask, reset)


def _run_traceable(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> Outputs:
    """Selects among the backends that consist of PyTorch operators."""
    axes = _arguments.validate_shapes(spec, layout, x, state)
    steps = _arguments.make_step_tensors(layout, axes, lengths, mask, reset)
    state_axes = layout.get_state_axes(axes, spec.sublayer_count)
    state = state or [x.new_zeros(*state_axes, width) for width in spec.state_widths]
    if is_transform_active((x, *state, *weights)):
        return eager.run_layer(spec, layout, x, state, weights, steps)
    is_compiling = torch.compiler.is_compiling()
    if is_compiling and x.is_cpu and x.dtype in DTYPE_NAMES and not torch.onnx.is_in_onnx_export():
        return _run_custom_op(spec, layout, x, state, weights, steps)
    if not aten.supports_call(spec, layout, axes, steps):
        return eager.run_layer(spec, layout, x, state, weights, steps)
    if is_compiling and layout.has_time_axis and not torch.compiler.is_exporting():
        # Dynamo would unroll the time loop and bypass cuDNN. It also skips torch.nn's layers.
        run_uncompiled = torch.compiler.disable(aten.run_layer)  # type: ignore[no-untyped-call]
        return run_uncompiled(spec, layout, axes, x, state, weights, steps.lengths)  # type: ignore[no-any-return]
    return aten.run_layer(spec, layout, axes, x, state, weights, steps.lengths)


def _run_custom_op(
    spec: LayerSpec,
    layout: Layout,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    steps: StepTensors,
) -> Outputs:
    # Testing `min_numel_to_quantize` here would add a guard to a graph with dynamic shapes.
    if spec.int16_spec is not None and _is_precision_reduced_in_graph():
        spec = spec.int16_spec
    requires_grad = torch.is_grad_enabled() and _requires_grad(x, state, weights)
    if requires_grad:
        selects_steps = any(tensor is not None for tensor in steps)
        x, state = _copy_mutable_inputs(layout, x, state, weights, selects_steps)
    return custom_op.run_layer(spec, layout, x, state, weights, steps, requires_grad)


# ---- Eligibility for the native backend


def _get_fallback_reason(
    policy: InputPolicy, tensors: Sequence[Tensor], dtype: torch.dtype
) -> str | None:
    """`tensors` begins with x. The result completes the phrase "cannot run with ..."."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TENSOR_TYPES and not (
            policy.accepts_subclasses and _has_default_dispatch(tensor)
        ):
            return f"a {type(tensor).__name__}"
        if not tensor.is_cpu:
            return f"the device {tensor.device.type}"
        if tensor.dtype is not dtype:
            return "mixed dtypes"
    if tensors[0].layout is not torch.strided or tensors[0].is_nested:
        return "sparse or nested input"
    if dtype not in DTYPE_NAMES:
        return f"the dtype {dtype}"
    if is_tracing_operations():
        return "tracing or a dispatch mode"
    return "torch.func or forward mode" if is_transform_active(tensors) else None


def _has_default_dispatch(value: object) -> bool:
    """Whether `value` is a tensor whose storage holds its values, unlike a wrapper subclass."""
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


# ---- Autocast and reduced precision


def is_cpu_autocast_enabled() -> bool:
    # The first test is several times faster than the second, which parses a device name.
    return is_any_autocast_enabled() and torch.is_autocast_enabled("cpu")


def _apply_autocast(
    policy: InputPolicy, x: Tensor, state: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Sequence[Tensor]] | None:
    """Under autocast, casts x and the state to the weights' `dtype`. None means no change."""
    inputs = (x, *state)
    if not any(_needs_cast(tensor, dtype) for tensor in inputs):
        return None
    if not (
        is_any_autocast_enabled() if policy.follows_any_autocast else is_cpu_autocast_enabled()
    ):
        return None
    x, *state = [tensor.to(dtype) if _needs_cast(tensor, dtype) else tensor for tensor in inputs]
    return x, state


def _needs_cast(value: object, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype != dtype and value.is_floating_point()


def _is_precision_reduced() -> bool:
    """Whether a PyTorch setting permits less than float32 on the CPU, which selects int16."""
    return is_cpu_autocast_enabled() or _is_rnn_precision_reduced()


def _is_precision_reduced_in_graph() -> bool:
    """Dynamo guards on autocast, but can neither trace nor guard on `fp32_precision`."""
    if not torch.compiler.is_dynamo_compiling():
        return _is_precision_reduced()
    return torch.is_autocast_enabled("cpu") or _is_rnn_precision_reduced_with_guard()


def _is_rnn_precision_reduced() -> bool:
    """Reads torch.backends.mkldnn.rnn.fp32_precision, or the parent setting that it inherits."""
    return get_fp32_precision("mkldnn", "rnn") in ("bf16", "tf32")


_is_rnn_precision_reduced_with_guard = _internals.make_guarded_constant(_is_rnn_precision_reduced)


# ---- Inputs that autograd saves


def _requires_grad(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    if weights and weights[0].requires_grad:
        return True
    return any(tensor.requires_grad for tensor in (x, *state, *weights))


def _copy_mutable_inputs(
    layout: Layout,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    selects_steps: bool,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Copies each input that torch.nn would copy, or would not save, for its backward pass.

    Programs may overwrite such an input, even through NumPy, which bypasses autograd's version
    counter. `selects_steps` means that the call has `lengths`, `mask` or `reset`.
    """
    # torch.nn saves the inputs only for the weights' gradients, and autocast saves converted ones.
    has_frozen_matrix = not (weights[0].requires_grad and weights[1].requires_grad)
    copies_all = has_frozen_matrix or is_cpu_autocast_enabled()
    # With torch.nn, the caller packs a ragged batch, which gathers x and permutes the state.
    is_ragged = layout.has_time_axis and selects_steps
    is_gathered = is_ragged and not layout.is_packed
    if copies_all or is_gathered or layout.batch_first or not x.is_contiguous():
        x = x.clone()
    if copies_all or is_ragged:
        state = [part.clone() for part in state]
    return x, state
