"""With precision="int16", the error is at most twice that of TF32, on any input."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlstm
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
from tests.core.ill_conditioned import TRANSFORMS, shift_features_and_bias, zero_all_weights
from tests.core.real_models import MODELS
from tests.core.tf32 import round_to_tf32, train_in_tf32
from tests.support.assertions import (
    assert_allclose,
    assert_array_equal,
    assert_bitwise_equal,
    compute_rms,
)
from tests.support.platforms import IS_X86, requires_int16_kernels
from tests.support.problems import create_random_layer, make_problem


def assert_as_accurate_as_tf32(problem, isas=ISAS):
    reference_results = problem.train_with_reference()
    tf32 = train_in_tf32(problem)
    del reference_results["step_norms"]  # Too few elements for a stable error ratio
    for isa, clone in iterate_isas(problem, isas):
        results = clone.train()
        for name, array in reference_results.items():
            error = compute_rms(results[name] - array)
            assert error <= 2 * compute_rms(tf32[name] - array) < np.inf, (isa, name)


def test_tf32_simulation_rounds_to_ten_mantissa_bits():
    values = np.float32([1 + 2**-10, 1 + 2**-12, -1 - 3 * 2**-12, 0]) * np.float32(2.0**-100)
    assert (round_to_tf32(values) * 2.0**100).tolist() == [1 + 2**-10, 1, -1 - 2**-10, 0]


@pytest.mark.skipif(IS_X86, reason="x86 has int16 kernels")
@CELLS
def test_results_equal_float32_without_int16_kernels(isa, cell):
    problem = make_default_problem(cell, "int16")
    assert_bitwise_equal(problem.train(), convert_to_float32(problem).train())


@CELLS
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_error_is_at_most_twice_tf32_error(cell, transform):
    problem = make_default_problem(cell, "int16")
    TRANSFORMS[transform](problem)
    assert_as_accurate_as_tf32(problem)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_error_on_real_models_is_at_most_twice_tf32_error(data_directory, model):
    assert_as_accurate_as_tf32(make_real_problem(data_directory, model, "int16"))


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 64}),
        ("LSTM", {"peephole": "diagonal"}),
        ("GRU", {}),
        ("RNN", {}),
    ],
)
@pytest.mark.parametrize("input_size", [8, WIDTH])  # With 8 features, weight_ih stays float32.
@pytest.mark.parametrize("offsets", [[100], [2000], [-2000], [2000, -300, 1013, 288]])
def test_offsets_cancelled_by_bias_keep_accuracy_of_centered_input(
    cell, options, input_size, offsets
):
    """TF32 itself loses accuracy with the offsets, so the bound is its error without them."""
    layer = create_random_layer(cell, input_size, WIDTH, precision="int16", **options)
    problem = make_problem(layer, STEP_COUNT, BATCH_SIZE)
    centered = problem.train_with_reference()
    tf32 = train_in_tf32(problem)
    del centered["step_norms"]
    shift_features_and_bias(problem, np.pad(offsets, (0, input_size - len(offsets))))
    reference_results = problem.train_with_reference()
    float32 = convert_to_float32(problem).train()
    for isa, clone in iterate_isas(problem):
        results = clone.train()
        for name, array in centered.items():
            tf32_error = (
                compute_rms(tf32[name] - array)
                / compute_rms(array)
                * compute_rms(reference_results[name])
            )
            bound = 2 * max(tf32_error, compute_rms(float32[name] - reference_results[name]))
            assert compute_rms(results[name] - reference_results[name]) <= bound, (isa, name)


@pytest.mark.parametrize(
    ("cell", "options", "recurrent_gain", "step_count"),
    [
        ("LSTM", {}, 1, 100),
        ("LSTM", {}, 1, 200),
        ("LSTM", {"num_layers": 2}, 1, 100),
        ("GRU", {}, 2, 60),
        ("GRU", {"reset_after": False}, 2, 60),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_layer_norm_does_not_amplify_quantization_errors(
    cell, options, recurrent_gain, step_count, seed
):
    """These recurrences are chaotic: TF32's dx has an error of 7% or more, so its bound is weak."""
    layer = getattr(fastlstm, cell)(
        64, 128, layer_norm=True, precision="int16", seed=seed, **options
    )
    layer.params["gain_hh_l0"] = recurrent_gain * layer.params["gain_hh_l0"]
    problem = make_problem(layer, step_count, 4, seed=seed)
    assert_as_accurate_as_tf32(problem)
    results = problem.train()
    float32 = convert_to_float32(problem).train()
    tolerance = 2**-11 * np.sqrt(step_count)  # A random walk of one TF32 rounding error per step
    for name, array in float32.items():
        assert compute_rms(results[name] - array) <= tolerance * compute_rms(array), name


