"""A JAX primitive for a layer's call, whose batching rule merges the vmap axis into the batch.

Without it, vmap would map the forward and backward handlers separately. Each sequence would then
run in its own call, and get its own weight gradients.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from fastlstm.jax import _calls, _sharding
from fastlstm.jax._calls import Operands, Outputs, StaticArguments


class _OperandsTreeDef(Protocol):
    """The PyTreeDef of an Operands, which records the fields that are None."""

    def unflatten(self, leaves: Sequence[object], /) -> Operands: ...


class _AxisData(Protocol):
    """JAX's private description of the axis that vmap maps."""

    @property
    def size(self) -> int: ...


_PRIMITIVE = Primitive("fastlstm_run_on_cpu")
_PRIMITIVE.multiple_results = True


@partial(jax.jit, static_argnums=0)
def run_primitive(static_args: StaticArguments, operands: Operands) -> Outputs:
    if operands.x.ndim == 2:  # An unbatched sequence runs as a time-major batch of size 1.
        static_args = static_args._replace(config=replace(static_args.config, batch_first=False))
        unbatched = {name: getattr(operands, name) for name in ("x", "h", "c", "mask", "reset")}
        batched = jax.tree.map(lambda array: array[:, None], unbatched)
        outputs = run_primitive(static_args, operands._replace(**batched))
        unbatched_outputs: Outputs = jax.tree.map(lambda array: array[..., 0, :], outputs)
        return unbatched_outputs
    return _sharding.run_on_mesh(_bind_primitive, static_args, operands)


def _bind_primitive(static_args: StaticArguments, operands: Operands) -> Outputs:
    leaves, treedef = jax.tree.flatten(_calls.unify_varying_axes(operands))
    y, h, *c = _PRIMITIVE.bind(*leaves, static_args=static_args, treedef=treedef)
    return y, h, c[0] if c else None


def _compute_outputs(
    *leaves: jax.Array, static_args: StaticArguments, treedef: _OperandsTreeDef
) -> list[jax.Array]:
    return jax.tree.leaves(_calls.run_differentiable(static_args, treedef.unflatten(leaves)))


def _compute_abstract_outputs(
    *leaves: ShapedArray, static_args: StaticArguments, treedef: _OperandsTreeDef
) -> list[ShapedArray]:
    outputs = jax.tree.leaves(_calls.get_output_shapes(static_args, treedef.unflatten(leaves)))
    x = leaves[0]
    replicated = x.sharding.update(spec=PartitionSpec())
    return [
        x.update(shape=output.shape, sharding=replicated, weak_type=False) for output in outputs
    ]


def _compute_jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | ad.Zero],
    static_args: StaticArguments,
    treedef: _OperandsTreeDef,
) -> tuple[object, ...]:
    """Closes over the primals with zero tangents, so the custom VJP sees them as unperturbed."""
    perturbed_indices = [
        index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero
    ]

    def compute_from_perturbed(*values: jax.Array) -> list[jax.Array]:
        perturbed = dict(zip(perturbed_indices, values, strict=True))
        leaves = (perturbed.get(index, primal) for index, primal in enumerate(primals))
        return _compute_outputs(*leaves, static_args=static_args, treedef=treedef)

    return jax.jvp(
        compute_from_perturbed,
        [primals[index] for index in perturbed_indices],
        [tangents[index] for index in perturbed_indices],
    )


def _compute_batched_outputs(
    axis_data: _AxisData,
    leaves: Sequence[jax.Array],
    mapped_axes: Sequence[int | None],
    static_args: StaticArguments,
    treedef: _OperandsTreeDef,
) -> tuple[list[jax.Array], Sequence[int | None]]:
    """The batching rule. Returns the outputs, and the mapped axis of each."""
    if all(axis is None for axis in mapped_axes):
        outputs = _PRIMITIVE.bind(*leaves, static_args=static_args, treedef=treedef)
        return outputs, [None] * len(outputs)
    operands = treedef.unflatten(leaves)
    operand_mapped_axes = treedef.unflatten(mapped_axes)
    # A batch has exactly one set of weights, and random masks depend on the batch index.
    if operands.seed is not None or any(axis is not None for axis in operand_mapped_axes.weights):
        compute_example = partial(_compute_outputs, static_args=static_args, treedef=treedef)
        outputs = jax.vmap(compute_example, tuple(mapped_axes))(*leaves)
        return outputs, [0] * len(outputs)

    operand_axes, output_axes = _calls.get_batch_axes(static_args)
    merge_axis = partial(_merge_into_batch_axis, axis_data.size)
    merged = Operands._make(
        map(merge_axis, operands, operand_mapped_axes, operand_axes, strict=True)
    )
    outputs = jax.tree.leaves(run_primitive(static_args, merged))
    output_axes = output_axes[: len(outputs)]
    batch_size = merged.h.shape[1] // max(axis_data.size, 1)
    return [
        output.reshape(*output.shape[:axis], axis_data.size, batch_size, *output.shape[axis + 1 :])
        for output, axis in zip(outputs, output_axes, strict=True)
    ], output_axes


def _merge_into_batch_axis(
    mapped_size: int, array: jax.Array | None, mapped_axis: int | None, batch_axis: int | None
) -> jax.Array | None:
    if array is None or batch_axis is None:
        return array
    if mapped_axis is None:
        array = jnp.broadcast_to(array, (mapped_size, *array.shape))
        mapped_axis = 0
    array = jnp.moveaxis(array, mapped_axis, batch_axis)
    return jax.lax.collapse(array, batch_axis, batch_axis + 2)


_PRIMITIVE.def_impl(_compute_outputs)
_PRIMITIVE.def_abstract_eval(_compute_abstract_outputs)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_compute_outputs), platform="cpu")
ad.primitive_jvps[_PRIMITIVE] = _compute_jvp
batching.fancy_primitive_batchers[_PRIMITIVE] = _compute_batched_outputs
