"""`accelerate` and `restore` on whole models: fitting, compilation and unsupported layers."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import layers

import fastlstm.keras
from tests.keras.backends import BACKEND, backend_independent
from tests.keras.comparison import TOKENS, build_text_model, identity
from tests.support.assertions import assert_allclose, assert_array_equal
from tests.support.frameworks import import_or_skip
from tests.support.resident_memory import assert_memory_is_flat

LABELS = TOKENS[:, -1:] % 2

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


class Encoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(9, 4, mask_zero=True)
        self.inner = keras.Sequential([layers.TimeDistributed(layers.GRU(3))])
        self.lstm = layers.LSTM(1)

    def call(self, tokens):
        return self.lstm(self.inner(keras.ops.expand_dims(self.embedding(tokens), -1)))


def fit_model(build, convert):
    keras.utils.set_random_seed(0)
    model = convert(build())
    model.compile("sgd", "mse")
    model.fit(TOKENS, LABELS, batch_size=8, epochs=2, shuffle=False, verbose=0)
    return model


@pytest.mark.parametrize("build", [build_text_model, Encoder])
def test_fit_and_predict_match_keras(engine_calls, build):
    keras_model = fit_model(build, identity)
    accelerated_model = fit_model(build, fastlstm.keras.accelerate)
    assert len({config.cell for config in engine_calls}) == 2
    for tokens in (TOKENS, TOKENS[:2, :3]):
        expected = keras_model.predict(tokens, verbose=0)
        assert_allclose(accelerated_model.predict(tokens, verbose=0), expected, atol=1e-5)


@pytest.mark.parametrize("layer_class", [layers.LSTM, layers.GRU])
def test_accelerate_and_restore_take_effect_after_predict(engine_calls, layer_class):
    model = keras.Sequential([keras.Input((7, 1)), layers.Bidirectional(layer_class(5))])
    x = TOKENS[..., None]
    expected = model.predict(x, verbose=0)
    assert fastlstm.keras.accelerate(model) is model
    assert_allclose(model.predict(x, verbose=0), expected, atol=1e-5)
    assert engine_calls
    engine_calls.clear()
    assert fastlstm.keras.restore(model) is model
    assert_array_equal(model.predict(x, verbose=0), expected)
    assert not engine_calls
    attributes = [value for layer in model._flatten_layers() for value in vars(layer).values()]
    assert not any("fastlstm" in type(value).__module__ for value in attributes)


@pytest.mark.filterwarnings("ignore:.*jit_compile")
def test_jit_compile_matches_keras(engine_calls, monkeypatch):
    if BACKEND == "torch":  # Only Dynamo interacts with the hooks, and the later stages are slow.
        torch = import_or_skip("torch")
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    x = TOKENS[:16, :4, None].astype("float32")

    def fit_and_predict(convert, jit_compile):
        keras.utils.set_random_seed(0)
        recurrent = layers.Bidirectional(layers.LSTM(3))
        model = convert(keras.Sequential([keras.Input((4, 1)), recurrent]))
        model.compile("sgd", "mse", jit_compile=jit_compile)
        model.fit(x, LABELS[:16], batch_size=8, epochs=2, shuffle=False, verbose=0)
        return model.predict(x, verbose=0)

    actual = fit_and_predict(fastlstm.keras.accelerate, True)
    assert_allclose(actual, fit_and_predict(identity, False), atol=1e-5)
    assert engine_calls or BACKEND == "tensorflow"


class CustomLoopGRU(layers.GRU):
    def inner_loop(self, *arguments, **keywords):
        return super().inner_loop(*arguments, **keywords)


def tanh(x):
    """A custom activation with the name of a built-in one."""
    return 2 * x


@backend_independent
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: layers.RNN(layers.GRUCell(2)), "found no LSTM"),
        (lambda: layers.LSTM(2, activation="gelu"), "activation is .*gelu"),
        (lambda: layers.LSTM(2, activation=tanh), "activation is .*tanh"),
        (lambda: layers.GRU(2, dtype="mixed_bfloat16"), "compute_dtype is bfloat16"),
        (lambda: CustomLoopGRU(2), "overrides inner_loop"),
    ],
)
def test_unsupported_layer_is_skipped_with_a_warning(engine_calls, build, message):
    with pytest.warns(UserWarning, match=message):
        layer = fastlstm.keras.accelerate(build())
    assert layer(np.ones((1, 2, 3), "float32")).shape == (1, 2)
    assert not engine_calls


def test_layer_on_a_gpu_is_skipped_with_a_warning(monkeypatch):
    monkeypatch.setattr(fastlstm.keras._backends.get_backend(), "has_gpu", lambda: True)
    with pytest.warns(UserWarning, match="runs on a GPU"):
        assert "inner_loop" not in vars(fastlstm.keras.accelerate(layers.LSTM(2)))


@backend_independent
def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="model is a str"):
        fastlstm.keras.accelerate("model.keras")
    with pytest.raises(ValueError, match="precision is 'int4'"):
        fastlstm.keras.accelerate(layers.LSTM(2), "int4")


@pytest.mark.parametrize("calls_backward", [False, True])
def test_repeated_calls_do_not_leak_memory(calls_backward):
    model = fastlstm.keras.accelerate(keras.Sequential([keras.Input((20, 8)), layers.LSTM(32)]))
    model.compile("sgd", "mse")
    x = np.ones((16, 20, 8), "float32")
    y = np.ones((16, 32), "float32")
    if calls_backward:
        assert_memory_is_flat(lambda: model.train_on_batch(x, y))
    else:
        assert_memory_is_flat(lambda: model(x, training=True))
