"""Imported layers, models and files, compared with Keras 3."""

import json
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlstm
from fastlstm import interop
from tests.interop.checks import as_array, assert_values_close, randomize_weights
from tests.support.assertions import assert_array_equal
from tests.support.frameworks import import_or_skip
from tests.support.problems import join_state, sample_normal, split_state

torch = import_or_skip("torch")  # The backend, which Keras needs in order to be imported
keras = import_or_skip("keras")
layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*destroy the mask")

X = sample_normal(4, 5, 3)
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)
DEFAULT_ASSUMPTIONS = {
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "go_backwards": False,
}


def build_layer(layer):
    layer(X)
    return randomize_weights(layer)


def build_sequential(*members, shape=(None, 3)):
    return randomize_weights(keras.Sequential([keras.Input(shape), *members]))


def build_functional(*members, shape=(None, 3)):
    inputs = value = keras.Input(shape)
    for member in members:
        value = member(value)
    return randomize_weights(keras.Model(inputs, value))


def make_importers(model, directory, suffixes=(".keras", ".h5")):
    """Saves `model`, and returns one function per import path: from memory and from each file."""
    for suffix in suffixes:
        model.save(directory / f"model{suffix}")
    readers = [partial(interop.read_model, directory / f"model{suffix}") for suffix in suffixes]
    return [lambda: interop.from_keras(model), *readers]


@settings(max_examples=70)
@given(data=st.data())
def test_random_layers_match_keras(data):
    def draw_choice(*values):
        return data.draw(st.sampled_from(values))

    layer_class = draw_choice(layers.LSTM, layers.GRU, layers.SimpleRNN)
    shared_options = {"return_sequences": draw_choice(True, False), "return_state": True}
    shared_options |= {"reset_after": draw_choice(True, False)} if layer_class is layers.GRU else {}

    def draw_layer(go_backwards):
        functions = ["tanh", "relu", "linear", "elu", "leaky_relu", "softsign", "softplus"]
        options = {"activation": draw_choice(*functions), "use_bias": draw_choice(True, False)}
        if layer_class is not layers.SimpleRNN:
            options["recurrent_activation"] = draw_choice("sigmoid", "hard_sigmoid")
        options["zero_output_for_mask"] = draw_choice(False, True)
        return layer_class(2, go_backwards=go_backwards, **options, **shared_options)

    source = draw_layer(draw_choice(False, True))
    directions = draw_choice(1, 2)
    if directions == 2:
        mode = draw_choice("concat", "sum", "ave", "mul", None)
        source = layers.Bidirectional(
            source, mode, backward_layer=draw_layer(not source.go_backwards)
        )
    layer = interop.from_keras(build_layer(source))
    mask = draw_choice(None, MASK)
    state_count = len(layer.config.state_widths)
    state = draw_choice(0, 0.5) * sample_normal(directions, state_count, 4, 2)
    expected = source(
        X,
        initial_state=list(torch.from_numpy(state).flatten(0, 1)),
        mask=None if mask is None else torch.from_numpy(mask),
    )
    y, final_state = layer(X, join_state(list(state.swapaxes(0, 1))), mask=mask)
    results = [
        *split_state(y),
        *(part[direction] for direction in range(directions) for part in split_state(final_state)),
    ]
    for result, expected_part in zip(results, expected, strict=True):
        assert_values_close(result, expected_part)


def test_masked_step_repeats_the_output_unless_bidirectional():
    x = X[0, :4]
    lstm = build_layer(layers.LSTM(2, return_sequences=True))
    for steps in [{"mask": [1, 1, 1, 0]}, {"lengths": 3}]:
        y, (h, _) = interop.from_keras(lstm)(x, **steps)
        assert y[2].all()
        assert_values_close([y[3], h[0]], [y[2], y[2]], 0)
        y, (h, _) = interop.from_keras(build_layer(layers.Bidirectional(lstm)))(x, **steps)
        assert not y[3].any()
        assert_values_close(h[0], y[2, :2], 0)


def test_leading_masked_steps_output_zeros_despite_an_initial_state():
    lstm = build_layer(layers.LSTM(2, return_sequences=True))
    layer = interop.from_keras(lstm)
    mask = MASK[:, 3:]
    state = layer(X[:, :3], mask=MASK[:, :3])[1]
    initial_state = [torch.from_numpy(part[0]) for part in state]
    y = layer(X[:, 3:], state, mask=mask)[0]
    assert_values_close(y, lstm(X[:, 3:], initial_state=initial_state, mask=torch.from_numpy(mask)))
    assert_values_close(y, layer(X, mask=MASK)[0][:, 3:] * mask.cumsum(1).astype(bool)[..., None])


