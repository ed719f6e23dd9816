"""fastlstm.jax.run matches the layers under each JAX transformation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from jax.test_util import check_grads

import fastlstm
from fastlstm.jax import run
from tests.support.assertions import assert_array_equal, assert_bitwise_equal, assert_close
from tests.support.problems import (
    assert_matches_reference,
    create_random_layer,
    make_problem,
    split_state,
)
from tests.support.resident_memory import assert_memory_is_flat
from tests.support.strategies import layers, problems


@pytest.fixture(autouse=True)
def _configure_jax():
    """Enables float64, and skips XLA's optimizations, since compilation dominates the run time."""
    names = ("jax_enable_x64", "jax_disable_most_optimizations")
    previous_values = {name: jax.config.values[name] for name in names}
    for name in names:
        jax.config.update(name, True)
    yield
    for name, value in previous_values.items():
        jax.config.update(name, value)


def train_with_jax(problem):
    """Returns the results of `Problem.train`, without the step norms, with all arrays traced."""
    step_arguments = dict(problem.keywords)
    call = partial(run, problem.layer, return_sequences=step_arguments.pop("return_sequences"))

    @jax.jit
    def run_forward_and_backward(params, x, state, step_arguments, d_outputs):
        outputs, backward = jax.vjp(partial(call, **step_arguments), params, x, state)
        return outputs, backward(d_outputs)

    arguments = dict(problem.layer.params), problem.x, problem.state, step_arguments
    (y, state), (d_params, dx, d_state) = run_forward_and_backward(
        *arguments, (problem.dy, problem.dstate)
    )
    results = {"y": y, "dx": dx, **d_params}
    results |= zip("hc", split_state(state), strict=False)
    results |= zip(["dh", "dc"], split_state(d_state), strict=False)
    return jax.tree.map(np.asarray, results)


def remove_step_norms(results):
    return {name: value for name, value in results.items() if name != "step_norms"}


def assert_trees_close(actual, expected):
    assert_close(*(dict(enumerate(jax.tree.leaves(tree))) for tree in (actual, expected)), 1e-12)


@settings(max_examples=60)
@given(problems(layers(random=False)))
def test_outputs_and_gradients_match_reference(problem):
    assert_matches_reference(
        problem, train_with_jax(problem) | {"step_norms": problem.train()["step_norms"]}
    )


@pytest.mark.parametrize("precision", [None, "int16", "int8"])
def test_float32_and_int16_are_bitwise_identical_to_layer(isa, precision):
    layer = create_random_layer("LSTM", 70, 80, 2, bidirectional=True, precision=precision)
    problem = make_problem(layer, 20, 9, ["lengths"])
    assert_bitwise_equal(train_with_jax(problem), remove_step_norms(problem.train()))


def test_key_enables_training_and_seeds_masks():
    layer = create_random_layer(
        "GRU", 3, 20, 2, dropout=0.3, recurrent_dropout=0.3, zoneout=0.2, dtype="float64"
    )
    params = dict(layer.params)
    x = make_problem(layer, 5, 4).x
    key = jax.random.key(0)
    assert_array_equal(run(layer, params, x)[0], layer(x)[0])
    high_bits, low_bits = jax.random.bits(key, (2,), "uint32").tolist()
    expected = layer.forward(x, seed=high_bits << 32 | low_bits)[0]
    for equivalent_key in (key, jax.random.PRNGKey(0)):
        assert_array_equal(run(layer, params, x, key=equivalent_key)[0], expected)
    assert not np.array_equal(run(layer, params, x, key=jax.random.key(1))[0], expected)
    check_grads(partial(run, layer, key=key), (params, x), 1, modes=["rev"], eps=1e-6)


# The mapped axis of params, x, state, lengths, reset and key
VMAP_AXES = [
    (None, 0, None, 0, 0, None),
    (None, 1, 1, None, None, None),
    (0, None, 0, 0, None, None),
    (None, 0, None, None, 0, 0),
]


@pytest.mark.parametrize(
    ("axes", "batch_size", "batch_first"),
    [
        *[(axes, 2, batch_first) for axes in VMAP_AXES for batch_first in (False, True)],
        # An unbatched sequence has the same layout for either value of batch_first.
        *[(axes, None, index % 2 == 0) for index, axes in enumerate(VMAP_AXES)],
    ],
)
def test_vmap_matches_python_loop(axes, batch_size, batch_first):
    layer = create_random_layer(
        "LSTM", 3, 5, 2, dropout=0.5, batch_first=batch_first, dtype="float64"
    )

    def make_arguments(seed):
        problem = make_problem(layer, 4, batch_size, ["lengths", "reset"], seed)
        params = {name: weight * (1 + seed) for name, weight in layer.params.items()}
        key = None if axes[-1] is None else jax.random.key(seed)
        lengths = problem.keywords["lengths"]
        return params, problem.x, problem.state, lengths, problem.keywords["reset"], key

    def compute_loss(params, x, state, lengths, reset, key):
        options = {"lengths": lengths, "reset": reset, "key": key, "return_sequences": batch_first}
        outputs = run(layer, params, x, state, **options)
        return sum(jnp.sin(array).sum() for array in jax.tree.leaves(outputs))

    def stack_trees(trees, axis):
        if axis is None:
            return trees[0]
        return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis), *trees)

    def compute_total_loss(*arguments):
        return jax.vmap(compute_loss, axes)(*arguments).sum()

    arguments_by_seed = [make_arguments(seed) for seed in range(3)]
    examples = [  # An argument that is not mapped has the same value in each example.
        [arguments_by_seed[0 if axis is None else seed][index] for index, axis in enumerate(axes)]
        for seed in range(3)
    ]
    stacked = list(map(stack_trees, zip(*examples, strict=True), axes, strict=True))
    compute_gradients = jax.value_and_grad(compute_loss)
    losses, gradients = zip(*(compute_gradients(*example) for example in examples), strict=True)
    per_example = jax.vmap(compute_gradients, axes)(*stacked)
    assert_trees_close(per_example, (jnp.stack(losses), stack_trees(gradients, 0)))
    summed = jax.tree.map(lambda *arrays: sum(arrays), *gradients)
    expected = summed if axes[0] is None else stack_trees(gradients, 0)
    assert_trees_close(jax.grad(compute_total_loss)(*stacked), expected)


