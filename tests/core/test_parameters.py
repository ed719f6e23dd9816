"""Initial weights, assignment, state dicts, and the independence of tapes."""

import contextlib
import inspect

import numpy as np
import pytest

import fastlstm
from fastlstm import nn, reference
from tests.support.assertions import assert_allclose, assert_array_equal, assert_bitwise_equal
from tests.support.problems import create_random_layer, make_problem

X = np.random.default_rng(0).standard_normal((5, 2, 3))


def test_seed_determines_initial_weights():
    first_weights, same_seed_weights, other_seed_weights = (
        fastlstm.LSTM(3, 4, seed=seed).state_dict() for seed in (1, 1, 2)
    )
    assert_bitwise_equal(first_weights, same_seed_weights)
    assert (first_weights["weight_hh_l0"] != other_seed_weights["weight_hh_l0"]).all()


def test_initial_weights_are_glorot_and_orthogonal_with_forget_bias():
    params = fastlstm.LSTM(100, 50, forget_bias=2.0, seed=0).params
    assert np.abs(params["weight_ih_l0"]).max() == pytest.approx(np.sqrt(6 / 300), rel=1e-3)
    for block in np.split(params["weight_hh_l0"], 4):
        assert_allclose(block @ block.T, np.eye(50), atol=1e-5)
    bias = params["bias_ih_l0"] + params["bias_hh_l0"]
    assert_array_equal(bias, np.repeat([0, 2, 0, 0], 50))


@pytest.mark.parametrize("options", [{}, {"gates": "fo"}, {"coupled": True}])
def test_initial_forget_gate_is_sigmoid_of_one(options):
    tape = fastlstm.LSTM(3, 4, **options).forward(np.zeros((1, 3)))[2]
    assert_allclose(tape.gates()["f"], 1 / (1 + np.exp(-1)), rtol=1e-6)


def test_assigned_weight_is_used_by_next_call():
    layer = create_random_layer("LSTM", 3, 4)
    initial_output = layer(X)[0]
    layer.params["weight_hh_l0"] = layer.params["weight_hh_l0"] * 2
    assert (layer(X)[0] != initial_output).any()
    assert_allclose(layer(X)[0], reference.run(layer, X)[0], atol=1e-6)


def test_weights_do_not_alias_user_arrays():
    layer = create_random_layer("LSTM", 3, 4)
    assigned = np.ones(16, np.float32)
    layer.params["bias_ih_l0"] = assigned
    initial_weights = layer.state_dict()
    assigned[:] = 9
    layer.state_dict()["bias_ih_l0"][:] = 9
    with contextlib.suppress(ValueError):
        np.add.at(layer.params["bias_ih_l0"], 0, 9)
    with pytest.raises(ValueError, match="read-only"):
        layer.params["bias_ih_l0"] += 9
    assert_bitwise_equal(layer.state_dict(), initial_weights)


def test_failed_load_leaves_weights_unchanged():
    layer = create_random_layer("GRU", 3, 4)
    weights = create_random_layer("GRU", 3, 4, seed=1).state_dict()
    initial_weights = layer.state_dict()
    with pytest.raises(ValueError, match=r"bias_hh_l0 has shape \(3,\), expected \(12,\)"):
        layer.load_state_dict(weights | {"bias_hh_l0": np.zeros(3)})
    with pytest.raises(ValueError, match=r"Unexpected: \['weight_ih_l1'\]"):
        layer.load_state_dict(weights | {"weight_ih_l1": np.zeros(3)})
    with pytest.raises(KeyError, match="weight_ih_l0"):
        layer.params["weight"] = 0
    assert_bitwise_equal(layer.state_dict(), initial_weights)


def test_non_strict_load_reports_missing_and_unexpected_keys():
    layer = fastlstm.RNN(1, 1, bias=False)
    mismatch = layer.load_state_dict({"weight_ih_l0": [[2]], "other": 0}, strict=False)
    assert mismatch == (["weight_hh_l0"], ["other"])
    assert layer.params["weight_ih_l0"] == 2


def test_options_are_read_only():
    layer = fastlstm.RNN(3, 4, nonlinearity="relu", batch_first=True, dtype=np.float64)
    assert (layer.hidden_size, layer.nonlinearity, layer.dtype) == (4, "relu", np.float64)
    with pytest.raises(AttributeError):
        layer.batch_first = False


def test_tape_is_reusable_and_unaffected_by_later_mutation():
    problem = make_problem(create_random_layer("LSTM", 3, 4, 2), 5, 3, ["lengths", "mask", "reset"])
    layer = problem.layer
    expected = problem.train()
    y, state, tape = layer.forward(problem.x, problem.state, **problem.keywords)
    for array in (y, *state, problem.x, *problem.state, *list(problem.keywords.values())[:3]):
        array[...] = 1
    layer.load_state_dict(create_random_layer("LSTM", 3, 4, 2, seed=1).state_dict())
    layer.forward(problem.x)
    for _ in range(2):
        grads = layer.backward(tape, problem.dy, problem.dstate)
        results = {"dx": grads.x, **grads.params}
        assert_bitwise_equal(results, {name: expected[name] for name in results})


OPTIONS = {
    "LSTM": {"zoneout": 0.5, "cell_clip": 3.0, "reverse": True, "coupled": True, "proj_size": 2},
    "GRU": {"reset_after": False, "layer_norm": True, "recurrent_dropout": 0.25},
    "RNN": {"nonlinearity": "relu", "gate_clip": 2.0, "bidirectional": True},
}


@pytest.mark.parametrize("cell", OPTIONS)
def test_all_constructor_options_are_read_only_attributes(cell):
    constructor = getattr(fastlstm, cell)
    layer = constructor(3, 4, **OPTIONS[cell])
    names = list(inspect.signature(constructor).parameters)
    options = {name: getattr(layer, name) for name in names if name not in ("seed", "forget_bias")}
    assert OPTIONS[cell].items() <= options.items()
    options.pop("nonlinearity", None)
    assert constructor(**options).config == layer.config
    for variant in (layer, layer.quantize("int16")):
        precision = None if variant is layer else "int16"
        assert {name: getattr(variant, name) for name in options} == options | {
            "precision": precision
        }
        for name in names:
            with pytest.raises(AttributeError):
                setattr(variant, name, 1)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (fastlstm.LSTM(2, 2), "weight_ih_l0"),
        (nn.Linear(2, 2), "weight"),
        (nn.Linear(2, 2, bias=False), "bias"),
        (nn.Embedding(2, 2), "weight"),
    ],
)
def test_assigning_weight_as_attribute_raises(layer, name):
    with pytest.raises(AttributeError):
        setattr(layer, name, np.zeros(2))