@pytest.mark.parametrize("supports_masking", [(False, True), (True, False), (True, True)])
def test_supports_masking_is_read_from_live_layers(supports_masking, monkeypatch):
    members = [layers.GRU(3, return_sequences=True) for _ in range(3)]
    for member, flag in zip(members, supports_masking, strict=False):
        member.supports_masking = flag
    model = build_sequential(layers.Embedding(9, 3, mask_zero=True), *members, shape=(5,))
    tokens = MASK * 4
    monkeypatch.setattr(keras, "__version__", "3.99.0")
    assert_values_close(interop.from_keras(model)(tokens)[0], model(tokens))


def test_caller_mask_applies_to_a_layer_with_ignores_mask():
    first = layers.LSTM(3, return_sequences=True)
    tokens = np.array([[1, 0, 3, 4, 4]])
    first.supports_masking = False
    source = build_sequential(
        layers.Embedding(9, 3, mask_zero=True), first, layers.LSTM(2), shape=(None,)
    )
    model = interop.from_keras(source)
    mask = MASK[:1]
    assert model[2].habits.ignores_mask
    assert_values_close(model(tokens, mask=mask)[0], source(tokens[:, :3]))
    assert_values_close(model.forward(tokens, mask=mask)[0], source(tokens[:, :3]))
    assert_values_close(model[2](X[:1], mask=mask)[0], source.layers[2](X[:1, :3]))


@pytest.mark.parametrize("shape", ["spatial", None, (None, 1, 8), (1, None, None), (8, 8, 1), (8,)])
def test_dropout_mask_is_shared_along_the_same_axes_as_in_keras(shape, tmp_path):
    def find_varying_axes(y):
        return [np.diff(as_array(y), axis=axis).any() for axis in range(3)]

    is_spatial = shape == "spatial"
    layer = (
        layers.SpatialDropout1D(0.5, seed=1) if is_spatial else layers.Dropout(0.5, shape, seed=1)
    )
    model = build_sequential(layer, shape=(8, 8))
    x = np.ones((8, 8, 8), np.float32)
    for import_model in make_importers(model, tmp_path):
        assert find_varying_axes(import_model().forward(x, seed=0)[0]) == find_varying_axes(
            model(x, training=True)
        )


def test_pytorch_gru_imported_through_keras_matches_pytorch():
    gru = torch.nn.GRU(3, 4, 2, batch_first=True)
    model = build_sequential(*(layers.GRU(4, return_sequences=True) for _ in range(2)))
    for layer, weights in zip(model.layers, gru.all_weights, strict=True):
        kernel, recurrent_kernel, input_bias, recurrent_bias = (
            as_array(torch.cat([array[4:8], array[:4], array[8:]])) for array in weights
        )
        layer.set_weights([kernel.T, recurrent_kernel.T, np.stack([input_bias, recurrent_bias])])
    assert_values_close(interop.from_keras(model)(X)[0], gru(torch.from_numpy(X))[0])


def make_tagger_layers():
    return [
        layers.Embedding(9, 3, mask_zero=True),
        layers.Dropout(0.5),
        layers.Bidirectional(layers.LSTM(2, return_sequences=True, dropout=0.2), "ave"),
        keras.Sequential([layers.GRU(3, return_sequences=True), layers.Dense(3, "relu")]),
        layers.SimpleRNN(2, return_sequences=True, go_backwards=True),
        layers.TimeDistributed(layers.Dense(4, "softmax")),
    ]


def make_forecaster_layers():
    return [
        layers.Masking(-1.0),
        layers.RNN([layers.LSTMCell(2), layers.LSTMCell(2)], return_sequences=True),
        layers.GRU(3, recurrent_activation="hard_sigmoid", recurrent_dropout=0.1),
        layers.Dense(2, use_bias=False),
        layers.Activation("sigmoid"),
    ]


def make_nested_layers():
    leading_layers = keras.Sequential([layers.Dense(3), layers.SpatialDropout1D(0.1)])
    return [layers.Masking(-1.0), leading_layers, layers.LSTM(2)]


