"""With precision="int8", outputs and gradients are within the documented error, on any input."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.fixed_point_problems import (
    BATCH_SIZE,
    CELLS,
    ISAS,
    STEP_COUNT,
    WIDTH,
    convert_to_float32,
    copy_with_precision,
    iterate_isas,
    make_default_problem,
    make_real_problem,
    quantized_problems,
)
from tests.core.ill_conditioned import TRANSFORMS, shift_features_and_bias
from tests.core.real_models import MODELS
from tests.support.assertions import assert_bitwise_equal, compute_rms
from tests.support.platforms import IS_X86
from tests.support.problems import create_random_layer, make_problem

# Relative to the RMS of each array, as docs/quantization.md states
MAX_RELATIVE_ERROR = 5e-2


def assert_error_is_bounded(problem, isas=ISAS):
    """Where float32 itself exceeds the bound, as in a saturated tanh, twice its error applies."""
    expected = problem.train_with_reference()
    float32 = convert_to_float32(problem).train()
    for isa, clone in iterate_isas(problem, isas):
        results = clone.train()
        for name, array in expected.items():
            bound = max(
                MAX_RELATIVE_ERROR * compute_rms(array), 2 * compute_rms(float32[name] - array)
            )
            assert compute_rms(results[name] - array) <= bound, (isa, name)


@CELLS
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_error_is_bounded_on_ill_conditioned_input(cell, transform):
    problem = make_default_problem(cell, "int8")
    TRANSFORMS[transform](problem)
    assert_error_is_bounded(problem)


@CELLS
@pytest.mark.parametrize("feature_count", [1, WIDTH])
@pytest.mark.parametrize("offset", [1, 2, 3, 5, 10, 20, 50, 300, 2000])
def test_error_is_bounded_for_offsets_that_bias_cancels(cell, feature_count, offset):
    problem = make_default_problem(cell, "int8")
    shift_features_and_bias(problem, np.where(np.arange(WIDTH) < feature_count, offset, 0))
    assert_error_is_bounded(problem)


@CELLS
@pytest.mark.parametrize("offset", [2, 4, 6, 10, -30, 1000])
def test_weight_gradient_resolves_variation_of_offset_feature(cell, offset):
    """The offset times the bias gradient dominates this column, and would hide its error."""
    problem = make_default_problem(cell, "int8")
    shift_features_and_bias(problem, np.where(np.arange(WIDTH) == 70, offset, 0))

    def get_centered_gradient(results):
        return results["weight_ih_l0"][:, 70] - offset * results["bias_ih_l0"]

    expected = get_centered_gradient(problem.train_with_reference())
    for isa, clone in iterate_isas(problem):
        error = compute_rms(get_centered_gradient(clone.train()) - expected)
        assert error <= MAX_RELATIVE_ERROR * compute_rms(expected), isa


@settings(max_examples=25)
@given(problem=quantized_problems("int8"), isa=st.sampled_from(ISAS))
def test_error_is_bounded_for_any_options(problem, isa):
    assert_error_is_bounded(problem, [isa])


@pytest.mark.parametrize("input_size", [513, 514, 530, 1061])
def test_error_is_bounded_with_several_k_blocks(input_size):
    layer = create_random_layer("LSTM", input_size, 131, precision="int8")
    problem = make_problem(layer, 5, 23)
    assert_error_is_bounded(problem)
    # The residual pass and the float32 fallback apply to single k-blocks of single tokens.
    problem.x[::2, ::3, -1] *= 100
    problem.x[1, ::5, -1] = problem.x[3, ::2, 0] = 1e5
    assert_error_is_bounded(problem)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_gradients_of_real_models_are_parallel_to_reference(data_directory, model):
    """Trained models amplify the error of each GEMM, to about 10% in Resemblyzer's gradients."""
    problem = make_real_problem(data_directory, model, "int8")
    expected = problem.train_with_reference()
    for isa, clone in iterate_isas(problem):
        results = clone.train()
        for name, array in expected.items():
            norms = np.linalg.norm(results[name]) * np.linalg.norm(array)
            assert np.vdot(results[name], array) / norms > 0.99, (isa, name)


def test_gradient_error_is_unbiased(isa):
    """Rounding errors that were correlated with the gradient would not average out in training."""
    problem = make_problem(create_random_layer("LSTM", WIDTH, WIDTH, precision="int8"), 40, 32)
    results = problem.train()
    for name, array in convert_to_float32(problem).train().items():
        assert abs(np.vdot(results[name], array) / np.vdot(array, array) - 1) < 2e-3, name


def test_isa_without_int8_kernels_uses_next_precision():
    layer = create_random_layer("LSTM", WIDTH, WIDTH, precision="int8")
    ((_, problem),) = iterate_isas(make_problem(layer, STEP_COUNT, BATCH_SIZE), ["generic"])
    results = problem.train()
    fallback_layer = copy_with_precision(problem.layer, "int16" if IS_X86 else None)
    ((_, fallback),) = iterate_isas(replace(problem, layer=fallback_layer), ["generic"])
    assert_bitwise_equal(results, fallback.train())
