"""The kernels of every ISA against the reference implementation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlstm
from tests.support.assertions import assert_allclose, assert_bitwise_equal
from tests.support.platforms import force_thread_count
from tests.support.problems import assert_matches_reference, create_random_layer, make_problem
from tests.support.strategies import layers, problems

# The VNNI ISAs differ from their base ISAs only in the integer kernels.
FLOAT_ISAS = pytest.mark.parametrize(
    "isa", [name for name in fastlstm.info()["available_isas"] if "vnni" not in name], indirect=True
)


def assert_inference_and_training_match_reference(problem):
    assert_matches_reference(problem, problem.infer())
    assert_matches_reference(problem, problem.train())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("hidden_size", [1, 7, 50, 129])
@pytest.mark.smoke
def test_unaligned_shapes_match_reference(isa, cell, hidden_size, dtype):
    layer = create_random_layer(cell, 13, hidden_size, dtype=dtype)
    for batch_size in (1, 5, 33):
        for step_count in (0, 1, 6):
            assert_inference_and_training_match_reference(
                make_problem(layer, step_count, batch_size)
            )


@FLOAT_ISAS
@settings(max_examples=max(200, settings().max_examples))
@given(data=st.data(), thread_count=st.integers(1, 4))
def test_option_combinations_match_reference(isa, data, thread_count):
    force_thread_count(thread_count)
    assert_inference_and_training_match_reference(data.draw(problems(layers())))


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("LSTM", {"proj_size": 20, "bidirectional": True, "dropout": 0.3}),
        ("LSTM", {"peephole": "diagonal", "cell_clip": 0.8, "gate_clip": 1.5}),
        ("LSTM", {"peephole": "full", "coupled": True, "zoneout": 0.2}),
        ("LSTM", {"layer_norm": True, "recurrent_dropout": 0.2}),
        ("LSTM", {"activations": ["hard_sigmoid", "elu", "softplus"], "gates": "io"}),
        ("GRU", {"reset_after": False, "reverse": True}),
        ("GRU", {"layer_norm": True, "activations": ["softsign", "leaky_relu"]}),
        ("RNN", {"nonlinearity": "relu"}),
        ("RNN", {"nonlinearity": "sigmoid"}),
    ],
)
@pytest.mark.smoke
def test_options_match_reference_in_float32(isa, cell, options):
    layer = create_random_layer(cell, 19, 37, 2, **options)
    problem = make_problem(layer, 6, 7, ["lengths", "mask", "reset"])
    assert_inference_and_training_match_reference(problem)


@pytest.mark.parametrize("direction", [{}, {"reverse": True}, {"bidirectional": True}], ids=str)
@pytest.mark.parametrize(
    ("sizes", "step_count", "batch_size"),
    [
        pytest.param((5, 9, 3), 700, 70, id="several time blocks, time chunks and shards"),
        pytest.param((300, 330, 1), 9, 31, id="several k blocks, one shard"),
        pytest.param((3, 40, 2), 600, 1, id="one long sequence"),
    ],
)
@pytest.mark.slow
def test_blocked_and_sharded_problems_match_reference(sizes, step_count, batch_size, direction):
    layer = create_random_layer("LSTM", *sizes, dtype="float64", **direction)
    problem = make_problem(layer, step_count, batch_size, ["lengths", "mask"])
    training_results = problem.train()
    assert_matches_reference(problem, training_results)
    for thread_count in (1, 2, 5):
        force_thread_count(thread_count)
        assert_bitwise_equal(problem.train(), training_results)
        assert_bitwise_equal(problem.infer(), {name: training_results[name] for name in "yhc"})


def test_silero_matches_stored_outputs(isa, data_directory):
    case = np.load(data_directory / "data" / "silero_vad_case.npz")
    lstm = fastlstm.LSTM(128, 128)
    lstm.load_state_dict({name: case[name] for name in lstm.params})
    assert_allclose(lstm(case["x"])[0], case["y"], rtol=0, atol=2e-5)


def test_dy_none_equals_zeros():
    problem = make_problem(create_random_layer("LSTM", 4, 6, 2), 5, 3)
    problem.dy = np.zeros_like(problem.dy)
    expected = problem.train()
    problem.dy = None
    assert_bitwise_equal(problem.train(), expected)


def test_input_gradient_can_be_skipped():
    problem = make_problem(create_random_layer("GRU", 4, 6, 2, bidirectional=True), 5, 3)
    layer = problem.layer
    tape = layer.forward(problem.x)[2]
    grads = layer.backward(tape, problem.dy, input_gradient=False)
    assert grads.x is None
    assert_bitwise_equal(grads.params, layer.backward(tape, problem.dy).params)