def make_time_distributed_layers():
    return [layers.Masking(-1.0), layers.TimeDistributed(layers.Dense(3)), layers.LSTM(2)]


@pytest.mark.parametrize("build", [build_sequential, build_functional])
@pytest.mark.parametrize(
    "make_layers",
    [make_tagger_layers, make_forecaster_layers, make_nested_layers, make_time_distributed_layers],
)
def test_chains_match_keras(build, make_layers, tmp_path):
    x = (
        MASK * np.arange(1, 6)
        if make_layers is make_tagger_layers
        else np.where(MASK[..., None], X, -1)
    )
    model = build(*make_layers(), shape=(5, *x.shape[2:]))
    # Before 3.16, a Functional model's masks are operations, which the legacy format cannot hold.
    for import_model in make_importers(
        model, tmp_path, [".keras", *[".h5"] * (build is build_sequential)]
    ):
        import_model().save(tmp_path / "model.safetensors")
        assert_values_close(fastlstm.load(tmp_path / "model.safetensors")(x)[0], model(x))


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".weights.h5"])
def test_read_layers_preserves_layer_names_and_order(suffix, tmp_path):
    layer_classes = [layers.SimpleRNN, *[layers.LSTM, layers.GRU] * 2, *[layers.LSTM] * 10]
    members = [
        layer_class(3, return_sequences=True, name=f"n{99 - index}")
        for index, layer_class in enumerate(layer_classes)
    ]
    members.insert(3, layers.Bidirectional(layers.GRU(3, return_sequences=True), "mul", name="b"))
    members.insert(
        5, layers.RNN([layers.GRUCell(3) for _ in "ab"], return_sequences=True, name="s")
    )
    model = build_functional(layers.LayerNormalization(), *members)
    path = tmp_path / f"model{suffix}"
    (model.save_weights if suffix == ".weights.h5" else model.save)(path)
    assume = DEFAULT_ASSUMPTIONS | {"merge_mode": "mul"} if suffix == ".weights.h5" else None
    imported_layers = interop.read_layers(path, assume)
    assert list(imported_layers) == [member.name for member in members]
    for member in members:
        assert_values_close(imported_layers[member.name](X)[0], member(X))


def test_weights_only_file_requires_each_missing_option(tmp_path):
    assume = {"recurrent_activation": "hard_sigmoid", "reset_after": False, "go_backwards": True}
    assume |= {"activation": "relu", "return_sequences": False}
    model = build_sequential(layers.GRU(2, use_bias=False, name="g", **assume))
    path = tmp_path / "a.weights.h5"
    model.save_weights(path)
    for missing_key in ["activation", "recurrent_activation", "reset_after", "go_backwards"]:
        with pytest.raises(ValueError, match=f"does not specify {missing_key}. .*assume="):
            interop.read_layers(
                path, {key: value for key, value in assume.items() if key != missing_key}
            )
    with pytest.raises(ValueError, match="keras_version"):
        interop.read_layers(path, assume)
    assert_values_close(
        interop.read_layers(path, assume | {"keras_version": 3})["g"](X)[0], model(X)
    )


def test_assume_cannot_override_a_stored_option(tmp_path):
    build_sequential(layers.LSTM(2)).save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="unused keys"):
        interop.read_layers(tmp_path / "model.keras", {"activation": "relu"})