def test_vmap_over_sequences_lowers_to_one_batched_call():
    layer = fastlstm.GRU(3, 5)
    x = jnp.ones((7, 4, 3), "float32")
    gradient = jax.grad(lambda params: jax.vmap(partial(run, layer, params))(x)[0].sum())
    program = jax.jit(gradient).lower(dict(layer.params)).as_text()
    assert program.count("custom_call @fastlstm") == 2
    assert "while" not in program


@pytest.mark.parametrize("transform", [lambda function: function, jax.checkpoint])
def test_scan_over_chunks_matches_single_call(transform):
    layer = create_random_layer("LSTM", 3, 5, 2, dtype="float64")
    problem = make_problem(layer, 12, 2)

    def run_in_chunks(params, x, state):
        step = transform(lambda state, chunk: run(layer, params, chunk, state)[::-1])
        state, y = jax.lax.scan(step, state, x.reshape(3, 4, 2, 3))
        return y.reshape(12, 2, 5), state

    def compute_outputs_and_gradients(function):
        outputs, backward = jax.vjp(function, dict(layer.params), problem.x, problem.state)
        return outputs, backward((problem.dy, problem.dstate))

    assert_trees_close(
        compute_outputs_and_gradients(run_in_chunks),
        compute_outputs_and_gradients(partial(run, layer)),
    )


def test_vmap_without_mapped_operands_matches_layer():
    layer = fastlstm.GRU(3, 5)
    x = np.ones((4, 2, 3), "float32")
    scaled = jax.vmap(lambda scale: scale * run(layer, layer.params, x)[0])(jnp.arange(2.0))
    assert_array_equal(scaled[1], layer(x)[0])


def test_mutable_array_references_are_read():
    layer = fastlstm.GRU(3, 5)
    x = np.ones((4, 2, 3), "float32")
    params = {name: jax.new_ref(jnp.asarray(weight)) for name, weight in layer.params.items()}
    for function in (partial(run, layer), jax.jit(partial(run, layer))):
        assert_array_equal(function(params, x)[0], layer(x)[0])


def test_run_converts_lists_and_other_dtypes():
    layer = fastlstm.RNN(2, 3)
    x = [[[1, 2]], [[3, 4]]]
    expected = layer(x, mask=[[1], [0]])[0]
    for x_variant in (x, np.array(x), jnp.array(x, "bfloat16")):
        y = run(layer.config, layer.params, x_variant, mask=[[1], [0]])[0]
        assert y.dtype == "float32"
        assert_array_equal(y, expected)


LAYER = fastlstm.LSTM(3, 5)
PARAMS = dict(LAYER.params)
X = np.ones((4, 2, 3), "float32")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layer": LAYER.quantize("int8")}, "layer is a Quantized"),
        ({"params": list(PARAMS.values())}, "params is a list"),
        ({"params": {"params": PARAMS}}, "names in params do not match"),
        (
            {"params": PARAMS | {"weight_hh_l0": np.ones((5, 20))}},
            r"weight_hh_l0 has shape \(5, 20",
        ),
        ({"x": X[..., :2]}, "x has shape"),
        ({"x": jnp.asarray(X) * 1j}, "expected real numbers"),
        ({"state": jnp.ones((1, 2, 5))}, r"expected the pair \(h, c\)"),
        ({"state": (jnp.ones((2, 5)), None)}, "h in state has shape"),
        ({"lengths": jnp.array([5, 1])}, "lengths holds 5"),
        ({"mask": jnp.ones((2, 4), bool)}, "mask has shape"),
        ({"reset": jnp.full((4, 2), 2)}, "reset holds 2"),
    ],
)
def test_invalid_argument_raises(overrides, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(**{"layer": LAYER, "params": PARAMS, "x": X} | overrides)


@pytest.mark.parametrize("lengths", [[5, 1], [-1, 1], [1.5, 1], [2**32 + 1, 1]])
def test_traced_lengths_are_validated_at_run_time(lengths):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="lengths must be integers"):
        jax.block_until_ready(
            jax.jit(lambda lengths: run(LAYER, PARAMS, X, lengths=lengths))(np.array(lengths))
        )


def test_forward_mode_second_derivative_and_disabled_x64_raise():
    def compute_loss(x):
        return run(LAYER, PARAMS, x)[0].sum()

    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(compute_loss, [X], [X])
    with pytest.raises(TypeError, match="no second derivatives"):
        jax.grad(lambda x: jax.grad(compute_loss)(x).sum())(X)
    jax.config.update("jax_enable_x64", False)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        run(fastlstm.LSTM(3, 5, dtype="float64"), PARAMS, X)


@pytest.mark.parametrize("calls_backward", [False, True])
def test_repeated_calls_do_not_leak_memory(calls_backward):
    layer = fastlstm.LSTM(8, 32)
    x = jnp.ones((20, 16, 8), "float32")
    forward = jax.jit(lambda params: jax.vjp(lambda params: run(layer, params, x)[0].sum(), params))
    backward = jax.jit(lambda y, pullback: pullback(y))

    def run_step():
        result = forward(dict(layer.params))
        jax.block_until_ready(backward(*result) if calls_backward else result)

    assert_memory_is_flat(run_step)
