"""The FFI calls to the handlers in csrc/jax, and the custom VJP that connects them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from fastlstm._core.checks.call_checks import Axes
from fastlstm._core.config import Config
from fastlstm._core.native import XLA_BACKWARD, XLA_FORWARD, NativeLayer
from fastlstm.jax._sequential import map_sequentially

type Outputs = tuple[jax.Array, jax.Array, jax.Array | None]  # y, h, and c for an LSTM
type ShapeAndDtype = jax.Array | jax.ShapeDtypeStruct

_FORWARD_TARGET = "fastlstm_forward"
_BACKWARD_TARGET = "fastlstm_backward"

jax.ffi.register_ffi_target(_FORWARD_TARGET, XLA_FORWARD, platform="cpu")
jax.ffi.register_ffi_target(_BACKWARD_TARGET, XLA_BACKWARD, platform="cpu")


class StaticArguments(NamedTuple):
    """The arguments of a call that are not traced. They are part of jit's cache key."""

    config: Config
    isa: str
    last_only: bool


class Operands(NamedTuple):
    """The traced arguments of a call, in the order in which the handlers take them."""

    x: jax.Array
    h: jax.Array
    c: jax.Array | None
    lengths: jax.Array | None
    mask: jax.Array | None
    reset: jax.Array | None
    seed: jax.Array | None  # None except in training with random masks
    weights: tuple[jax.Array, ...]


class _Residuals(NamedTuple):
    operands: Operands
    tape: jax.Array
    needs_dx: tuple[()] | None  # A bool would be traced, whereas the pytree structure is static.


def get_batch_axes(static_args: StaticArguments) -> tuple[tuple[int | None, ...], tuple[int, ...]]:
    """Returns the batch axis of each field of Operands (None if it has none) and of each output."""
    x_axis = 0 if static_args.config.batch_first else 1
    operand_axes = (x_axis, 1, 1, 0, x_axis, x_axis, None, None)
    output_axes = (0 if static_args.last_only else x_axis, 1, 1)
    return operand_axes, output_axes


def get_output_shapes(
    static_args: StaticArguments, operands: Operands
) -> tuple[ShapeAndDtype, ShapeAndDtype, ShapeAndDtype | None]:
    config = static_args.config
    axes = Axes.from_shape(config, operands.x.shape)
    leading_shape = axes.batch_shape if static_args.last_only else axes.shape
    y = jax.ShapeDtypeStruct((*leading_shape, config.directions * config.output_size), config.dtype)
    return y, operands.h, operands.c


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_differentiable(static_args: StaticArguments, operands: Operands) -> Outputs:
    # The engine applies random masks only in a call that writes a tape.
    outputs, _ = _call_forward(static_args, operands, writes_tape=operands.seed is not None)
    return outputs


def _call_forward(
    static_args: StaticArguments, operands: Operands, *, writes_tape: bool
) -> tuple[Outputs, jax.Array | None]:
    tape_shape = _get_tape_shape(static_args, operands) if writes_tape else None
    output_shapes = [*get_output_shapes(static_args, operands), tape_shape]
    y, h, c, tape = _call_handler(_FORWARD_TARGET, static_args, output_shapes, operands)
    assert y is not None
    assert h is not None
    return (y, h, c), tape


def _get_tape_shape(static_args: StaticArguments, operands: Operands) -> jax.ShapeDtypeStruct:
    axes = Axes.from_shape(static_args.config, operands.x.shape)
    layer = NativeLayer(static_args.config, static_args.isa)
    length = layer.get_tape_length(axes, training=operands.seed is not None, keeps_x=False)
    return jax.ShapeDtypeStruct((length * operands.x.dtype.itemsize,), np.uint8)


def _run_vjp_forward(static_args: StaticArguments, primals: Operands) -> tuple[Outputs, _Residuals]:
    """With symbolic_zeros=True, each leaf of `primals` is a CustomVJPPrimal."""
    operands = custom_vjp_primal_tree_values(primals)
    outputs, tape = _call_forward(static_args, operands, writes_tape=True)
    assert tape is not None
    needs_dx = () if cast(CustomVJPPrimal, primals.x).perturbed else None
    return outputs, _Residuals(operands, tape, needs_dx)


def _run_vjp_backward(
    static_args: StaticArguments,
    residuals: _Residuals,
    cotangents: Sequence[jax.Array | SymbolicZero | None],
) -> tuple[Operands]:
    operands, tape, needs_dx = residuals
    dy, dh, dc = (None if isinstance(value, SymbolicZero) else value for value in cotangents)
    # The backward handler takes the final state's cotangents in the positions of h and c.
    backward_operands = operands._replace(
        h=jnp.zeros_like(operands.h) if dh is None else dh,
        c=jnp.zeros_like(operands.c) if dc is None and operands.c is not None else dc,
    )
    dx_shape = None if needs_dx is None else operands.x
    gradient_shapes = [dx_shape, operands.h, operands.c, *operands.weights]
    dx, dh, dc, *d_weights = _call_handler(
        _BACKWARD_TARGET, static_args, gradient_shapes, backward_operands, tape, dy
    )
    return (Operands._make([dx, dh, dc, None, None, None, None, tuple(d_weights)]),)


run_differentiable.defvjp(_run_vjp_forward, _run_vjp_backward, symbolic_zeros=True)


def _call_handler(
    target: str,
    static_args: StaticArguments,
    output_shapes: Sequence[ShapeAndDtype | None],
    operands: Operands,
    *extra_arguments: jax.Array | None,
) -> list[jax.Array | None]:
    """None marks an absent argument or output, for which the handler gets an empty buffer."""
    config = static_args.config
    empty = np.empty(0, config.dtype)
    buffers = [empty if shape is None else shape for shape in output_shapes]
    ffi_call = jax.ffi.ffi_call(
        target, [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in buffers]
    )
    attributes = {
        "config": np.array(NativeLayer(config, static_args.isa).encode_config()),
        "isa": static_args.isa,
        "options": np.array([config.batch_first, static_args.last_only], np.uint8),
    }
    nondifferentiable_call: jax.custom_jvp[Sequence[jax.Array]] = jax.custom_jvp(
        map_sequentially(lambda *arrays: list(ffi_call(*arrays, **attributes)))
    )
    nondifferentiable_call.defjvp(_reject_second_derivative)
    arguments = (*operands[:-1], *operands.weights, *extra_arguments)
    outputs = nondifferentiable_call(*(empty if array is None else array for array in arguments))
    outputs, _ = unify_varying_axes((outputs, operands.x))
    return [
        None if shape is None else array
        for shape, array in zip(output_shapes, outputs, strict=True)
    ]


def unify_varying_axes[Tree](tree: Tree) -> Tree:
    """Under shard_map, casts each array to vary over the union of all arrays' varying mesh axes.

    The transpose of that cast sums the gradients of replicated weights over the devices.
    """

    def get_varying_axes(array: jax.Array) -> frozenset[str]:
        return frozenset(jax.typeof(array).manual_axis_type.varying)

    def cast_to_varying(array: jax.Array) -> object:
        return jax.lax.pcast(array, tuple(all_axes - get_varying_axes(array)), to="varying")

    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    all_axes = frozenset().union(*map(get_varying_axes, jax.tree.leaves(tree)))
    unified: Tree = jax.tree.map(cast_to_varying, tree)
    return unified


def _reject_second_derivative(primals: object, tangents: object) -> NoReturn:
    raise TypeError(
        "fastlstm.jax.run has no second derivatives: the derivative order is 2 or higher, "
        "expected 1. Use it under a single jax.grad or jax.vjp."
    )