def test_layers_inside_a_subclassed_model_are_found(tmp_path):
    class Encoder(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.core = layers.LSTM(2, return_sequences=True, name="core")

        def call(self, x):
            return self.core(x)

    model = build_layer(Encoder())
    model.save(tmp_path / "model.keras")
    imported_layers = interop.read_layers(tmp_path / "model.keras", DEFAULT_ASSUMPTIONS)
    assert_values_close(imported_layers["core"](X)[0], model(X))
    with pytest.raises(ValueError, match="Encoder"):
        interop.read_model(tmp_path / "model.keras")


def test_sibling_cells_are_imported_as_separate_layers(tmp_path):
    class CellPair(keras.Model):
        def __init__(self):
            super().__init__()
            self.cells = [layers.GRUCell(3), layers.GRUCell(3)]

        def call(self, x):
            return [cell(x[:, 0], [0 * x[:, 0]])[0] for cell in self.cells]

    model = build_layer(CellPair())
    model.save_weights(tmp_path / "model.weights.h5")
    imported_layers = interop.read_layers(tmp_path / "model.weights.h5", DEFAULT_ASSUMPTIONS)
    for layer, expected in zip(imported_layers.values(), model(X), strict=True):
        assert_values_close(layer.stream(4).step(X[:, 0]), expected)


@pytest.mark.parametrize(("policy", "dtype"), [("float64", "float64"), ("bfloat16", "float32")])
def test_weights_are_imported_without_precision_loss(policy, dtype, tmp_path):
    model = build_sequential(
        layers.SimpleRNN(2, recurrent_initializer="zeros", dtype=policy, name="rnn")
    )
    model.save(tmp_path / "model.keras")
    kernel = model.get_weights()[0].astype(dtype)
    for layer in [
        interop.read_layers(tmp_path / "model.keras")["rnn"],
        interop.from_keras(model)[0],
    ]:
        assert_array_equal(layer.params["weight_ih_l0"], kernel.T, strict=True)


def test_stateful_layer_requires_passes_state(tmp_path):
    model = keras.Sequential([keras.Input(batch_shape=X.shape), layers.LSTM(2, stateful=True)])
    randomize_weights(model).save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"stateful.*passes_state"):
        interop.read_model(tmp_path / "model.keras")
    imported = interop.read_model(tmp_path / "model.keras", {"passes_state": True})
    state = None
    for _ in range(2):
        y, state = imported(X, state)
        assert_values_close(y, model(X))


class LSTM(layers.LSTM):
    def call(self, sequences, initial_state=None):
        return 2 * super().call(sequences, initial_state)


class DoublingCell(layers.GRUCell):
    def call(self, x, states, training=False):
        return super().call(2 * x, states)


@pytest.mark.parametrize(
    ("build_source", "message"),
    [
        (lambda: layers.LSTM(2, activation="gelu"), "gelu"),
        (lambda: LSTM(2), r"test_keras\.LSTM"),
        (lambda: layers.RNN(DoublingCell(2)), "DoublingCell"),
        (lambda: layers.RNN([layers.GRUCell(2), layers.GRUCell(3)]), "differ"),
        (lambda: layers.Bidirectional(layers.RNN([layers.GRUCell(2), layers.GRUCell(2)])), "stack"),
        (
            lambda: layers.Bidirectional(
                layers.GRU(2), backward_layer=layers.LSTM(2, go_backwards=True)
            ),
            "differ",
        ),
    ],
)
def test_unsupported_recurrent_layer_is_rejected(build_source, message, tmp_path):
    unsupported_layer = build_source()
    model = build_sequential(
        layers.GRU(3, return_sequences=True, name="supported"), unsupported_layer
    )
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=message):
        interop.from_keras(unsupported_layer)
    with pytest.raises(ValueError, match=message):
        interop.read_layers(tmp_path / "model.keras")
    assert list(
        interop.read_layers(tmp_path / "model.keras", {unsupported_layer.name: {"skip": True}})
    ) == ["supported"]


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".weights.h5"])
def test_convolutional_lstm_is_rejected(suffix, tmp_path):
    model = build_sequential(layers.ConvLSTM1D(2, 1, name="conv"), shape=(5, 2, 3))
    (model.save_weights if suffix == ".weights.h5" else model.save)(tmp_path / f"a{suffix}")
    with pytest.raises(ValueError, match=r"'conv'.*(ConvLSTM1D|expected 2 axes for an LSTM)"):
        interop.read_layers(tmp_path / f"a{suffix}")


@pytest.mark.parametrize(
    ("build_source", "message"),
    [
        (lambda: layers.Conv1D(3, 1, name="front"), "'front' is a Conv1D"),
        (lambda: layers.Lambda(lambda x: x + 1, (None, 3), name="code"), "'code' is a Lambda"),
        (lambda: layers.Dense(3, "silu"), "silu"),
        (
            lambda: layers.TimeDistributed(layers.Dropout(0.5, (None, 1))),
            "noise_shape is .* inside TimeDistributed",
        ),
        (lambda: layers.Dense(3, lora_rank=1), "lora_rank"),
    ],
)
def test_unsupported_feedforward_layer_is_rejected_by_name(build_source, message, tmp_path):
    for import_model in make_importers(build_sequential(build_source(), layers.LSTM(2)), tmp_path):
        with pytest.raises(ValueError, match=message):
            import_model()


