"""Compares sharded calls with unsharded ones. Runs as a subprocess, to set the device count."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fastlstm
from fastlstm.jax import run
from tests.support.assertions import assert_allclose

EXPLICIT_AXIS = AxisType.Explicit
AUTO_AXIS = AxisType.Auto


def make_mesh(axis_types=(EXPLICIT_AXIS, EXPLICIT_AXIS)):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types)


def assert_matches_unsharded(
    function, layer, shape, x_spec, weight_spec=None, mesh=None, sets_mesh=True
):
    """Compares function(params, x) and its gradients. Returns the sharded outputs."""
    mesh = mesh or make_mesh()
    params = dict(layer.params)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)

    def compute_loss(params, x):
        outputs = function(params, x)
        return sum(jnp.sin(array).sum() for array in jax.tree.leaves(outputs)), outputs

    compute_gradients = jax.grad(compute_loss, (0, 1), has_aux=True)
    expected = jax.jit(compute_gradients)(params, x)
    params = jax.device_put(params, NamedSharding(mesh, weight_spec or P()))
    x = jax.device_put(x, NamedSharding(mesh, x_spec))
    with jax.set_mesh(mesh) if sets_mesh else nullcontext():
        actual = jax.jit(compute_gradients)(params, x)
        outputs = function(params, x)
    jax.tree.map(partial(assert_allclose, atol=1e-5), (actual, outputs), (expected, expected[1]))
    return outputs


def check_batch_axis():
    for layer_class, batch_first, return_sequences, sets_mesh in [
        (fastlstm.LSTM, True, True, True),
        (fastlstm.LSTM, False, False, True),
        (fastlstm.GRU, True, False, False),
        (fastlstm.RNN, False, True, False),
    ]:
        layer = layer_class(2, 6, 2, bidirectional=True, batch_first=batch_first, seed=0)
        options = {"lengths": [4, 0, 1, 3], "mask": ~np.eye(4, dtype=bool)}
        function = partial(run, layer, return_sequences=return_sequences, **options)
        x_spec = P("data", None, None) if batch_first else P(None, "data", None)
        y, state = assert_matches_unsharded(function, layer, (4, 4, 2), x_spec, sets_mesh=sets_mesh)
        assert jax.typeof(y).sharding.spec == (x_spec if return_sequences else P("data", None))
        assert jax.typeof(jax.tree.leaves(state)[0]).sharding.spec == P(None, "data", None)


def check_other_axes():
    layer = fastlstm.LSTM(2, 6, batch_first=True, seed=0)
    function = partial(run, layer, return_sequences=False)
    assert_matches_unsharded(function, layer, (4, 6, 2), P())
    assert_matches_unsharded(function, layer, (4, 6, 2), P(("data", "model")))
    assert_matches_unsharded(function, layer, (4, 6, 2), P(None, "data", "model"))
    assert_matches_unsharded(function, layer, (6, 2), P("data"))
    assert_matches_unsharded(function, layer, (4, 6, 2), P("data"), weight_spec=P("model"))
    for axis_types in [(EXPLICIT_AXIS, AUTO_AXIS), (AUTO_AXIS, AUTO_AXIS)]:
        assert_matches_unsharded(function, layer, (4, 6, 2), P("data"), mesh=make_mesh(axis_types))


def check_random_masks():
    layer = fastlstm.GRU(2, 6, batch_first=True, recurrent_dropout=0.5, seed=0)
    assert_matches_unsharded(
        lambda *arrays: run(layer, *arrays, key=jax.random.key(0)), layer, (4, 6, 2), P("data")
    )


def check_transformations():
    layer = fastlstm.LSTM(2, 6, batch_first=True, seed=0)

    def map_sequences(params, x):
        return jax.vmap(partial(run, layer, params))(x)

    def map_weights(params, x):
        def run_scaled(sequence):
            scaled = jax.tree.map(lambda weight: weight * sequence[0, 0], params)
            return run(layer, scaled, sequence)

        return jax.vmap(run_scaled)(x)

    def scan_chunks(params, x):
        step = jax.checkpoint(lambda state, chunk: run(layer, params, chunk, state)[::-1])
        return jax.lax.scan(step, run(layer, params, x[0])[1], x)

    def shard_map_data_axis(params, x):
        if jax.typeof(x).sharding.mesh.empty:
            return run(layer, params, x)[0]
        options = {"in_specs": (P(), P("data")), "out_specs": P("data"), "axis_names": {"data"}}
        return jax.shard_map(lambda *arrays: run(layer, *arrays)[0], **options)(params, x)

    assert_matches_unsharded(map_sequences, layer, (4, 6, 2), P("data"))
    assert_matches_unsharded(map_sequences, layer, (2, 4, 6, 2), P("model", "data"))
    assert_matches_unsharded(map_sequences, layer, (3, 4, 6, 2), P(None, "data"))
    assert_matches_unsharded(map_weights, layer, (4, 6, 2), P("data"))
    assert_matches_unsharded(map_weights, layer, (4, 6, 2), P("data"), sets_mesh=False)
    assert_matches_unsharded(map_sequences, layer, (4, 6, 2), P("data"), sets_mesh=False)
    assert_matches_unsharded(scan_chunks, layer, (3, 4, 6, 2), P(None, "data"))
    assert_matches_unsharded(shard_map_data_axis, layer, (4, 6, 2), P("data"))


def check_per_example_gradients():
    layer = fastlstm.GRU(2, 6, seed=0)
    mesh = make_mesh()
    x = np.random.default_rng(0).standard_normal((4, 6, 2), np.float32)
    gradient = jax.grad(lambda params, sequence: run(layer, params, sequence)[0].sum())
    function = partial(jax.jit(jax.vmap(gradient, (None, 0))), dict(layer.params))
    expected = function(x)
    with jax.set_mesh(mesh):
        actual = function(jax.device_put(x, P("data")))
    jax.tree.map(partial(assert_allclose, atol=1e-5), actual, expected)


def check_shard_map_sums_gradients_over_devices():
    layer = fastlstm.LSTM(3, 5, batch_first=True, seed=0)
    x = np.random.default_rng(0).random((4, 6, 3))

    def compute_loss(params, x):
        return run(layer, params, x)[0].sum()

    compute_sharded_loss = jax.shard_map(
        lambda params, x: jax.lax.psum(compute_loss(params, x), "batch"),
        mesh=Mesh(jax.devices()[:2], ["batch"]),
        in_specs=(P(), P("batch")),
        out_specs=P(),
    )
    actual = jax.grad(compute_sharded_loss, (0, 1))(dict(layer.params), x)
    expected = jax.grad(compute_loss, (0, 1))(dict(layer.params), x)
    jax.tree.map(partial(assert_allclose, atol=1e-5), actual, expected)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_disable_most_optimizations", True)  # Compilation dominates the run time.
    check_batch_axis()
    check_other_axes()
    check_random_masks()
    check_transformations()
    check_per_example_gradients()
    check_shard_map_sums_gradients_over_devices()
