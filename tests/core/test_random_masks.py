"""Dropout between layers, recurrent dropout and zoneout."""

import numpy as np
import pytest

import fastlstm
from tests.support.assertions import assert_allclose, assert_array_equal
from tests.support.problems import create_random_layer


def create_identity_layer(size, num_layers, weight_hh, **options):
    layer = fastlstm.RNN(size, size, num_layers, bias=False, nonlinearity="relu", **options)
    for name in layer.params:
        layer.params[name] = np.eye(size) * (weight_hh if "hh" in name else 1)
    return layer


def test_dropout_has_expected_rate_and_scale_and_independent_samples(isa):
    y = create_identity_layer(100, 2, 0, dropout=0.25).forward(np.ones((40, 50, 100)), seed=0)[0]
    assert_allclose(np.unique(y), [0, 4 / 3])
    dropped = y == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.005)
    for axis in range(3):
        assert (dropped & np.roll(dropped, 1, axis)).mean() == pytest.approx(0.25**2, abs=0.003)


def test_recurrent_dropout_uses_one_mask_for_all_steps():
    layer = create_identity_layer(64, 1, 0.5, recurrent_dropout=0.5)
    y = layer.forward(np.zeros((7, 30, 64)), np.ones((1, 30, 64)), seed=0)[0]
    assert (y == y[0]).all()
    assert np.unique(y).tolist() == [0, 1]
    assert y.mean() == pytest.approx(0.5, abs=0.05)


def test_zoneout_preserves_state_at_its_rate_and_inference_uses_expectation():
    layer = create_random_layer("LSTM", 3, 50, zoneout=0.5)
    plain_layer = create_random_layer("LSTM", 3, 50)
    x = np.ones((1, 200, 3))
    state = (np.full((1, 200, 50), 2.0),) * 2
    updated_state = np.array(plain_layer(x, state)[1])
    sampled_state = np.array(layer.forward(x, state, seed=0)[1])
    assert ((sampled_state == 2) | (sampled_state == updated_state)).all()
    assert_allclose((sampled_state == 2).mean(axis=(1, 2, 3)), 0.5, atol=0.02)
    assert ((sampled_state[0] == 2) == (sampled_state[1] == 2)).mean() == pytest.approx(
        0.5, abs=0.02
    )
    assert_allclose(layer(x, state)[1], (updated_state + 2) / 2, rtol=1e-6)


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout"])
def test_masks_depend_on_seed_and_are_disabled_in_inference(option):
    layer = create_random_layer("GRU", 3, 20, 2, **{option: 0.5})
    x = np.ones((4, 5, 3))
    assert_array_equal(layer.forward(x, seed=1)[0], layer.forward(x, seed=1)[0])
    assert (layer.forward(x, seed=1)[0] != layer.forward(x, seed=2)[0]).any()
    assert (layer.forward(x)[0] != layer.forward(x)[0]).any()
    y = layer(x)[0]
    assert (y == y[:, :1]).all()


def test_dropout_rate_of_one_zeroes_output():
    assert not create_identity_layer(8, 2, 0, dropout=1).forward(np.ones((2, 2, 8)))[0].any()
