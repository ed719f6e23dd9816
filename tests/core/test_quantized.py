"""The accuracy of layers quantized to int16 and int8 for inference."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlstm
from fastlstm import reference
from tests.core.fixed_point_problems import PRECISIONS
from tests.core.real_models import MODELS, load_real_model
from tests.support.assertions import (
    assert_allclose,
    assert_array_equal,
    compute_rms,
)
from tests.support.frameworks import import_or_skip
from tests.support.platforms import force_thread_count, has_integer_kernels
from tests.support.problems import create_random_layer, make_problem
from tests.support.strategies import layers, problems

# Relative to the RMS of the values, as docs/quantization.md states.
MAX_RELATIVE_ERROR = {"int16": 1e-3, "int8": 5e-2}


def create_rectangular_linear_layer(weight):
    """Returns a layer whose first step computes x @ weight.T."""
    hidden_size, input_size = weight.shape
    layer = fastlstm.RNN(input_size, hidden_size, bias=False, activations=["identity"])
    layer.params["weight_ih_l0"] = weight
    return layer


@PRECISIONS
@settings(max_examples=30)
@given(data=st.data(), thread_count=st.integers(1, 3))
@pytest.mark.smoke
def test_error_is_bounded_for_any_options(isa, precision, data, thread_count):
    force_thread_count(thread_count)
    problem = data.draw(problems(layers(widths=(50, 67), dtype="float32"), step_counts=(0, 1, 3)))
    # A discontinuous activation amplifies quantization error without bound.
    if "thresholded_relu" in repr(problem.layer):
        return
    results = problem.infer(problem.layer.quantize(precision))
    for name, expected in problem.infer_with_reference().items():
        assert compute_rms(results[name] - expected) <= MAX_RELATIVE_ERROR[precision] * compute_rms(
            expected
        ), name


@PRECISIONS
@pytest.mark.parametrize(
    "input_size", [41, 63, 64, 130, 257, 513, pytest.param(1100, marks=pytest.mark.slow)]
)
@pytest.mark.smoke
def test_gemm_error_is_bounded_for_any_k(isa, precision, input_size):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((37, input_size))
    x = rng.standard_normal((1, 55, input_size))
    quantized = create_rectangular_linear_layer(weight).quantize(precision)
    assert quantized.precisions["weight_ih_l0"] == precision
    expected = x @ quantized.state_dict()["weight_ih_l0"].T
    tolerance = {"int16": 1.2e-4, "int8": 8e-3}[precision]
    assert compute_rms(quantized(x)[0] - expected) < tolerance * compute_rms(expected)


@PRECISIONS
def test_dequantized_weights_run_in_float32_without_integer_kernels(isa, precision):
    layer = create_random_layer("LSTM", 70, 50, 2, bidirectional=True)
    quantized = layer.quantize(precision)
    x = np.random.default_rng(0).standard_normal((4, 7, 70))
    layer.load_state_dict(quantized.state_dict())
    assert np.array_equal(quantized(x)[0], layer(x)[0]) != has_integer_kernels(isa, precision)


@PRECISIONS
@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e-13, 1, 1e16, 1e25])
@pytest.mark.parametrize("input_size", [64, 256, 5000])
def test_accumulators_do_not_overflow_or_saturate(isa, precision, scale, input_size):
    signs = np.where(np.arange(input_size) % 3, 1.0, -1.0)
    pair = np.isin(np.arange(input_size), [1, input_size - 3]) * np.sign(signs)
    weight = np.stack([np.ones(input_size), -np.ones(input_size), signs, pair]) / 4
    # The last row equalizes the column RMS, so smoothing leaves the integers at their extremes.
    quantized = create_rectangular_linear_layer(np.vstack([weight, (1 - pair) / 4])).quantize(
        precision
    )
    assert quantized.precisions["weight_ih_l0"] == precision
    x = scale * weight[None]
    assert_allclose(quantized(x)[0][..., :4], x @ weight.T, rtol=2e-3)


@PRECISIONS
def test_nan_propagates_only_within_its_sequence(isa, precision):
    quantized = create_random_layer("GRU", 70, 50).quantize(precision)
    x = np.ones((3, 4, 70))
    x[:, 0] = 0
    baseline = quantized(x)[0]
    x[1, 2, 68:] = np.inf, np.nan
    corrupted = quantized(x)[0]
    assert np.isfinite(baseline).all()
    assert np.isnan(corrupted[1:, 2]).all()
    assert_array_equal(corrupted[:, [0, 1, 3]], baseline[:, [0, 1, 3]])


@PRECISIONS
@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("feature", [0, 150, 300, 450, 598])  # Each lane of a word, each k block
def test_infinite_input_saturates_gates(isa, precision, cell, feature):
    layer = create_random_layer(cell, 599, 50, 2, bidirectional=True)
    weight = layer.params["weight_ih_l0"].copy()
    weight[::7, feature] = 1e-9  # These are quantized to zero.
    layer.params["weight_ih_l0"] = weight
    quantized = layer.quantize(precision)
    x = np.random.default_rng(0).standard_normal((4, 5, 599))
    baseline = quantized(x)[0]
    layer.load_state_dict(quantized.state_dict())
    for value in (np.inf, -np.inf):
        x[1, 2, feature] = value
        y = quantized(x)[0]
        expected = reference.run(layer, np.clip(x[:, 2], -1e30, 1e30))[0]
        bound = MAX_RELATIVE_ERROR[precision] / 2 * compute_rms(expected)
        assert compute_rms(y[:, 2] - expected) < bound
        assert_array_equal(np.delete(y, 2, 1), np.delete(baseline, 2, 1))
        assert_array_equal(quantized(x[:, 2])[0], y[:, 2])


@PRECISIONS
@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_infinite_state_saturates_gates(isa, precision, value):
    layer = create_random_layer("LSTM", 64, 64)
    quantized = layer.quantize(precision)
    problem = make_problem(layer, 3, 4)
    h = problem.state[0]
    h[0, 2, 5] = value
    results = problem.infer(quantized)
    layer.load_state_dict(quantized.state_dict())
    h[0, 2, 5] = np.sign(value) * 1e30
    for name, expected in problem.infer_with_reference().items():
        bound = MAX_RELATIVE_ERROR[precision] / 2 * compute_rms(expected)
        assert compute_rms(results[name] - expected) < bound, name


@PRECISIONS
def test_output_is_bitwise_identical_streamed_and_for_any_thread_count(isa, precision):
    quantized = create_random_layer("LSTM", 300, 150, 2, proj_size=60).quantize(precision)
    x = np.random.default_rng(0).standard_normal((5, 60, 300))
    force_thread_count(1)
    y = quantized(x)[0]
    force_thread_count(3)
    assert_array_equal(quantized(x)[0], y)
    stream = quantized.stream()
    assert_array_equal([stream.step(x_t) for x_t in x[:, 7]], y[:, 7])


@PRECISIONS
def test_error_is_bounded_for_wide_layer_with_projection(precision):
    layer = fastlstm.LSTM(12, 1200, proj_size=400, seed=0)
    x = np.random.default_rng(0).standard_normal((10, 2, 12))
    y = layer.quantize(precision)(x)[0]
    expected = reference.run(layer, x)[0]
    assert y.shape == (10, 2, 400)
    assert 0 < compute_rms(y - expected) < MAX_RELATIVE_ERROR[precision] * compute_rms(expected)


@PRECISIONS
@pytest.mark.parametrize("factor", [1e-12, 1e-4, 1e-2, 1e2, 1e4, 1e12])
def test_unequal_feature_scales_do_not_promote_precision(isa, precision, factor):
    layer = create_random_layer("LSTM", 64, 64)
    feature_scales = np.where(np.arange(64) < 5, factor, 1)
    layer.params["weight_ih_l0"] = layer.params["weight_ih_l0"] / feature_scales
    x = np.random.default_rng(0).standard_normal((10, 4, 64)) * feature_scales
    quantized = layer.quantize(precision)
    expected = layer(x)[0]
    assert set(quantized.precisions.values()) == {precision}
    assert compute_rms(quantized(x)[0] - expected) < MAX_RELATIVE_ERROR[precision] * compute_rms(
        expected
    )


def create_initialized_layer(cell, input_size, hidden_size, initialization):
    if initialization == "perturbed":
        return create_random_layer(cell, input_size, hidden_size)
    layer = getattr(fastlstm, cell)(input_size, hidden_size, seed=0)
    rng = np.random.default_rng(0)
    if initialization == "uniform":  # as in PyTorch
        bound = hidden_size**-0.5
        layer.params.update(
            {n: rng.uniform(-bound, bound, w.shape) for n, w in layer.params.items()}
        )
    return layer


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("initialization", ["default", "uniform", "perturbed"])
@pytest.mark.parametrize(("input_size", "hidden_size"), [(64, 128), (41, 32), (32, 256), (200, 48)])
def test_error_is_bounded_with_scaler_folded_into_weights(
    cell, initialization, input_size, hidden_size
):
    """A raw feature may be 1013 +- 10, like a pressure, or 288 +- 10, like a temperature."""
    layer = create_initialized_layer(cell, input_size, hidden_size, initialization)
    weight = layer.params["weight_ih_l0"]
    bias = layer.params["bias_ih_l0"]
    standardized = np.random.default_rng(0).standard_normal((10, 4, input_size))
    for precision in MAX_RELATIVE_ERROR:
        assert layer.quantize(precision).precisions["weight_ih_l0"] == precision
    for raw_feature_count, offset in product([1, input_size], [3, 10, 28.8, 101.3, 400, 1e5]):
        is_raw = np.arange(input_size) < raw_feature_count
        mean = np.where(is_raw, 10 * offset, 0)
        deviation = np.where(is_raw, 10, 1)
        folded = weight / deviation
        layer.params.update({"weight_ih_l0": folded, "bias_ih_l0": bias - folded @ mean})
        x = standardized * deviation + mean
        expected = layer(x)[0]
        for precision, error in MAX_RELATIVE_ERROR.items():
            y = layer.quantize(precision)(x)[0]
            error_rms = compute_rms(y - expected)
            assert error_rms < error * compute_rms(expected), (precision, raw_feature_count, offset)


@PRECISIONS
@pytest.mark.parametrize("offset", [100, 2000])
def test_large_feature_offset_promotes_precision(isa, precision, offset):
    layer = create_random_layer("LSTM", 64, 64)
    layer.params["bias_ih_l0"] = (
        layer.params["bias_ih_l0"] - offset * layer.params["weight_ih_l0"][:, 0]
    )
    x = np.random.default_rng(0).standard_normal((10, 4, 64))
    x[..., 0] += offset
    quantized = layer.quantize(precision)
    expected = layer(x)[0]
    assert quantized.precisions["weight_ih_l0"] != precision == quantized.precisions["weight_hh_l0"]
    assert compute_rms(quantized(x)[0] - expected) < MAX_RELATIVE_ERROR[precision] * compute_rms(
        expected
    )


@pytest.mark.parametrize("input_size", [64, 203, 1100])
def test_int8_weights_run_in_int8_on_every_isa_that_has_it(isa, input_size):
    """The error from quantizing x shows the precision of the GEMM."""
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((40, input_size)) / input_size
    x = rng.standard_normal((1, 20, input_size))
    quantized = create_rectangular_linear_layer(weight).quantize("int8")
    expected = x @ quantized.state_dict()["weight_ih_l0"].T
    relative_error = compute_rms(quantized(x)[0] - expected) / compute_rms(expected)
    assert (relative_error > 1e-3) == (isa != "generic")
    assert relative_error < 1e-2


def test_fallback_precision_meets_bound_of_requested_precision():
    """The error estimate in int16 exceeds the bound of int16, but not that of int8."""
    layer = create_random_layer("LSTM", 64, 64)
    weight = layer.params["weight_hh_l0"]
    layer.params["weight_hh_l0"] = weight * 100
    assert layer.quantize("int16").precisions["weight_hh_l0"] == "float32"
    assert layer.quantize("int8").precisions["weight_hh_l0"] == "int16"


@PRECISIONS
def test_input_outlier_does_not_affect_units_with_zero_weight(isa, precision):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((40, 64)) / 8
    x = rng.standard_normal((1, 50, 64))
    weight[20:, 0] = 0
    x[..., 0] = 300
    y = create_rectangular_linear_layer(weight).quantize(precision)(x)[0]
    expected = x @ weight.T
    assert compute_rms((y - expected)[..., 20:]) < MAX_RELATIVE_ERROR[precision] / 2 * compute_rms(
        expected[..., 20:]
    )


@PRECISIONS
@pytest.mark.parametrize("density", [0, 0.5])
def test_zero_rows_and_columns_stay_zero(isa, precision, density):
    rng = np.random.default_rng(0)
    is_kept = np.outer(rng.random(40) < density, rng.random(64) < density)
    weight = rng.standard_normal((40, 64)) * is_kept
    x = rng.standard_normal((1, 5, 64)) * np.where(is_kept.any(0), 1, 1e20)
    quantized = create_rectangular_linear_layer(weight).quantize(precision)
    expected = x @ weight.T
    assert quantized.precisions["weight_ih_l0"] == precision
    assert not quantized.state_dict()["weight_ih_l0"][~is_kept].any()
    assert compute_rms(quantized(x)[0] - expected) <= MAX_RELATIVE_ERROR[precision] * compute_rms(
        expected
    )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_real_models_promote_only_matrix_for_raw_spectra(data_directory, model):
    layer = load_real_model(data_directory, model).layer
    for precision, fallback_precision in [("int8", "int16"), ("int16", "float32")]:
        precisions = layer.quantize(precision).precisions
        promoted = {name: kind for name, kind in precisions.items() if kind != precision}
        assert promoted == ({"weight_ih_l0": fallback_precision} if model == "resemblyzer" else {})


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_real_model_error_is_below_bfloat16_and_onnx_runtime_int8(isa, data_directory, model):
    import_or_skip("onnxruntime")
    accuracy = import_or_skip("benchmarks.accuracy")
    errors = accuracy.compute_rms_errors(load_real_model(data_directory, model))
    assert errors["float32"] <= 2 * errors["PyTorch float32"]
    assert errors["int16"] <= errors["bfloat16"] / 4
    assert errors["int8"] <= errors["ONNX Runtime int8"]


def test_invalid_precision_training_and_nan_weights_are_rejected():
    layer = create_random_layer("LSTM", 3, 4)
    with pytest.raises(ValueError, match="precision is 'int4'"):
        layer.quantize("int4")
    with pytest.raises(TypeError, match="inference only"):
        layer.quantize("int8").forward(np.ones((1, 3)))
    layer.params["weight_hh_l0"] = np.full((16, 4), np.nan)
    with pytest.raises(ValueError, match="weight_hh_l0 holds nan"):
        layer.quantize("int16")
