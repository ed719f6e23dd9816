"""Resuming training from an optimizer's state dict or pickle."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fastlstm
from fastlstm import nn
from tests.support.assertions import assert_bitwise_equal

X = np.random.default_rng(0).normal(size=(5, 4, 3))
OPTIONS = {
    nn.SGD: {"lr": 0.03, "momentum": 0.8, "weight_decay": 0.1},
    nn.Adam: {"lr": 0.03, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1},
}
for_each_optimizer = pytest.mark.parametrize("optimizer_class", OPTIONS)


def make_model(dtype="float32"):
    lstm = fastlstm.LSTM(3, 4, dtype=dtype, seed=0)
    return nn.Sequential(nn.Last(lstm), nn.Dropout(0.1), nn.Linear(4, 2, dtype=dtype, seed=0))


def train_model(model, optimizer, frozen_names=()):
    for seed in range(3):
        y, _, tape = model.forward(X, seed=seed)
        grads = model.backward(tape, y - 1).params
        optimizer.step({name: grad for name, grad in grads.items() if name not in frozen_names})
    return model.state_dict()


def start_training(optimizer_class, model):
    """The parameters end with different step counts, and one without any state."""
    optimizer = optimizer_class(model, **OPTIONS[optimizer_class])
    train_model(model, optimizer, frozen_names=["2.bias", "0.bias_ih_l0"])
    train_model(model, optimizer, frozen_names=["2.bias"])
    optimizer.lr /= 3
    return optimizer


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


def copy_by_npz(state, path):
    np.savez(path.with_suffix(".npz"), **state)
    with np.load(path.with_suffix(".npz")) as file:
        return dict(file)


def copy_by_safetensors(state, path):
    safetensors.numpy.save_file(state, path)
    return safetensors.numpy.load_file(path)


@for_each_optimizer
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("round_trip", [copy_by_npz, copy_by_safetensors])
def test_resumed_training_is_bitwise_identical_to_uninterrupted(
    optimizer_class, dtype, round_trip, tmp_path
):
    model = make_model(dtype)
    optimizer = start_training(optimizer_class, model)
    model.save(tmp_path / "model")
    state = optimizer.state_dict()
    expected = train_model(model, optimizer)
    state = round_trip(state, tmp_path / "optimizer")
    for _ in range(2):  # The first run must not change `state`.
        resumed = fastlstm.load(tmp_path / "model")
        optimizer = optimizer_class(resumed)
        train_model(resumed, optimizer)
        resumed.load_state_dict(fastlstm.load(tmp_path / "model").state_dict())
        optimizer.load_state_dict(state)
        assert_bitwise_equal(train_model(resumed, optimizer), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"2.weight.mean": np.zeros((4, 2))}, r"2\.weight\.mean has shape"),
        ({"2.weight.mean": None}, r"Missing: \['2\.weight\.mean'\]"),
        ({"3.weight.mean": np.zeros(2)}, r"Unexpected: \['3\.weight\.mean'\]"),
        ({"2.weight.steps": -1}, r"2\.weight\.steps is -1"),
        ({"betas": [0.9, 1]}, "betas"),
        ({"lr": np.nan}, "lr is nan"),
        ({"momentum": 0.9, "eps": None}, "momentum"),
    ],
)
def test_invalid_state_is_rejected_atomically(changes, message):
    state = start_training(nn.Adam, make_model()).state_dict() | changes
    optimizer = nn.Adam(make_model())
    initial_state = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert_bitwise_equal(optimizer.state_dict(), initial_state)


@for_each_optimizer
@pytest.mark.parametrize(
    ("copy_object", "has_cycle"),
    [(copy_by_pickle, False), (copy_by_pickle, True), (copy.deepcopy, True)],
)
def test_optimizer_pickled_without_its_model_raises_but_its_state_dict_resumes(
    optimizer_class, copy_object, has_cycle
):
    model = make_model()
    optimizer = start_training(optimizer_class, model)
    if has_cycle:
        model.owners = [model, optimizer]
    resumed = copy_object(model)
    detached = copy_object(optimizer)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"without its model.*load_state_dict"):
            train_model(resumed, detached)
        detached = copy_object(detached)
    attached = optimizer_class(resumed)
    attached.load_state_dict(detached.state_dict())
    assert_bitwise_equal(train_model(resumed, attached), train_model(model, optimizer))


def test_optimizers_pickled_together_without_their_model_all_raise():
    model = make_model()
    for optimizer in copy_by_pickle([nn.Adam(model), nn.SGD(model)]):
        with pytest.raises(ValueError, match="without its model"):
            train_model(model, optimizer)


@pytest.mark.parametrize("get_target", [lambda layer: layer, lambda layer: layer.params])
def test_optimizer_of_layer_or_params_raises_when_pickled_alone(get_target):
    layer = fastlstm.GRU(3, 4)
    with pytest.raises(ValueError, match="without its model"):
        train_model(layer, copy_by_pickle(nn.Adam(get_target(layer))))


@for_each_optimizer
@pytest.mark.parametrize("copy_object", [copy_by_pickle, copy.deepcopy])
def test_optimizer_pickled_with_its_model_resumes(optimizer_class, copy_object):
    model = make_model()
    model.optimizer = optimizer = start_training(optimizer_class, model)
    new_optimizer, new_model = copy_object((optimizer, model))
    owner = copy_object(model)
    expected = train_model(model, optimizer)
    assert_bitwise_equal(train_model(new_model, new_optimizer), expected)
    assert_bitwise_equal(train_model(owner, owner.optimizer), expected)


def test_optimizer_pickled_with_members_of_its_model_resumes():
    model = make_model()
    optimizer = start_training(nn.Adam, model)
    checkpoint = model[0].layer, model[2], optimizer
    for _ in range(2):
        lstm, head, resumed = checkpoint = copy_by_pickle(checkpoint)
        actual = train_model(nn.Sequential(nn.Last(lstm), nn.Dropout(0.1), head), resumed)
        assert_bitwise_equal(actual, train_model(model, optimizer))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_optimizer_state_from_earlier_release_resumes(name, version):
    path = Path(__file__).parents[1] / f"fixtures/version_{version}/{name}.pickle"
    model, optimizer = pickle.loads(path.read_bytes())
    resumed = copy.deepcopy(model)
    new_optimizer = type(optimizer)(resumed)
    new_optimizer.load_state_dict(optimizer.state_dict())
    grads = model.state_dict()
    optimizer.step(grads)
    new_optimizer.step(grads)
    assert_bitwise_equal(resumed.state_dict(), model.state_dict())