def test_time_distributed_recurrent_layer_requires_read_layers(tmp_path):
    model = build_sequential(layers.TimeDistributed(layers.GRU(2), name="words"), shape=X.shape)
    for import_model in make_importers(model, tmp_path):
        with pytest.raises(ValueError, match="inside TimeDistributed"):
            import_model()
    layer = interop.read_layers(tmp_path / "model.keras")["words"]
    assert_values_close(layer(X)[0], model(X[None])[0])


def call_layer_twice(x):
    gru = layers.GRU(3, return_sequences=True)
    return gru(gru(x))


def call_with_custom_mask(x):
    mask = keras.ops.any(keras.ops.not_equal(x, 7), axis=-1)
    return layers.GRU(2)(layers.Masking()(x), mask=mask)


@pytest.mark.parametrize(
    "build",
    [
        call_layer_twice,
        call_with_custom_mask,
        lambda x: layers.GRU(2)(2 * x),
        lambda x: [layers.GRU(2)(x), layers.LSTM(2)(x)],
        lambda x: layers.Dense(1)(layers.LSTM(2, return_state=True)(x)[2]),
        lambda x: layers.GRU(2)(x, initial_state=layers.GRU(2)(x)),
        lambda x: layers.GRU(2)(layers.Dropout(0.5)(x, training=True)),
    ],
)
def test_model_that_is_not_a_linear_chain_is_rejected(build, tmp_path):
    inputs = keras.Input((5, 3))
    for import_model in make_importers(keras.Model(inputs, build(inputs)), tmp_path, [".keras"]):
        with pytest.raises(ValueError, match=r"not a linear chain|Multiply"):
            import_model()


def build_call_model(layer, *arguments, leading_layers=(), **keywords):
    inputs = value = keras.Input(batch_shape=X.shape)
    for member in leading_layers:
        value = member(value)
    return randomize_weights(keras.Model(inputs, layer(value, *arguments, **keywords)))


def build_nested_model(*members):
    return keras.Sequential([keras.Input((5, 3)), *members], name="inner")


NONZERO_STATE = torch.ones(4, 2)
MASK_TENSOR = torch.from_numpy(MASK)


@pytest.mark.parametrize(
    "build_source",
    [
        lambda: build_call_model(layers.LSTM(2), initial_state=[NONZERO_STATE, NONZERO_STATE]),
        lambda: build_call_model(layers.LSTM(2), [0 * NONZERO_STATE, NONZERO_STATE]),
        lambda: build_call_model(
            layers.Bidirectional(layers.GRU(2)), initial_state=[NONZERO_STATE, -NONZERO_STATE]
        ),
        lambda: build_call_model(
            build_nested_model(build_call_model(layers.GRU(2), initial_state=NONZERO_STATE.numpy()))
        ),
    ],
)
def test_constant_initial_state_requires_passes_state(build_source, tmp_path):
    for import_model in [
        *make_importers(build_source(), tmp_path),
        lambda: interop.read_layers(tmp_path / "model.keras"),
        lambda: interop.read_layers(tmp_path / "model.h5"),
    ]:
        with pytest.raises(ValueError, match=r"constant initial_state.*passes_state"):
            import_model()


def test_constant_arguments_passed_by_the_caller_match_keras(tmp_path):
    model = build_call_model(layers.GRU(2), initial_state=NONZERO_STATE)
    imported = interop.from_keras(model, {"passes_state": True})
    assert_values_close(imported(X, [NONZERO_STATE[None]])[0], model(X))
    model = build_call_model(layers.GRU(2, name="gru"), mask=MASK_TENSOR)
    model.save(tmp_path / "model.keras")
    layer = interop.read_layers(tmp_path / "model.keras", {"passes_mask": True})["gru"]
    assert_values_close(layer(X, mask=MASK)[0], model(X))


