"""In int16 and int8, NaN and infinity propagate as in float32."""

import copy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from tests.core.fixed_point_problems import (
    BATCH_SIZE,
    CELLS,
    PRECISIONS,
    STEP_COUNT,
    WIDTH,
    convert_to_float32,
    create_linear_layer,
    get_default_layer,
    make_default_problem,
)
from tests.support.assertions import (
    assert_allclose,
    assert_array_equal,
    assert_bitwise_equal,
    compute_rms,
)
from tests.support.platforms import IS_X86
from tests.support.problems import create_random_layer, make_problem, split_state

MAX_RELATIVE_ERROR = {"int16": 5e-4, "int8": 5e-2}


@PRECISIONS
@CELLS
@pytest.mark.parametrize("array_name", ["x", "dy"])
def test_nan_propagates_only_within_its_sequence(isa, cell, array_name, precision):
    problem = make_default_problem(cell, precision)
    baseline = problem.train()
    getattr(problem, array_name)[4, 2, -2:] = np.inf, np.nan
    corrupted = problem.train()
    if array_name == "x":
        assert np.isnan(corrupted["y"][4:, 2]).all()
        assert_array_equal(corrupted["y"][:4], baseline["y"][:4])
    assert np.isnan(corrupted["dx"][:5, 2]).all()
    for name in problem.layer.params:
        assert np.isnan(corrupted[name]).any(), name
    for name in ("y", "h", "dx", "dh"):
        assert_array_equal(np.delete(corrupted[name], 2, 1), np.delete(baseline[name], 2, 1))


def assert_matches_float32_where_finite(problem):
    """Asserts that the same elements are finite as in float32, and close. Returns the results."""
    results = problem.train()
    expected = convert_to_float32(problem).train()
    for name, array in expected.items():
        is_finite = np.isfinite(array)
        assert_array_equal(np.isfinite(results[name]), is_finite, err_msg=name)
        error = compute_rms(results[name][is_finite] - array[is_finite])
        assert error <= MAX_RELATIVE_ERROR[problem.layer.precision] * compute_rms(
            array[is_finite]
        ), name
    return results


@PRECISIONS
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 64}),
        ("LSTM", {"peephole": "full", "coupled": True}),
        ("GRU", {}),
        ("GRU", {"reset_after": False}),
        ("RNN", {}),
    ],
)
def test_infinite_input_saturates_gates(isa, cell, options, precision):
    layer = create_random_layer(cell, 299, 99, precision=precision, **options)
    problem = make_problem(layer, STEP_COUNT, BATCH_SIZE)
    baseline = problem.train()
    # The features cover several parts of a 32-bit word, and in int16 both k blocks.
    for feature, value in product([0, 200, 298], [np.inf, -np.inf]):
        x = problem.x.copy()
        x[4, 2, feature] = value
        results = assert_matches_float32_where_finite(replace(problem, x=x))
        for name in ("y", "h", "dx", "dh"):
            assert np.isfinite(results[name]).all(), (feature, value, name)
            assert_array_equal(np.delete(results[name], 2, 1), np.delete(baseline[name], 2, 1))


@PRECISIONS
@pytest.mark.parametrize(
    ("cell", "name"),
    [("LSTM", "h"), ("LSTM", "c"), ("LSTM", "dy"), ("GRU", "h"), ("GRU", "dy"), ("RNN", "h")],
)
@pytest.mark.parametrize("value", [np.inf, -np.inf])
@pytest.mark.parametrize("step_count", [1, STEP_COUNT])
def test_infinite_state_or_gradient_propagates_as_in_float32(
    isa, cell, name, value, step_count, precision
):
    problem = make_problem(copy.deepcopy(get_default_layer(cell, precision)), step_count, 64)
    arrays = dict(zip("hc", split_state(problem.state), strict=False)) | {"dy": problem.dy}
    arrays[name][0, 2, 5] = value
    assert_matches_float32_where_finite(problem)


@PRECISIONS
def test_infinities_keep_sign_through_weights_quantized_to_zero(isa, precision):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((WIDTH, WIDTH))
    weight[::2, :2] = 1e-6 * np.sign(weight[::2, :2])
    x = rng.standard_normal((1, 2, WIDTH))
    x[0, :, 0] = -np.inf
    x[0, 1, 1] = np.inf
    with np.errstate(invalid="ignore"):
        expected = (x[..., None, :] * weight).sum(-1)  # NaN where two infinities cancel
    assert_allclose(create_linear_layer(weight, precision)(x)[0], expected, equal_nan=True)


# Only quantization turns an infinite weight into NaN.
@PRECISIONS
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf] if IS_X86 else [np.nan])
@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0"])
def test_non_finite_weight_gives_nan(isa, value, name, precision):
    problem = make_default_problem("LSTM", precision)
    weight = problem.layer.params[name].copy()
    weight[5, 7] = value
    problem.layer.params[name] = weight
    results = problem.train()
    assert np.isnan(results["y"][..., 5]).all()
    assert np.isnan(results["dx"]).any()


@PRECISIONS
def test_nan_in_padding_is_never_read(isa, precision):
    problem = make_problem(
        copy.deepcopy(get_default_layer("LSTM", precision)), STEP_COUNT, 30, ["lengths"]
    )
    baseline = problem.train()
    is_padding = np.arange(STEP_COUNT)[:, None] >= problem.keywords["lengths"]
    problem.x[is_padding] = problem.dy[is_padding] = np.nan
    assert_bitwise_equal(problem.train(), baseline)
