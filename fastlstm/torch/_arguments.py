"""Validates the arguments of a call, with operations that Dynamo and torch.func can trace."""

from collections.abc import Callable, Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fastlstm._core.checks import array_checks, call_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, StepSelection
from fastlstm._core.config import Shape
from fastlstm.torch import _internals
from fastlstm.torch._layer_spec import LayerSpec
from fastlstm.torch._layouts import Layout, StepTensors

type TensorState = Tensor | Sequence[Tensor]  # h, or (h, c)
type FinalState = Tensor | tuple[Tensor, Tensor]

_STATE_NAMES = ("h in hx", "c in hx")


def parse_state(spec: LayerSpec, hx: TensorState | None) -> Sequence[Tensor]:
    """Returns (h,) or (h, c), or () for the zero state."""
    if hx is None:
        return ()
    if len(spec.state_widths) == 1:
        if not isinstance(hx, Tensor):
            raise _make_type_error(_STATE_NAMES[0], hx)
        return (hx,)
    if not (isinstance(hx, (tuple, list, Tensor)) and len(hx) == 2):
        length_text = f" of length {len(hx)}" if isinstance(hx, (tuple, list, Tensor)) else ""
        raise TypeError(f"hx is a {type(hx).__name__}{length_text}, expected the pair (h, c).")
    return hx[0], hx[1]


def get_final_state(outputs: Sequence[Tensor]) -> FinalState:
    """Returns h or (h, c) from a backend's outputs, which begin with y."""
    return (outputs[1], outputs[2]) if len(outputs) == 3 else outputs[1]


def validate_dtypes(x: object, state: Sequence[object], dtype: torch.dtype) -> None:
    for name, value in zip(("input", *_STATE_NAMES), (x, *state), strict=False):
        if not isinstance(value, Tensor):
            raise _make_type_error(name, value)
        if value.dtype != dtype:
            raise ValueError(
                f"{name} has dtype {value.dtype}, expected {dtype} like the weights. "
                f"Convert it with .to({dtype})."
            )


def validate_shapes(spec: LayerSpec, layout: Layout, x: Tensor, state: Sequence[Tensor]) -> Axes:
    axes = layout.get_axes(spec.config, x)
    state_axes = layout.get_state_axes(axes, spec.sublayer_count)
    for name, part, width in zip(_STATE_NAMES, state, spec.state_widths, strict=False):
        if part.shape != (*state_axes, width):
            axis_names = ["layers * directions"] if layout.has_time_axis else []
            axis_names += ["batch", "hidden"] if axes.is_batched else ["hidden"]
            is_batch_first = axes.is_batched and (layout.batch_first or axes.batch_first)
            hint = " batch_first does not apply to the state." if is_batch_first else ""
            raise ValueError(
                f"{name} has shape {tuple(part.shape)}, expected "
                f"({', '.join(axis_names)}) = {(*state_axes, width)}.{hint}"
            )
    return axes


def make_step_arrays(
    layout: Layout,
    axes: Axes,
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> StepSelection:
    """Returns validated copies, so the caller may modify the arguments before the backward pass."""

    def convert_flags(name: str, flags: ArrayLike | None) -> Array | None:
        if flags is None:
            return None
        array = array_checks.as_real_array(name, _move_to_cpu(flags))
        return _canonicalize_flags(name, array, layout, axes)

    return call_checks.check_steps(
        axes, _move_to_cpu(lengths), convert_flags("mask", mask), convert_flags("reset", reset)
    )


def make_step_tensors(
    layout: Layout,
    axes: Axes,
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
    reset: ArrayLike | None,
) -> StepTensors:
    """Validates the shapes, and also the values unless they are abstract, as in tracing or vmap."""
    return StepTensors(
        lengths=None if lengths is None else _make_lengths_tensor(lengths, axes),
        mask=None if mask is None else _make_flags_tensor("mask", mask, layout, axes),
        reset=None if reset is None else _make_flags_tensor("reset", reset, layout, axes),
    )


def _make_lengths_tensor(lengths: ArrayLike, axes: Axes) -> Tensor:
    def validate_lengths(value: object) -> Array:
        return array_checks.validate_indices("lengths", value, axes.step_count, "the steps of x")

    tensor = _make_validated_tensor(lengths, validate_lengths)
    if not axes.is_batched:
        tensor = tensor.reshape(-1)
    _validate_shape("lengths", tensor, (axes.batch_size,), "batch")
    return tensor


def _make_flags_tensor(name: str, flags: ArrayLike, layout: Layout, axes: Axes) -> Tensor:
    tensor = _make_validated_tensor(flags, lambda value: array_checks.as_bool_array(name, value))
    return _canonicalize_flags(name, tensor, layout, axes)


def _make_validated_tensor(value: ArrayLike, validator: Callable[[object], Array]) -> Tensor:
    if not torch.compiler.is_compiling() and _has_concrete_values(value):
        with _internals.disable_functorch():
            array = validator(_move_to_cpu(value))
        if not isinstance(value, Tensor):
            value = array
    return value if isinstance(value, Tensor) else torch.as_tensor(value)


def _canonicalize_flags[Flags: (Tensor, Array)](
    name: str, flags: Flags, layout: Layout, axes: Axes
) -> Flags:
    """Validates the shape of `mask` or `reset`, and returns a view in the canonical layout."""
    if not layout.has_time_axis:
        _validate_shape(name, flags, axes.batch_shape, "batch" if axes.is_batched else "")
        return flags[None]
    if layout.batch_first and axes.is_batched:
        _validate_shape(name, flags, (axes.batch_size, axes.step_count), "batch, steps")
        return flags.swapaxes(0, 1)
    _validate_shape(name, flags, axes.shape, axes.names)
    return flags


def _make_type_error(name: str, value: object) -> TypeError:
    return TypeError(f"{name} is a {type(value).__name__}, expected a tensor.")


def _validate_shape(name: str, value: Tensor | Array, expected: Shape, axis_names: str) -> None:
    if value.shape != expected:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, expected ({axis_names}) = {expected}."
        )


def _has_concrete_values(value: object) -> bool:
    if not isinstance(value, Tensor):
        return True
    is_abstract = value.is_meta or _internals.is_tracing_operations()
    return type(value) is Tensor and _internals.has_storage(value) and not is_abstract


def _move_to_cpu(value: ArrayLike | None) -> ArrayLike | None:
    return value.cpu() if isinstance(value, Tensor) else value
