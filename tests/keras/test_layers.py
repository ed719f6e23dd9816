"""Accelerated layers give the same outputs and weight updates as Keras's."""

from dataclasses import dataclass
from itertools import product

import keras
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers, ops

import fastlstm.keras
from tests.keras.backends import BACKEND, backend_independent, select_cases
from tests.keras.comparison import (
    BATCH_SIZE,
    LAYER_CLASSES,
    STEP_COUNT,
    assert_matches_keras,
    flatten_to_numpy,
    identity,
    make_input,
    make_padded_input,
)
from tests.support.assertions import assert_close
from tests.support.platforms import requires_int16_kernels
from tests.support.problems import sample_normal

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


@dataclass
class ModelSpec:
    layer_class: type
    options: dict
    merge_mode: str | None = None  # None for a unidirectional layer
    has_mask: bool = False
    has_initial_state: bool = False

    def build_model(self):
        keras.utils.set_random_seed(0)
        layer = self.layer_class(6, **self.options, seed=1, bias_initializer="random_normal")
        state_count = 2 if self.layer_class is layers.LSTM else 1
        if self.merge_mode:
            layer = layers.Bidirectional(layer, self.merge_mode)
            state_count *= 2
        x = keras.Input((STEP_COUNT, 3), batch_size=BATCH_SIZE)
        state = None
        if self.has_initial_state:
            state = [layers.Dense(6)(x[:, step]) for step in range(state_count)]
        mask = ops.any(ops.not_equal(x, 0), -1) if self.has_mask else None
        outputs = keras.tree.flatten(layer(layers.Dense(3)(x), initial_state=state, mask=mask))
        flat_outputs = [ops.reshape(output, (BATCH_SIZE, -1)) for output in outputs]
        return keras.Model(x, ops.concatenate(flat_outputs, 1))


@st.composite
def model_specs(draw):
    layer_class = draw(st.sampled_from(LAYER_CLASSES))
    flags = ["return_sequences", "return_state", "go_backwards", "stateful", "use_bias"]
    options = {name: draw(st.booleans()) for name in [*flags, "zero_output_for_mask", "unroll"]}
    options["dropout"] = draw(st.sampled_from([0, 0.3]))
    options["recurrent_dropout"] = draw(st.sampled_from([0, 0.4]))
    activations = ["tanh", "tanh", "elu", "softsign"]
    if layer_class is not layers.SimpleRNN:
        activations.append(None)  # A linear SimpleRNN diverges in training.
        options["recurrent_activation"] = draw(st.sampled_from(["sigmoid", "hard_sigmoid"]))
    options["activation"] = draw(st.sampled_from(activations))
    if layer_class is layers.GRU:
        options["reset_after"] = draw(st.booleans())
    merge_mode = draw(st.sampled_from([None, None, "concat", "mul"]))
    has_mask = draw(st.booleans())
    has_initial_state = draw(st.booleans()) and not options["stateful"]
    options["go_backwards"] &= merge_mode is None
    options["unroll"] &= not has_mask
    return ModelSpec(layer_class, options, merge_mode, has_mask, has_initial_state)


def train_model(model, x):
    """Returns the initial output, and the weights and the output after three updates."""
    initial_output = model(x)
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    for _ in range(3):
        model.train_on_batch(x, sample_normal(*initial_output.shape))
    return flatten_to_numpy([initial_output, model.get_weights(), model(x)])


def assert_training_matches_keras(spec, engine_calls):
    x = make_padded_input()
    engine_calls.clear()
    expected = train_model(spec.build_model(), x)
    assert not engine_calls
    assert_close(train_model(fastlstm.keras.accelerate(spec.build_model()), x), expected, 1e-5)
    assert engine_calls


@backend_independent
@settings(max_examples=24, phases=[Phase.generate])
@given(spec=model_specs())
def test_training_matches_keras_for_random_options(engine_calls, spec):
    assert_training_matches_keras(spec, engine_calls)


# Together these set every option of `model_specs`, for the back ends that skip the test above.
@pytest.mark.parametrize(
    "spec",
    [
        ModelSpec(
            layers.LSTM,
            {"return_sequences": True, "return_state": True, "dropout": 0.3},
            merge_mode="mul",
            has_mask=True,
            has_initial_state=True,
        ),
        ModelSpec(
            layers.GRU,
            {"return_sequences": True, "go_backwards": True, "stateful": True}
            | {"recurrent_dropout": 0.4, "recurrent_activation": "hard_sigmoid"},
            has_mask=True,
        ),
        ModelSpec(
            layers.GRU,
            {"reset_after": False, "zero_output_for_mask": True, "activation": "elu"},
            has_mask=True,
            has_initial_state=True,
        ),
        ModelSpec(
            layers.SimpleRNN,
            {"unroll": True, "use_bias": False, "dropout": 0.3, "recurrent_dropout": 0.4},
        ),
    ],
    ids=["bidirectional_lstm", "stateful_gru", "reset_before_gru", "unrolled_rnn"],
)
def test_training_matches_keras(engine_calls, spec):
    assert_training_matches_keras(spec, engine_calls)


