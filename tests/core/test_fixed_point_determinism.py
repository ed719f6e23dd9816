"""In int16 and int8, results do not depend on the batch, the threads or the microkernel."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.fixed_point_problems import (
    BATCH_SIZE,
    CELLS,
    ISAS,
    PRECISIONS,
    STEP_COUNT,
    WIDTH,
    convert_to_float32,
    iterate_isas,
)
from tests.support.assertions import (
    assert_array_equal,
    assert_bitwise_equal,
)
from tests.support.platforms import force_thread_count
from tests.support.problems import create_random_layer, make_problem
from tests.support.strategies import layers, problems


def add_outliers(problem):
    """Makes some tokens take the residual pass, and others the float32 path for infinities."""
    problem.x[::2, ::3, 0] *= 1e4
    problem.x[1, ::5, 3] = -np.inf


@PRECISIONS
@settings(max_examples=20)
@given(data=st.data(), thread_count=st.integers(2, 7), isa=st.sampled_from(ISAS))
def test_results_are_bitwise_identical_for_any_thread_count(precision, data, thread_count, isa):
    layer_strategy = layers(widths=(40, 96, 140), dtype="float32", precision=precision)
    problem = data.draw(problems(layer_strategy, batch_sizes=(1, 7, 110), step_counts=(3, 9)))
    ((_, clone),) = iterate_isas(problem, [isa])
    force_thread_count(1)
    inference_results = clone.infer()
    training_results = clone.train()
    force_thread_count(thread_count)
    # A new copy packs its weights on these threads too.
    ((_, clone),) = iterate_isas(problem, [isa])
    assert_bitwise_equal(clone.infer(), inference_results)
    assert_bitwise_equal(clone.train(), training_results)


@PRECISIONS
@CELLS
def test_sequence_is_bitwise_identical_unbatched_batched_streamed_and_in_training(
    isa, cell, precision
):
    layer = create_random_layer(cell, 270, WIDTH, 2, precision=precision)
    problem = make_problem(layer, 5, 61)
    add_outliers(problem)
    x = problem.x
    y = layer(x)[0]
    for row in (0, 1):
        assert_array_equal(layer(x[:, row])[0], y[:, row])
        assert_array_equal(layer(x[:1, row])[0], y[:1, row])
        assert_array_equal(layer.forward(x[:, row])[0], y[:, row])
        stream = layer.stream()
        assert_array_equal([stream.step(x_t) for x_t in x[:, row]], y[:, row])
    for batch_size in (2, 4, 7, 49):
        assert_array_equal(layer(x[:, :batch_size])[0], y[:, :batch_size])
    assert_array_equal(layer.forward(x)[0], y)


@pytest.mark.skipif("avx512vnni" not in ISAS, reason="only avx512vnni has the Winograd microkernel")
@settings(max_examples=60)
@given(
    cell=st.sampled_from(["LSTM", "GRU", "RNN"]),
    input_size=st.sampled_from([32, 33, 35, 37, 47, 61, 255, 257, 279, 283, 515]),
    hidden_size=st.sampled_from([33, 47, 48, 49, 64, 65, 81, 97, 113, 131]),
    batch_size=st.sampled_from([3, 4, 5, 6, 9, 11, 24, 49, 53]),
    step_count=st.sampled_from([1, 5, 12]),
    power=st.sampled_from([0, 1, 9]),
)
def test_winograd_microkernel_is_bitwise_identical_to_standard(
    cell, input_size, hidden_size, batch_size, step_count, power
):
    problem = make_problem(
        create_random_layer(cell, input_size, hidden_size, precision="int16"),
        step_count,
        batch_size,
    )
    # At power 0 all integers are equal. At 9 a few use all 15 bits, so pairwise sums need 16.
    problem.x = problem.x**power
    problem.dy = problem.dy**power
    weight = problem.layer.params["weight_ih_l0"]
    problem.layer.params["weight_ih_l0"] = (weight / np.abs(weight).max()) ** power / input_size
    (standard, standard_quantized), (winograd, winograd_quantized) = (
        (clone.train(), clone.infer(clone.layer.quantize("int16")))
        for _, clone in iterate_isas(problem, ["avx512", "avx512vnni"])
    )
    assert_bitwise_equal(winograd, standard)
    assert_bitwise_equal(winograd_quantized, standard_quantized)


@PRECISIONS
@CELLS
@pytest.mark.parametrize(("input_size", "hidden_size"), [(3, 20), (31, 45), (300, 7)])
def test_narrow_layers_are_bitwise_identical_to_float32(
    isa, cell, input_size, hidden_size, precision
):
    problem = make_problem(
        create_random_layer(cell, input_size, hidden_size, precision=precision),
        STEP_COUNT,
        BATCH_SIZE,
    )
    assert_bitwise_equal(problem.train(), convert_to_float32(problem).train())
