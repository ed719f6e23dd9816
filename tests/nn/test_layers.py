"""The stateless layers: outputs, gradients, storage and argument errors."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fastlstm
from fastlstm import nn
from fastlstm._core import activation_names
from tests.support.assertions import assert_allclose, assert_array_equal, assert_bitwise_equal
from tests.support.platforms import force_thread_count


@settings(max_examples=10)
@given(
    in_features=st.integers(1, 300),
    out_features=st.integers(1, 300),
    leading_shape=st.lists(st.integers(0, 20), max_size=2),
    bias=st.booleans(),
    dtype=st.sampled_from(["float32", "float64"]),
)
@example(in_features=70, out_features=33, leading_shape=[0], bias=True, dtype="float32")
@example(in_features=70, out_features=33, leading_shape=[1], bias=True, dtype="float32")
@example(in_features=70, out_features=33, leading_shape=[100], bias=True, dtype="float32")
@example(in_features=70, out_features=33, leading_shape=[1000], bias=True, dtype="float32")
def test_linear_output_and_gradients_match_numpy(
    isa, in_features, out_features, leading_shape, bias, dtype
):
    rng = np.random.default_rng(0)
    layer = nn.Linear(in_features, out_features, bias, dtype=dtype)
    layer.params.update(
        {name: rng.normal(size=array.shape) for name, array in layer.params.items()}
    )
    x, dy = (rng.normal(size=(*leading_shape, width)) for width in (in_features, out_features))
    y, tape = layer.forward(x)
    grads = layer.backward(tape, dy)

    def assert_matches_matmul(actual, lhs, rhs):
        # The rounding error scales with the magnitudes of the terms, even if they cancel.
        bound = 4 * np.finfo(dtype).eps * (abs(lhs) @ abs(rhs))
        assert actual.shape == bound.shape
        assert (abs(actual - lhs @ rhs) <= bound).all()

    assert_array_equal(layer(x), y)
    weight = layer.params["weight"]
    assert_matches_matmul(grads.x, dy, weight)
    assert_matches_matmul(
        grads.params["weight"], dy.reshape(-1, out_features).T, x.reshape(-1, in_features)
    )
    if bias:
        ones = np.ones((*leading_shape, 1))
        assert_matches_matmul(grads.params["bias"], ones.ravel(), dy.reshape(-1, out_features))
        x = np.concatenate([x, ones], -1)
        weight = np.c_[weight, layer.params["bias"]]
    assert_matches_matmul(y, x, weight.T)


@pytest.mark.parametrize("row_count", [0, 1, 100, 1000])
def test_linear_is_bitwise_identical_for_any_thread_count(isa, row_count):
    rng = np.random.default_rng(0)
    layer = nn.Linear(150, 130, seed=0)
    x, dy = (rng.standard_normal((row_count, width), np.float32) for width in (150, 130))

    def run_training_step(thread_count):
        force_thread_count(thread_count)
        y, tape = layer.forward(x)
        grads = layer.backward(tape, dy)
        return {"y": y, "x": grads.x, **grads.params}

    expected = run_training_step(1)
    for thread_count in (2, 3, 5):
        assert_bitwise_equal(run_training_step(thread_count), expected)


def test_linear_tape_is_no_larger_than_its_input():
    layer = nn.Linear(64, 256, seed=0)
    x = np.ones((1000, 64), np.float32)
    tracemalloc.start()
    try:
        tape = layer.forward(x)[1]
        traced_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    # tracemalloc does not see the engine's arrays, so those that the tape holds are counted too.
    captured = [cell.cell_contents for cell in tape.backward.__closure__]
    assert sum(item.nbytes for item in captured if isinstance(item, np.ndarray)) == x.nbytes
    assert traced_bytes < 1.1 * x.nbytes


def test_embedding_gradient_is_accumulated_in_order_for_any_thread_count(isa):
    rng = np.random.default_rng(0)
    layer = nn.Embedding(500, 37, seed=0)
    tokens = rng.integers(400, size=(64, 200))
    dy = rng.normal(size=(64, 200, 37)).astype(np.float32)
    expected = np.zeros((500, 37), np.float32)
    np.add.at(expected, tokens, dy)
    for thread_count in (1, 3):
        force_thread_count(thread_count)
        y, tape = layer.forward(tokens)
        assert_array_equal(y, layer.params["weight"][tokens])
        assert_array_equal(layer.backward(tape, dy).params["weight"], expected)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


# Each function and its derivative, as ONNX defines them.
FORMULAS = {
    "identity": (lambda x: x, np.ones_like),
    "sigmoid": (sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "relu": (lambda x: np.maximum(x, 0), lambda x: x > 0),
    ("affine", 1.5, 0.25): (lambda x: 1.5 * x + 0.25, lambda x: np.full_like(x, 1.5)),
    ("leaky_relu", 0.25): (lambda x: np.maximum(x, x / 4), lambda x: np.where(x > 0, 1, 0.25)),
    ("thresholded_relu", 0.75): (lambda x: x * (x > 0.75), lambda x: x > 0.75),
    ("scaled_tanh", 1.5, 0.5): (
        lambda x: 1.5 * np.tanh(x / 2),
        lambda x: 0.75 * (1 - np.tanh(x / 2) ** 2),
    ),
    ("hard_sigmoid", 0.25, 0.5): (
        lambda x: np.clip(x / 4 + 0.5, 0, 1),
        lambda x: (abs(x) < 2) / 4,
    ),
    ("elu", 0.5): (
        lambda x: np.where(x > 0, x, 0.5 * np.expm1(np.minimum(x, 0))),
        lambda x: np.where(x > 0, 1, 0.5 * np.exp(np.minimum(x, 0))),
    ),
    "softsign": (lambda x: x / (1 + abs(x)), lambda x: 1 / (1 + abs(x)) ** 2),
    "softplus": (lambda x: np.logaddexp(0, x), sigmoid),
}


def test_each_activation_has_formula():
    assert [activation_names.parse_activation(function).name for function in FORMULAS] == list(
        activation_names.DEFAULT_CONSTANTS
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", FORMULAS, ids=str)
def test_activation_matches_its_formula_at_all_magnitudes_and_propagates_nan(isa, function, dtype):
    magnitudes = np.array([1e-30, 1e-10, 1e-4, 0.3, 1, 3, 20, 100, 1e4, 1e30], dtype)
    x = np.concatenate([-magnitudes, [np.nan], magnitudes], dtype=dtype)
    layer = nn.Activation(function)
    is_finite = ~np.isnan(x)
    y, tape = layer.forward(x)
    derivatives = layer.backward(tape, np.ones_like(x)).x
    assert y.dtype == derivatives.dtype == dtype
    assert_array_equal(np.isnan(y), ~is_finite)
    assert_allclose(layer(x), y, rtol=0, equal_nan=True)

    # In long double, the rounding error of the formulas is negligible.
    expected_values, expected_derivatives = (
        formula(x[is_finite].astype(np.longdouble)) for formula in FORMULAS[function]
    )
    eps = np.finfo(dtype).eps
    tiny = np.finfo(dtype).tiny
    # exp(x) amplifies the relative error of x by |x|, in the tails of sigmoid and softplus.
    ulp_bound = np.clip(-x[is_finite], 8, 100) if function in ("sigmoid", "softplus") else 4
    assert (
        abs(y[is_finite] - expected_values) <= ulp_bound * eps * abs(expected_values) + tiny
    ).all()
    assert_allclose(derivatives[is_finite], expected_derivatives, rtol=0, atol=4 * eps)


def test_softmax_is_stable_for_extreme_logits_and_confines_nan_to_its_row():
    logits = [[1e30, 0, 1e30], [1e-30, 0, -1e-30], [0, np.log(3), -1e30], [0, np.nan, 0]]
    expected = [[0.5, 0, 0.5], [1 / 3] * 3, [0.25, 0.75, 0], [np.nan] * 3]
    y = nn.Activation("softmax")(np.array(logits, np.float32))
    assert_allclose(y, expected, rtol=3e-7, equal_nan=True)


@pytest.mark.parametrize(
    "function", [*activation_names.DEFAULT_CONSTANTS, "softmax", ("leaky_relu", 0.3)]
)
def test_activation_gradient_equals_finite_differences(function):
    x, dy, direction = np.random.default_rng(0).normal(size=(3, 4, 5))
    layer = nn.Activation(function)
    expected = ((layer(x + 1e-6 * direction) - layer(x - 1e-6 * direction)) * dy).sum() / 2e-6
    y, tape = layer.forward(x)
    assert_array_equal(y, layer(x))
    x[:] = y[:] = 0
    assert (layer.backward(tape, dy).x * direction).sum() == pytest.approx(expected, rel=1e-6)


def test_dropout_preserves_mean_and_applies_only_in_forward():
    layer = nn.Dropout(0.3)
    x = np.ones((301, 333), np.float32)
    y, tape = layer.forward(x, seed=1)
    assert (y == 0).mean() == pytest.approx(0.3, abs=0.005)
    assert y.mean() == pytest.approx(1, abs=0.01)
    assert_array_equal(layer.backward(tape, x).x, y)
    assert_array_equal(layer.forward(x, seed=1)[0], y)
    assert (layer.forward(x)[0] != layer.forward(x)[0]).any()
    assert_array_equal(layer(x), x)
    assert not nn.Dropout(1).forward(x)[0].any()


def test_dropout_can_share_mask_over_time():
    layer = nn.Dropout(0.5, noise_shape=[None, 1, None])
    for x in [np.ones((4, 5, 30)), np.ones((5, 30))]:
        y, tape = layer.forward(x, seed=1)
        assert set(y.flat) == {0, 2}
        assert (y == y[..., :1, :]).all()
        assert_array_equal(layer.backward(tape, x).x, y)
    for noise_shape in [1, (None, 0), ("1",)]:
        with pytest.raises((TypeError, ValueError), match="noise_shape is"):
            nn.Dropout(noise_shape=noise_shape)


def test_tape_is_unaffected_by_later_changes_to_input_and_weights():
    layer = nn.Linear(3, 2, seed=0)
    x = np.ones((4, 3), np.float32)
    y, tape = layer.forward(x)
    expected_gradients = layer.backward(tape, y)
    x[:] = 7
    layer.params["weight"] = np.zeros((2, 3))
    actual_gradients = layer.backward(tape, y)
    assert_array_equal(actual_gradients.x, expected_gradients.x)
    assert_array_equal(actual_gradients.params["weight"], expected_gradients.params["weight"])


@pytest.mark.parametrize(
    "layer",
    [nn.Linear(3, 2), nn.Embedding(4, 2), nn.Activation(("elu", 0.5)), nn.Masking(1), nn.Dropout()],
    ids=lambda layer: type(layer).__name__,
)
def test_layer_round_trips_through_save_pickle_and_deepcopy(layer, tmp_path):
    x = np.array([[1, 1, 1], [0, 2, 3]])
    layer.save(tmp_path / "layer")
    copies = fastlstm.load(tmp_path / "layer"), pickle.loads(pickle.dumps(layer))
    for restored in (*copies, copy.deepcopy(layer)):
        assert repr(restored) == repr(layer)
        assert_array_equal(restored(x), layer(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Linear(3, 2)(np.ones((2, 4))), r"x has shape \(2, 4\), expected \(..., 3\)"),
        (lambda: nn.Linear(0, 2), "in_features is 0"),
        (lambda: nn.Embedding(3, 2)([3]), "x holds 3, expected integers from 0 to 2"),
        (lambda: nn.Embedding(3, 2)([-1]), "x holds -1"),
        (lambda: nn.Dropout(1.5), "p is 1.5"),
        (lambda: nn.Activation("swoosh"), "swoosh"),
        (lambda: nn.Dropout().backward(nn.Dropout().forward([1])[1], [1]), "another layer"),
    ],
)
def test_invalid_argument_is_named_in_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_mismatched_noise_shape_is_rejected():
    with pytest.raises(ValueError, match="noise_shape"):
        nn.Dropout(noise_shape=(1, 5)).forward(np.ones((2, 3, 4)))
