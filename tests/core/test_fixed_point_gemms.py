"""Which GEMMs run in int16 or int8, and that their integer sums are exact."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.fixed_point_problems import (
    BATCH_SIZE,
    CELLS,
    PRECISIONS,
    STEP_COUNT,
    WIDTH,
    convert_to_float32,
    create_linear_layer,
    make_default_problem,
)
from tests.support.assertions import assert_array_equal, assert_bitwise_equal, compute_rms
from tests.support.platforms import has_integer_kernels
from tests.support.problems import create_random_layer, make_problem


@pytest.fixture
def integer_isa(isa, precision):
    if not has_integer_kernels(isa, precision):
        pytest.skip(f"{isa} runs {precision} on the float32 kernels")
    return isa


@PRECISIONS
@CELLS
@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0"])
def test_gemms_of_each_weight_matrix_are_quantized(integer_isa, cell, name, precision):
    """The accuracy tests would also pass in float32, so this verifies that `precision` applies."""
    problem = make_default_problem(cell, precision)
    params = problem.layer.params
    (other,) = {"weight_ih_l0", "weight_hh_l0"} - {name}
    params[other] = np.zeros_like(params[other])
    assert compute_rms(problem.infer()["y"] - convert_to_float32(problem).infer()["y"]) > 3e-6

    # With zero input, state and bias, the forward GEMMs are exact, so only backward can differ.
    params["bias_ih_l0"] = params["bias_hh_l0"] = np.zeros_like(params["bias_ih_l0"])
    zero_problem = replace(problem, x=np.zeros_like(problem.x), state=None)
    gradient = "dx" if name == "weight_ih_l0" else "dh"
    assert (
        compute_rms(
            zero_problem.train()[gradient] - convert_to_float32(zero_problem).train()[gradient]
        )
        > 3e-6
    )

    # With zero weights, only the GEMMs of dW have quantization error.
    params[name] = np.zeros_like(params[name])
    assert compute_rms(problem.train()[name] - convert_to_float32(problem).train()[name]) > 1e-5


@PRECISIONS
@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_layer_norm_quantizes_only_backward_pass(integer_isa, cell, precision):
    layer = create_random_layer(cell, WIDTH, WIDTH, layer_norm=True, precision=precision)
    problem = make_problem(layer, STEP_COUNT, BATCH_SIZE)
    assert_bitwise_equal(problem.infer(), convert_to_float32(problem).infer())
    results = problem.train()
    expected = convert_to_float32(problem).train()
    assert_array_equal(results["y"], expected["y"])
    assert compute_rms(results["dx"] - expected["dx"]) > 1e-5 * compute_rms(expected["dx"])


@PRECISIONS
@pytest.mark.parametrize("scale", [1e-30, 1e-13, 1, 1e16, 1e25])
@pytest.mark.parametrize("width", [255, 512])
def test_accumulators_do_not_overflow(isa, scale, width, precision):
    """Parallel vectors maximize the dot product, for both dense and sparse patterns."""
    index = np.arange(width)
    signs = np.where(index % 3, 1.0, -1.0)
    for pattern in (np.ones(width), signs, signs * (index < 8), signs * (index % 128 < 2)):
        matrix = np.outer(pattern, pattern)
        layer = create_linear_layer(matrix, precision)
        for x, dy in ((scale * matrix, -matrix), (-matrix, scale * matrix)):
            y, _, tape = layer.forward(x[None])
            gradients = layer.backward(tape, dy[None])
            # Each of the three GEMM results is a scalar multiple of `matrix`.
            for result, factor in [
                (y[0], x[0, 0]),
                (gradients.x[0], dy[0, 0]),
                (gradients.params["weight_ih_l0"], -scale),
            ]:
                error = result / (factor * (pattern @ pattern)) - matrix
                assert np.abs(error).max() < 1e-3


@settings(max_examples=40)
@given(
    width=st.sampled_from([91, 128, 150, 515]),
    density=st.sampled_from([0.02, 0.1, 0.5, 1]),
    power=st.sampled_from([0.1, 1, 3]),
    mean=st.sampled_from([0, 3]),
    seed=st.integers(0, 2**32 - 1),
)
def test_int8_dot_products_of_parallel_vectors_are_within_rounding_error(
    isa, width, density, power, mean, seed
):
    """Each row of a circulant matrix times itself maximizes the 16-bit sums, for its scale.

    Saturation or overflow of one sum would change the result by more than the bound.
    """
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(width) + mean
    pattern = np.sign(values) * np.abs(values) ** power * (rng.random(width) < density)
    pattern[0] = 1
    pattern *= 0.5 / np.linalg.norm(pattern)  # Too small for the residual pass
    matrix = np.array([np.roll(pattern, shift) for shift in range(width)])
    layer = create_linear_layer(matrix, "int8")
    y, _, tape = layer.forward(matrix[None])
    gradients = layer.backward(tape, matrix.T[None])
    weight_gradient = layer.backward(tape, matrix[None]).params["weight_ih_l0"]
    quantized_y = layer.quantize("int8")(matrix[None])[0]
    for result in (y[0], gradients.x[0], weight_gradient, quantized_y[0]):
        assert np.abs(np.diag(result) / 0.25 - 1).max() < 0.02
