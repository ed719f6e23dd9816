"""Results are bitwise identical for any batch size, thread count and calling method."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.assertions import assert_array_equal, assert_bitwise_equal
from tests.support.platforms import force_thread_count
from tests.support.problems import create_random_layer, make_problem
from tests.support.strategies import layers, problems


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("sizes", [(10, 20), (200, 150)])
def test_sequence_output_does_not_depend_on_batch(isa, cell, sizes, thread_count):
    layer = create_random_layer(cell, *sizes, 2, bidirectional=True)
    x = np.random.default_rng(0).standard_normal((9, 33, sizes[0]))
    expected = layer(x[:, 1])[0]
    force_thread_count(thread_count)
    for batch_size in (2, 7, 33):
        assert_array_equal(layer(x[:, :batch_size])[0][:, 1], expected)


@given(
    problem=problems(
        layers(dtype="float32", widths=(5, 50, 140)), batch_sizes=(1, 7, 70), step_counts=(3, 12)
    ),
    thread_count=st.integers(2, 9),
)
def test_results_do_not_depend_on_thread_count(problem, thread_count):
    force_thread_count(1)
    inference_results = problem.infer()
    training_results = problem.train()
    force_thread_count(thread_count)
    assert_bitwise_equal(problem.infer(), inference_results)
    assert_bitwise_equal(problem.train(), training_results)


@given(problems(layers(dtype="float32", random=False)))
def test_training_forward_matches_inference(problem):
    inference_results = problem.infer()
    training_results = problem.train()
    assert_bitwise_equal(
        {name: training_results[name] for name in inference_results}, inference_results
    )


def test_padded_sequence_matches_unbatched_call(isa):
    problem = make_problem(
        create_random_layer("LSTM", 6, 30, 2, bidirectional=True), 20, 12, ["lengths"]
    )
    y, (h, c) = problem.layer(problem.x, **problem.keywords)
    for batch_index, length in enumerate(problem.keywords["lengths"]):
        expected_y, (expected_h, expected_c) = problem.layer(problem.x[:length, batch_index])
        assert_array_equal(y[:length, batch_index], expected_y)
        assert_array_equal([h[:, batch_index], c[:, batch_index]], [expected_h, expected_c])
        assert not y[length:, batch_index].any()


@pytest.mark.parametrize("batch_size", [1, 5, 60])
@pytest.mark.parametrize("precision", [None, "int16", "int8"])
def test_first_call_with_new_weights_matches_later_calls(isa, batch_size, precision):
    problem = make_problem(create_random_layer("LSTM", 70, 50, precision=precision), 1, batch_size)
    assert_bitwise_equal(problem.train(), problem.train())
