"""Runs a call on a mesh with explicit axes, whose sharding is part of each array's type."""

from collections.abc import Callable
from functools import partial

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from fastlstm.jax._calls import Operands, Outputs, StaticArguments, get_batch_axes


def run_on_mesh(
    run_layer: Callable[[StaticArguments, Operands], Outputs],
    static_args: StaticArguments,
    operands: Operands,
) -> Outputs:
    """Runs each shard of x's batch axis on its device. Other axes and the weights are replicated.

    The outputs are sharded like x along their batch axis, and replicated along the others.
    """
    mesh = _find_explicit_mesh(operands)
    if mesh is None:
        return run_layer(static_args, operands)
    operand_axes, output_axes = get_batch_axes(static_args)
    x_partition = jax.typeof(operands.x).sharding.spec[operand_axes[0]]
    # Random masks depend on the batch index, which would restart at 0 in each shard, and JAX
    # cannot lower the gradient of a nested shard_map. Both cases run the whole batch per device.
    partition = x_partition if operands.seed is None and not mesh.manual_axes else None

    def make_spec(batch_axis: int | None, partition: object) -> PartitionSpec:
        if batch_axis is None:
            return PartitionSpec()
        return PartitionSpec(*[None] * batch_axis, partition)

    def reshard_tree[Tree](tree: Tree, spec: PartitionSpec) -> Tree:
        # Under vmap, the gradient of reshard fails for an array without a mesh.
        specs = [spec, *(jax.typeof(array).sharding.spec for array in jax.tree.leaves(tree))]
        if not any(map(any, specs)):
            return tree
        resharded: Tree = jax.reshard(tree, NamedSharding(mesh, spec))
        return resharded

    in_specs = [make_spec(axis, partition) for axis in operand_axes]
    run_shards = partial(run_layer, static_args)
    if partition is not None:
        run_shards = jax.shard_map(
            run_shards,
            mesh=mesh,
            in_specs=(Operands._make(in_specs),),
            out_specs=tuple(make_spec(axis, partition) for axis in output_axes),
            axis_names=frozenset(jax.tree.leaves(partition)),
        )
    with jax.sharding.use_abstract_mesh(mesh):
        outputs = run_shards(Operands._make(map(reshard_tree, operands, in_specs, strict=True)))
    y, h, c = outputs
    y_spec, h_spec, c_spec = (make_spec(axis, x_partition) for axis in output_axes)
    return reshard_tree(y, y_spec), reshard_tree(h, h_spec), reshard_tree(c, c_spec)


def _find_explicit_mesh(operands: Operands) -> AbstractMesh | None:
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(operands)]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)
