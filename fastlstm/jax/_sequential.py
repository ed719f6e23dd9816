"""A vmap rule that calls a handler in a loop, and supports a sharded mapped axis."""

from collections.abc import Callable, Sequence

import jax
from jax.sharding import PartitionSpec

type Handler = Callable[..., Sequence[jax.Array]]


def map_sequentially(call: Handler) -> Handler:
    """Like ffi_call's vmap_method="sequential", which rejects an axis with explicit sharding."""
    vmappable_call = jax.custom_batching.custom_vmap(call)

    @vmappable_call.def_vmap
    def run_loop(
        axis_size: int, is_mapped: Sequence[bool], *arrays: jax.Array
    ) -> tuple[list[jax.Array], list[bool]]:
        mapped_arrays = {index: array for index, array in enumerate(arrays) if is_mapped[index]}
        sharding = jax.typeof(next(iter(mapped_arrays.values()))).sharding
        partition = sharding.spec[0]

        def run_iteration(slices: dict[int, jax.Array]) -> list[jax.Array]:
            arguments = (slices.get(index, array) for index, array in enumerate(arrays))
            return list(vmappable_call(*arguments))

        if partition is None:
            outputs = jax.lax.map(run_iteration, mapped_arrays)
        else:
            replicated = jax.reshard(mapped_arrays, sharding.update(spec=PartitionSpec()))
            outputs = jax.lax.map(run_iteration, replicated)
            outputs = jax.reshard(outputs, sharding.update(spec=PartitionSpec(partition)))
        return outputs, [True] * len(outputs)

    return vmappable_call