@pytest.mark.parametrize(
    ("build_source", "name", "assume_key"),
    [
        (lambda: build_call_model(layers.GRU(2), mask=MASK_TENSOR), "mask", "passes_mask"),
        (lambda: build_call_model(layers.GRU(2), None, MASK_TENSOR), "mask", "passes_mask"),
        (
            lambda: build_call_model(build_nested_model(layers.GRU(2)), mask=MASK_TENSOR),
            "mask",
            "passes_mask",
        ),
        (
            lambda: build_call_model(layers.GRU(2, dropout=0.5), training=1),
            "training",
            "calls_forward",
        ),
        (
            lambda: build_call_model(build_nested_model(layers.GRU(2, dropout=0.5)), training=True),
            "training",
            "calls_forward",
        ),
    ],
)
def test_constant_mask_or_training_argument_requires_confirmation(
    build_source, name, assume_key, tmp_path
):
    for import_model in make_importers(build_source(), tmp_path):
        with pytest.raises(ValueError, match=f"called with {name}="):
            import_model()
    for file in ("model.keras", "model.h5"):
        with pytest.raises(ValueError, match=assume_key):
            interop.read_layers(tmp_path / file)
        assert len(interop.read_layers(tmp_path / file, {assume_key: True})) == 1


@pytest.mark.parametrize(
    "keywords", [{"initial_state": 0 * NONZERO_STATE}, {"mask": MASK_TENSOR | True}]
)
def test_constant_argument_that_replaces_the_propagated_mask_is_rejected(keywords):
    with pytest.raises(ValueError, match=f"called with {next(iter(keywords))}="):
        interop.from_keras(
            build_call_model(layers.GRU(2), leading_layers=[layers.Masking()], **keywords)
        )


def test_unknown_call_argument_is_rejected(tmp_path):
    h5py = import_or_skip("h5py")
    build_call_model(layers.GRU(2)).save(path := tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][-1]["inbound_nodes"][0]["kwargs"]["warm_up"] = 0
        file.attrs["model_config"] = json.dumps(config)
    for import_model in (interop.read_model, interop.read_layers):
        with pytest.raises(ValueError, match=r"called with .*warm_up"):
            import_model(path)


@pytest.mark.parametrize(
    "build_source",
    [
        lambda: build_call_model(layers.GRU(2), None, mask=None, training=False),
        lambda: build_call_model(
            layers.LSTM(2), initial_state=[0 * NONZERO_STATE] * 2, mask=MASK_TENSOR | True
        ),
        lambda: build_call_model(
            layers.GRU(2), leading_layers=[layers.Masking()], mask=None, training=None
        ),
        lambda: build_call_model(build_nested_model(layers.GRU(2, dropout=0.5)), training=False),
        lambda: build_call_model(lambda x: layers.GRU(2)(sequences=x)),
    ],
)
def test_call_arguments_without_effect_are_accepted(build_source, tmp_path):
    model = build_source()
    x = X * MASK[..., None]
    for import_model in make_importers(model, tmp_path, [".keras"]):
        assert_values_close(import_model()(x)[0], model(x))
    assert len(interop.read_layers(tmp_path / "model.keras")) == 1


def test_explicit_chain_mask_applies_to_each_layer_called_with_it(tmp_path):
    inputs = keras.Input((5,))
    tokens = MASK * np.arange(1, 6)
    mask = keras.ops.not_equal(inputs, 0)
    value = layers.Embedding(9, 3, mask_zero=True)(inputs)
    value = layers.GRU(3, return_sequences=True)(value, mask=mask)
    model = randomize_weights(keras.Model(inputs, layers.LSTM(2)(value, mask=mask)))
    for import_model in make_importers(model, tmp_path, [".keras"]):
        assert_values_close(import_model()(tokens)[0], model(tokens))


def test_state_from_another_layer_needs_no_confirmation(tmp_path):
    inputs = keras.Input((5, 3))
    state = layers.GRU(2, name="encoder")(inputs)
    outputs = layers.GRU(2, name="decoder")(inputs, initial_state=state, training=True)
    model = randomize_weights(keras.Model(inputs, outputs))
    model.save(tmp_path / "model.keras")
    encoder, decoder = interop.read_layers(tmp_path / "model.keras").values()
    assert_values_close(decoder(X, encoder(X)[1])[0], model(X))


def test_mixed_dropout_rates_warn():
    backward = layers.GRU(2, go_backwards=True, dropout=0.4)
    with pytest.warns(UserWarning, match="different dropout rates"):
        interop.from_keras(
            build_layer(layers.Bidirectional(layers.GRU(2), backward_layer=backward))
        )


def test_unbuilt_layer_and_non_keras_object_are_rejected():
    with pytest.raises(ValueError, match="not built"):
        interop.from_keras(layers.LSTM(2))
    with pytest.raises(TypeError, match="read_layers"):
        interop.from_keras("model.keras")
