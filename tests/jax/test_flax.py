"""Compares training with Flax's cells, and tests NNX variables and the Flax example."""

import runpy
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import fastlstm
from fastlstm.jax import run
from tests.support.assertions import assert_allclose


def convert_lstm_params(cell):
    weights = {
        f"weight_{source}h_l0": jnp.concatenate(
            [cell[source + gate]["kernel"].T for gate in "ifgo"]
        )
        for source in "ih"
    }
    bias = jnp.concatenate([cell["h" + gate]["bias"] for gate in "ifgo"])
    return weights | {"bias_ih_l0": jnp.zeros_like(bias), "bias_hh_l0": bias}


def convert_gru_params(cell):
    weights = {
        f"weight_{source}h_l0": jnp.concatenate([cell[source + gate]["kernel"].T for gate in "rzn"])
        for source in "ih"
    }
    return weights | {
        "bias_ih_l0": jnp.concatenate([cell["i" + gate]["bias"] for gate in "rzn"]),
        "bias_hh_l0": jnp.pad(cell["hn"]["bias"], (2 * len(cell["hn"]["bias"]), 0)),
    }


@pytest.mark.parametrize(
    ("cell_class", "layer_class", "convert_params"),
    [
        (nn.OptimizedLSTMCell, fastlstm.LSTM, convert_lstm_params),
        (nn.GRUCell, fastlstm.GRU, convert_gru_params),
    ],
)
def test_training_matches_flax_cells(cell_class, layer_class, convert_params):
    flax_rnn = nn.RNN(cell_class(20))
    layer = layer_class(3, 20, batch_first=True)
    x = jax.random.normal(jax.random.key(0), (4, 9, 3))

    def train_model(apply):
        variables = flax_rnn.init(jax.random.key(1), x)
        compute_gradient = jax.jit(jax.grad(lambda variables: jnp.cos(apply(variables) - 1).mean()))
        for _ in range(5):
            variables = jax.tree.map(jnp.subtract, variables, compute_gradient(variables))
        return [apply(variables), *jax.tree.leaves(variables)]

    actual = train_model(
        lambda variables: run(layer, convert_params(variables["params"]["cell"]), x)[0]
    )
    for array, expected in zip(
        actual, train_model(lambda variables: flax_rnn.apply(variables, x)), strict=True
    ):
        assert_allclose(array, expected, atol=2e-6)


@pytest.mark.parametrize(
    "wrap_params",
    [
        lambda params: nnx.data({name: nnx.Param(weight) for name, weight in params.items()}),
        lambda params: nnx.Dict({name: nnx.Param(weight) for name, weight in params.items()}),
        nnx.Param,
    ],
    ids=["dict", "nnx.Dict", "nnx.Param"],
)
def test_nnx_variable_gradients_match_array_gradients(wrap_params):
    layer = fastlstm.LSTM(3, 5, recurrent_dropout=0.3, seed=0)
    params = jax.tree.map(jnp.asarray, dict(layer.params))
    key = jax.random.key(0)
    x = jax.random.normal(key, (4, 2, 3))
    h = jax.random.normal(key, (1, 2, 5))
    options = {"lengths": jnp.array([4, 2]), "mask": x[..., 0] > -1, "key": key}

    class Model(nnx.Module):
        def __init__(self):
            self.h = nnx.Param(h)
            self.params = wrap_params(params)
            self.x = nnx.Param(x)
            self.options = nnx.data({name: nnx.Variable(value) for name, value in options.items()})

    def compute_loss(h, params, x, options):
        return jnp.sin(run(layer, params, x, (h, None), **options)[0]).sum()

    def compute_model_loss(model):
        return compute_loss(model.h, model.params, model.x, model.options)

    expected = jax.value_and_grad(compute_loss, (0, 1, 2))(h, params, x, options)
    compute_gradients = nnx.value_and_grad(compute_model_loss)
    for function in (compute_gradients, nnx.jit(compute_gradients)):
        for pair in zip(*map(jax.tree.leaves, (function(Model()), expected)), strict=True):
            assert_allclose(*pair, atol=1e-6)


def test_flax_example_converges(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["flax_adding.py"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/flax_adding.py"), run_name="__main__")
    loss = float(capsys.readouterr().out.split()[-1])
    assert loss < 0.02  # Predicting the mean gives 0.167.