@pytest.mark.parametrize(
    ("go_backwards", "unroll"),
    select_cases(
        [(False, False), (True, False), (False, True)], subset=[(True, False), (False, True)]
    ),
)
@pytest.mark.parametrize("zero_output_for_mask", [False, True])
@pytest.mark.parametrize("return_sequences", [False, True])
def test_output_at_masked_steps_matches_keras(
    return_sequences, zero_output_for_mask, go_backwards, unroll
):
    layer = layers.GRU(
        6,
        return_sequences=return_sequences,
        zero_output_for_mask=zero_output_for_mask,
        go_backwards=go_backwards,
        unroll=unroll,
    )
    x = make_padded_input()
    arguments = {"initial_state": [sample_normal(BATCH_SIZE, 6)], "mask": x.any(-1)}
    arguments = keras.tree.map_structure(ops.convert_to_tensor, arguments)
    assert_matches_keras(lambda convert: convert(layer)(x, **arguments))


def test_broadcast_mask_matches_keras():
    layer = layers.GRU(6, return_sequences=True)
    x = make_input()
    mask = ops.convert_to_tensor([[True, False, True, True]])
    try:
        expected = flatten_to_numpy(layer(x, mask=mask))
    except Exception:
        pytest.skip("this back end does not broadcast a mask")
    assert_close(flatten_to_numpy(fastlstm.keras.accelerate(layer)(x, mask=mask)), expected, 1e-6)


POLICIES = ["mixed_bfloat16", "mixed_float16", "float16", "float64"]


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize(
    ("layer_class", "depth", "policy"),
    select_cases(
        product(LAYER_CLASSES, [1, 2, 3], POLICIES),
        subset=[
            (layers.LSTM, 1, "mixed_float16"),
            (layers.GRU, 2, "float16"),
            (layers.LSTM, 3, "mixed_bfloat16"),
            (layers.GRU, 1, "float64"),
            (layers.SimpleRNN, 2, "float64"),
            (layers.LSTM, 3, "float64"),
        ],
    ),
)
def test_dtype_policy_assigned_after_accelerate_matches_keras(layer_class, depth, policy):
    """`depth` 1 assigns the policy to the wrapper, 2 also to its layers, and 3 to their cells."""

    def run_layer(convert):
        keras.utils.set_random_seed(0)
        x = make_input()
        wrapper = convert(layers.Bidirectional(layer_class(6)))
        wrapper(x)
        directions = [wrapper.forward_layer, wrapper.backward_layer]
        for level in [[wrapper], directions, [layer.cell for layer in directions]][:depth]:
            for layer in level:
                layer.dtype_policy = policy
        y = wrapper(x)
        return keras.backend.standardize_dtype(y.dtype), flatten_to_numpy(ops.cast(y, "float32"))

    try:
        expected_dtype, expected = run_layer(identity)
    except Exception:
        pytest.skip("Keras fails with these mixed policies")
    dtype, actual = run_layer(fastlstm.keras.accelerate)
    assert dtype == expected_dtype
    assert_close(actual, expected, 1e-5)


@pytest.mark.skipif(BACKEND == "jax", reason="needs jax_enable_x64")
@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
def test_float64_layer_matches_keras(engine_calls, layer_class):
    def run_layer(convert):
        layer = convert(layer_class(6, recurrent_dropout=0.3, seed=1, dtype="float64"))
        return [layer(make_input(), training=training) for training in (False, True)]

    assert_matches_keras(run_layer, 1e-6)
    assert {config.dtype for config in engine_calls} == {"float64"}


@requires_int16_kernels
@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 1e-3), ("int8", 5e-2)])
def test_quantized_training_is_close_to_float32(engine_calls, precision, tolerance):
    def build_model():
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((20, 64)), layers.LSTM(64)])

    x = sample_normal(8, 20, 64)
    expected = train_model(build_model(), x)
    model = fastlstm.keras.accelerate(build_model(), precision)
    actual = train_model(fastlstm.keras.accelerate(model), x)  # precision=None keeps it.
    assert_close(actual, expected, tolerance)
    assert np.abs(actual[0] - expected[0]).max() > 1e-5
    assert {config.precision for config in engine_calls} == {precision}
