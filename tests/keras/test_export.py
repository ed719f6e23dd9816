"""Saved and exported models do not depend on fastlstm."""

import copy
import pickle
import zipfile
from functools import partial

import keras
import pytest
from keras import layers

import fastlstm.keras
from tests.keras.backends import BACKEND, backend_independent, require_backend
from tests.keras.comparison import TOKENS, build_text_model
from tests.support.assertions import assert_allclose
from tests.support.frameworks import import_or_skip

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


@backend_independent
def test_saved_files_do_not_reference_fastlstm(engine_calls, tmp_path):
    model = build_text_model()
    config = model.get_config()
    path = tmp_path / "model.keras"
    expected = fastlstm.keras.accelerate(model, "int16").predict(TOKENS, verbose=0)
    assert model.get_config() == config
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        assert not any(b"fastlstm" in archive.read(name) for name in archive.namelist())
    assert b"fastlstm" not in pickle.dumps(model)
    engine_calls.clear()
    for restored in (keras.saving.load_model(path), copy.deepcopy(model)):
        assert_allclose(restored.predict(TOKENS, verbose=0), expected, atol=1e-5)
    assert not engine_calls


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"strict": True}] if BACKEND == "torch" else [{}])
def test_exported_models_run_without_the_engine(engine_calls, tmp_path, options):
    x = TOKENS[:1, :, None].astype("float32")
    model = keras.Sequential([keras.Input((7, 1), 1), layers.Bidirectional(layers.GRU(5))])
    expected = fastlstm.keras.accelerate(model).predict(x, verbose=0)
    engine_calls.clear()
    if BACKEND == "torch":
        model.export(tmp_path / "model.pt2", "torch", verbose=False, **options)
        torch = import_or_skip("torch")
        actual = torch.export.load(tmp_path / "model.pt2").module()(torch.tensor(x)).detach()
    else:
        tf = import_or_skip("tensorflow")
        model.export(tmp_path, verbose=False)
        loaded = tf.saved_model.load(tmp_path)
        actual = loaded.serve(x)
    assert_allclose(actual, expected, atol=1e-5)
    assert not engine_calls
    model(x)
    assert engine_calls


@pytest.fixture
def lstm_model():
    return fastlstm.keras.accelerate(keras.Sequential([keras.Input((7, 1)), layers.LSTM(5)]))


def make_tf_function(function):
    tf = import_or_skip("tensorflow")
    return tf.function(function, input_signature=[tf.TensorSpec((None, 7, 1))], autograph=False)


def save_concrete_function(model, caller, directory):
    """Saves a module in which `caller` reaches a concrete function of `model`."""
    tf = import_or_skip("tensorflow")
    function = make_tf_function(lambda x: model(x)).get_concrete_function()
    signatures = {
        "signature": function,
        "function": make_tf_function(lambda x: 1 * function(x)),
        "cond": make_tf_function(
            lambda x: tf.cond(tf.size(x) > 0, partial(function, x), lambda: x[:, :5, 0])
        ),
        "map_fn": make_tf_function(lambda x: tf.map_fn(lambda item: function(item[None])[0], x)),
        "attribute": None,
    }
    module = tf.Module()
    module.model = model
    if caller == "attribute":
        module.function = function
    tf.saved_model.save(module, directory, signatures[caller])


@require_backend("tensorflow")
@pytest.mark.parametrize("caller", ["signature", "function", "cond", "map_fn", "attribute"])
def test_saving_a_concrete_function_raises_until_restore(lstm_model, tmp_path, caller):
    tf = import_or_skip("tensorflow")
    x = tf.constant(TOKENS[..., None], tf.float32)
    expected = lstm_model(x)
    with pytest.raises((ValueError, AssertionError), match=r"fastlstm\.keras\.restore"):
        save_concrete_function(lstm_model, caller, tmp_path)
    save_concrete_function(fastlstm.keras.restore(lstm_model), caller, tmp_path)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path)
    loaded_function = (
        loaded.function if caller == "attribute" else loaded.signatures["serving_default"]
    )
    assert_allclose(tf.nest.flatten(loaded_function(x))[0], expected, atol=1e-5)


@require_backend("tensorflow")
def test_saving_a_tf_function_retraces_it_without_the_engine(lstm_model, tmp_path):
    tf = import_or_skip("tensorflow")
    x = tf.constant(TOKENS[..., None], tf.float32)
    lstm_model.predict(x, verbose=0)
    function = make_tf_function(lambda x: lstm_model(x))
    function(x)
    tf.saved_model.save(lstm_model, tmp_path, function)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
