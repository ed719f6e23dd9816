"""Each back end's automatic differentiation through an accelerated layer."""

import os

import pytest
from keras import layers, ops

from tests.keras.backends import BACKEND, require_backend
from tests.keras.comparison import assert_matches_keras, make_input
from tests.support.frameworks import import_or_skip
from tests.support.platforms import run_python


def compute_saliency(layer, x):
    if BACKEND == "jax":
        return import_or_skip("jax").grad(lambda x: layer(x).sum())(x)
    if BACKEND == "torch":
        return import_or_skip("torch").autograd.grad(layer(x.requires_grad_()).sum(), x)
    tf = import_or_skip("tensorflow")

    def compute_gradients():
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = layer(x)
        return tape.gradient(y, x), tape.gradient(y, layer.cell.kernel)

    return compute_gradients(), tf.function(compute_gradients)()


def test_input_gradient_outside_training_matches_keras():
    layer = layers.LSTM(6)
    x = ops.convert_to_tensor(make_input())
    layer.build(x.shape)
    assert_matches_keras(lambda convert: compute_saliency(convert(layer), x))


@require_backend("tensorflow")
def test_tensorflow_first_derivatives_match_keras_and_second_derivatives_raise():
    tf = import_or_skip("tensorflow")
    layer = layers.LSTM(2)
    x = tf.constant(make_input())
    layer(x)

    def compute_first_derivatives(convert):
        convert(layer)
        function = tf.function(lambda x: layer(x, training=True))
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            traced_y = function(x)
            eager_y = layer(x)
        return tape.gradient(traced_y, [x, layer.cell.kernel]), tape.batch_jacobian(eager_y, x)

    def differentiate_penalty():
        with tf.GradientTape() as outer_tape:
            with tf.GradientTape() as inner_tape:
                inner_tape.watch(x)
                y = layer(x)
            loss = tf.reduce_sum(y) + tf.norm(inner_tape.gradient(y, x))
        return outer_tape.gradient(loss, layer.cell.kernel)

    assert_matches_keras(compute_first_derivatives)  # It leaves `layer` accelerated.
    for function in (differentiate_penalty, tf.function(differentiate_penalty)):
        with pytest.raises((ValueError, tf.errors.OpError), match="no second derivatives"):
            function()


@require_backend("jax")
def test_nnx_transformations_match_keras():
    import_or_skip("flax")
    code = """
        import jax, keras, numpy as np, fastlstm.keras
        from flax import nnx
        from keras import layers
        x = np.random.default_rng(0).standard_normal((4, 6, 3), np.float32)

        class Model(nnx.Module):
            def __init__(self, convert):
                keras.utils.set_random_seed(0)
                self.rnn = layers.Bidirectional(layers.GRU(2, return_sequences=True))
                self.network = keras.Sequential([
                    keras.Input((6, 4)), layers.SimpleRNN(3, return_sequences=True), layers.LSTM(5)
                ])
                convert(self.rnn)(x)
                convert(self.network)

            def __call__(self, x):
                return self.network(self.rnn(x)).sum()

        def run_model(convert):
            model = Model(convert)
            differentiate = nnx.grad(lambda model: model(x), argnums=nnx.DiffState(0, is_float))
            gradients = [differentiate(model), nnx.jit(differentiate)(model)]
            assert all(gradient.any() for gradient in jax.tree.leaves(gradients))
            clone = nnx.clone(model)
            nnx.update(clone, jax.tree.map(lambda weight: weight / 2, nnx.state(clone, is_float)))
            return jax.tree.leaves([gradients, clone(x), model(x)])

        def is_float(path, variable):
            return variable.dtype == "float32"

        expected = run_model(lambda layer: layer)
        backend = fastlstm.keras._backends.get_backend()
        run_layer = backend.run_layer
        calls = []
        backend.run_layer = lambda call: calls.append(call.config.cell) or run_layer(call)
        for pair in zip(run_model(fastlstm.keras.accelerate), expected, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-5, equal_nan=False)
        assert set(calls) == {"LSTM", "GRU", "RNN"}
    """
    environment = os.environ | {"KERAS_NNX_ENABLED": "true", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    result = run_python(code, timeout=300, env=environment)
    assert result.returncode == 0, result.stderr