def test_error_with_several_k_blocks_is_at_most_twice_tf32_error():
    layer = create_random_layer("GRU", 530, 101, precision="int16")
    assert_as_accurate_as_tf32(make_problem(layer, 11, 51))


@settings(max_examples=25)
@given(problem=quantized_problems("int16"), isa=st.sampled_from(ISAS))
def test_error_with_any_options_is_at_most_twice_tf32_error(problem, isa):
    assert_as_accurate_as_tf32(problem, [isa])


@CELLS
def test_gradient_of_feature_in_early_steps_is_accurate(cell):
    problem = replace(
        make_default_problem(cell, "int16", step_count=60, extras=["last"]), dstate=None
    )
    params = problem.layer.params
    params["weight_hh_l0"] = params["weight_hh_l0"] / 2
    params["bias_ih_l0"] = params["bias_hh_l0"]  # Removes the forget bias of 1.
    problem.x[3:, :, 0] = 0

    def select_early_gradients(results):
        return results["weight_ih_l0"][:, 0], results["dx"][:3]

    reference_results = problem.train_with_reference()
    tf32 = train_in_tf32(problem)
    assert (
        0
        < compute_rms(reference_results["weight_ih_l0"][:, 0])
        < 1e-6 * compute_rms(reference_results["weight_ih_l0"])
    )
    for isa, clone in iterate_isas(problem):
        for actual, tf32_array, array in zip(
            *map(select_early_gradients, [clone.train(), tf32, reference_results]), strict=True
        ):
            assert compute_rms(actual - array) <= 2 * compute_rms(tf32_array - array), isa


@CELLS
def test_zero_weights_give_float32_outputs_and_zero_dx(isa, cell):
    problem = make_default_problem(cell, "int16")
    zero_all_weights(problem)
    results = problem.train()
    expected = convert_to_float32(problem).train()
    assert_array_equal(results["y"], expected["y"])
    assert not results["dx"].any()
    for name in ("weight_ih_l0", "weight_hh_l0"):
        assert compute_rms(results[name] - expected[name]) < 2e-4 * compute_rms(expected[name])


@requires_int16_kernels
@pytest.mark.parametrize("bias", [0, 8, -40, 1000])
def test_packed_tape_preserves_gate_distance_from_saturation(isa, bias):
    """With weight_hh = 0 the GEMMs are exact, so only the tape format differs from float32."""
    layer = create_random_layer("LSTM", 1, 100, precision="int16")
    layer.params["weight_hh_l0"] = np.zeros((400, 100))
    layer.params["bias_ih_l0"] = layer.params["bias_ih_l0"] + bias
    x = np.random.default_rng(0).uniform(-1, 1, (17, 3, 1))
    packed_tape, float32_tape = (
        variant.forward(x)[2] for variant in (layer, copy_with_precision(layer, None))
    )
    assert np.array_equal(packed_tape.gates()["f"], float32_tape.gates()["f"]) == (bias == 1000)
    for letter, gate in float32_tape.gates().items():
        # Near zero, tanh has the absolute error of its pre-activation.
        distance = 1 - gate**2 if letter == "g" else gate * (1 - gate)
        bound = 2**-11 * distance + 2**-22 * np.abs(gate)
        assert (np.abs(packed_tape.gates()[letter] - gate) <= bound).all(), letter
    assert_allclose(packed_tape.cells(), float32_tape.cells(), rtol=1e-3, atol=1e-4)
