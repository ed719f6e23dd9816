"""Sequential, and the wrappers Last and Pooled."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlstm
from fastlstm import GRU, LSTM, nn
from fastlstm.interop import KerasRecurrent
from tests.support.assertions import assert_allclose, assert_array_equal
from tests.support.platforms import run_python

FLOAT64_OPTIONS = {"dtype": "float64", "seed": 0}


def build_deep_model(wrapper, batch_first):
    options = {"batch_first": batch_first, **FLOAT64_OPTIONS}
    return nn.Sequential(
        nn.Linear(3, 4, **FLOAT64_OPTIONS),
        nn.Activation("tanh"),
        GRU(4, 5, **options),
        nn.Dropout(0.3),
        wrapper(LSTM(5, 4, 2, bidirectional=True, proj_size=3, dropout=0.2, **options)),
        nn.Linear(12 if wrapper is nn.Pooled else 6, 2, **FLOAT64_OPTIONS),
    )


@pytest.mark.parametrize("wrapper", [nn.Last, nn.Pooled, lambda layer: layer])
@pytest.mark.parametrize("layout", ["batch first", "time first", "one sequence"])
def test_gradients_equal_finite_differences(wrapper, layout):
    rng = np.random.default_rng(0)
    model = build_deep_model(wrapper, layout == "batch first")
    leading_shape = {"batch first": (3, 5), "time first": (5, 3), "one sequence": (5,)}[layout]
    x = rng.normal(size=(*leading_shape, 3))
    steps = {
        "lengths": [5, 0, 3] if len(leading_shape) == 2 else 4,
        "mask": rng.random(leading_shape) < 0.8,
    }
    y, (_, (h, _)), tape = model.forward(x, **steps, seed=1)
    dy = rng.normal(size=y.shape)
    dh = rng.normal(size=h.shape)
    grads = model.backward(tape, dy, [None, (dh, None)])

    def compute_loss(x):
        y, (_, (h, _)), _ = model.forward(x, **steps, seed=1)
        return (y * dy).sum() + (h * dh).sum()

    step = 1e-6 * rng.normal(size=x.shape)
    assert (grads.x * step).sum() == pytest.approx(
        (compute_loss(x + step) - compute_loss(x - step)) / 2, rel=1e-5
    )
    assert list(grads.params) == list(model.params)
    for name, value in model.state_dict().items():
        step = 1e-6 * rng.normal(size=value.shape)
        losses = []
        for perturbed in (value + step, value - step, value):
            model.params[name] = perturbed
            losses.append(compute_loss(x))
        expected = (losses[0] - losses[1]) / 2
        assert (grads.params[name] * step).sum() == pytest.approx(expected, rel=1e-5, abs=1e-14)


def test_pooled_concatenates_last_and_mean_output_of_active_steps():
    layer = LSTM(2, 3, bidirectional=True, **FLOAT64_OPTIONS)
    x = np.random.default_rng(0).normal(size=(6, 2, 2))
    unpadded_y = layer(x[:4, 1])[0]
    expected = np.concatenate([unpadded_y[-1, :3], unpadded_y[0, 3:], unpadded_y.mean(0)])
    assert_allclose(nn.Pooled(layer)(x, lengths=[6, 4])[0][1], expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_pooled_maximum_ignores_padding_and_matches_finite_differences(batch_first, tmp_path):
    layer = GRU(2, 3, bidirectional=True, batch_first=batch_first, **FLOAT64_OPTIONS)
    nn.Pooled(layer, maximum=True).save(tmp_path / "pooled")
    pooled = fastlstm.load(tmp_path / "pooled")
    rng = np.random.default_rng(0)
    lengths = [4, 1, 2, 0]
    x, dx = rng.normal(size=(2, 4, 4, 2))
    dy = rng.normal(size=(4, 18))
    y, _, tape = pooled.forward(x, lengths=lengths)
    for batch_index in range(3):
        sequence = x[batch_index] if batch_first else x[:, batch_index]
        unpadded_y = layer(sequence[: lengths[batch_index]])[0]
        assert_array_equal(y[batch_index, 12:], unpadded_y.max(0))
    assert not y[3].any()
    y_plus, y_minus = (pooled(x + step * dx, lengths=lengths)[0] for step in (1e-6, -1e-6))
    expected = ((y_plus - y_minus) * dy).sum() / 2e-6
    assert (pooled.backward(tape, dy).x * dx).sum() == pytest.approx(expected, 1e-6)


@st.composite
def keras_layers(draw, input_size=3, modes=("concat", "sum", "ave", "mul", None), **fixed_options):
    bidirectional = draw(st.booleans())
    layer_class = draw(st.sampled_from([LSTM, GRU]))
    names = ["return_sequences", "go_backwards", "zero_output_for_mask", "ignores_mask"]
    return KerasRecurrent(
        layer_class(
            input_size, 3, batch_first=True, bidirectional=bidirectional, **FLOAT64_OPTIONS
        ),
        merge_mode=draw(st.sampled_from(modes)) if bidirectional else "concat",
        **{name: draw(st.booleans()) for name in names} | fixed_options,
    )


STEP_ARGUMENTS = {
    "lengths": [6, 2, 5],
    "mask": np.array([[0, 1, 0, 1, 1, 0], [1] * 6, [1, 0, 1, 1, 0, 1]]),
}


def assert_matches_unbatched_runs(model, x, steps, tolerance=1e-12):
    active = np.arange(6) < np.array(steps.get("lengths", [6] * 3))[:, None]
    active &= np.array(steps.get("mask", True), bool)
    y = np.array(model(x, **steps)[0])
    for batch_index, sequence_mask in enumerate(active):
        expected = model(x[batch_index, sequence_mask])[0]
        assert_allclose(y[..., batch_index, :], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("wrapper", [nn.Last, nn.Pooled])
@given(layer=keras_layers(), names=st.sampled_from([["lengths"], ["mask"], ["lengths", "mask"]]))
def test_last_and_pooled_of_keras_layer_exclude_masked_steps(wrapper, names, layer):
    x = np.random.default_rng(0).normal(size=(3, 6, 3))
    steps = {name: STEP_ARGUMENTS[name] for name in names}
    assert_matches_unbatched_runs(wrapper(layer), x, steps)
    assert_matches_unbatched_runs(wrapper(layer.quantize("int16")), x, steps, 1e-6)


@settings(max_examples=60)
@given(keras_layers())
def test_pooled_concatenates_final_h_and_mean_output_of_keras_layer(layer):
    x = np.random.default_rng(0).normal(size=(6, 3))
    y, state = layer(x, return_sequences=True)
    y = np.hstack(y) if layer.merge_mode is None else y
    h = state[0] if layer.cell == "LSTM" else state
    assert_allclose(nn.Pooled(layer)(x)[0], np.concatenate([*h, y.mean(0)]))


@pytest.mark.parametrize("wrapper", [nn.Last, nn.Pooled])
@given(layer=keras_layers(dropout=0.2))
def test_gradients_through_wrapped_keras_layer_equal_finite_differences(wrapper, layer):
    rng = np.random.default_rng(0)
    model = wrapper(layer)
    values = layer.state_dict() | {"x": rng.normal(size=(3, 6, 3))}
    direction = {name: rng.normal(size=array.shape) for name, array in values.items()}
    y, _, tape = model.forward(values["x"], **STEP_ARGUMENTS, seed=1)
    dy = rng.normal(size=np.shape(y))
    grads = model.backward(tape, dy)

    def compute_loss(step):
        perturbed = {name: values[name] + step * direction[name] for name in values}
        x = perturbed.pop("x")
        layer.load_state_dict(perturbed)
        return (np.array(model.forward(x, **STEP_ARGUMENTS, seed=1)[0]) * dy).sum()

    derivative = sum(
        (gradient * direction[name]).sum()
        for name, gradient in (grads.params | {"x": grads.x}).items()
    )
    assert derivative == pytest.approx((compute_loss(1e-6) - compute_loss(-1e-6)) / 2e-6, rel=1e-6)


@given(
    st.lists(keras_layers(modes=["sum"], return_sequences=True), min_size=2, max_size=3),
    st.sampled_from([nn.Last, nn.Pooled]),
)
def test_lengths_and_mask_are_reversed_after_go_backwards_member(members, wrapper):
    tokens = np.array([[1, 2, 3, 0, 4, 1], [0, 2, 1, 1, 1, 1], [3, 1, 4, 0, 2, 2]])
    model = nn.Sequential(
        nn.Embedding(5, 3, mask_zero=True, **FLOAT64_OPTIONS), *members[:-1], wrapper(members[-1])
    )
    assert_matches_unbatched_runs(model, tokens, STEP_ARGUMENTS)


def test_resets_are_reversed_after_go_backwards_member():
    first = KerasRecurrent(GRU(3, 3, **FLOAT64_OPTIONS), go_backwards=True)
    model = nn.Sequential(first, GRU(3, 2, **FLOAT64_OPTIONS))
    x = np.random.default_rng(0).random((6, 3))
    expected = np.concatenate([model(x[2:])[0], model(x[:2])[0]])
    assert_array_equal(model(x, reset=np.arange(6) == 2)[0], expected)


def test_nan_in_padding_does_not_affect_gradients():
    model = build_deep_model(nn.Last, True)
    x = np.ones((2, 4, 3))
    results = []
    for padding in (0, np.nan):
        x[1, 2:] = padding
        y, _, tape = model.forward(x, lengths=[4, 2], seed=0)
        results.append(model.backward(tape, y).params)
    for name, expected in results[0].items():
        assert np.isfinite(expected).all()
        assert_array_equal(results[1][name], expected)


def test_mask_zero_and_masking_skip_steps():
    embedding_model = nn.Sequential(nn.Embedding(5, 3, mask_zero=True), nn.Last(GRU(3, 4)))
    assert_array_equal(embedding_model([0, 2, 0, 4, 0])[0], embedding_model([2, 4])[0])
    masking_model = nn.Sequential(nn.Masking(-1), nn.Last(GRU(2, 4)))
    assert_array_equal(masking_model([[-1, 2], [-1, -1]])[0], masking_model([[-1, 2]])[0])


def test_chunked_calls_with_state_match_single_call():
    model = nn.Sequential(LSTM(2, 3), nn.Linear(3, 3), GRU(3, 2))
    x = np.random.default_rng(0).normal(size=(9, 4, 2))
    _, state = model(x[:5])
    assert_array_equal(model(x[5:], state)[0], model(x)[0][5:])


def test_params_are_shared_with_members_and_update_atomically():
    head = nn.Linear(3, 1)
    model = nn.Sequential(nn.Sequential(LSTM(2, 3)), head)
    model.params["1.bias"] = [5]
    with pytest.raises(ValueError, match=r"0\.bias_ih_l0 has shape"):
        model.params.update({"1.bias": [6], "0.bias_ih_l0": [1]})
    assert head.params["bias"] == 5


def test_pickled_optimizer_updates_model_pickled_with_it():
    model = build_deep_model(nn.Pooled, True)
    x = np.ones((2, 4, 3))
    pairs = [(model, nn.Adam(model))]
    pairs.append(pickle.loads(pickle.dumps(pairs[0])))
    for candidate, optimizer in pairs:
        y, _, tape = candidate.forward(x, seed=0)
        optimizer.step(candidate.backward(tape, y))
    assert pairs[0][0].params == pairs[1][0].params != build_deep_model(nn.Pooled, True).params


def test_saved_model_runs_without_any_extra(tmp_path):
    model = nn.Sequential(
        nn.Embedding(5, 3), build_deep_model(nn.Last, False), nn.Activation("softmax")
    )
    model.save(tmp_path / "model")
    script = (
        "import sys; sys.modules.update(sklearn=None, tqdm=None, pandas=None, torch=None)\n"
        "import fastlstm; print(fastlstm.load('model')([1, 2, 3])[0].tolist())"
    )
    result = run_python(script, cwd=tmp_path, check=True)
    assert result.stdout.strip() == str(model([1, 2, 3])[0].tolist())


def test_quantized_member_runs_and_saves_but_does_not_train(tmp_path):
    layer = LSTM(4, 8, seed=0)
    head = nn.Linear(8, 2, seed=0)
    x = np.ones((5, 3, 4))
    model = nn.Sequential(nn.Last(layer.quantize("int16")), head)
    model.save(tmp_path / "model")
    y, _ = fastlstm.load(tmp_path / "model")(x)
    assert_allclose(y, head(layer(x)[0][-1]), atol=1e-3)
    with pytest.raises(TypeError, match="inference only"):
        model.forward(x)


def test_invalid_members_are_rejected():
    head = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="are the same layer"):
        nn.Sequential(head, head)
    with pytest.raises(ValueError, match="batch_first"):
        nn.Sequential(GRU(2, 2), GRU(2, 2, batch_first=True))
    with pytest.raises(TypeError, match="Layer 1 is a ufunc"):
        nn.Sequential(head, np.tanh)


@pytest.mark.parametrize("wrapper", [nn.Last, nn.Pooled, KerasRecurrent])
def test_quantize_returns_copy_with_quantized_recurrent_members(wrapper, tmp_path):
    model = build_deep_model(wrapper, True)
    x = np.random.default_rng(0).normal(size=(3, 5, 3))
    quantized_model = model.quantize("int16")
    weights = model.state_dict()
    assert quantized_model[2].precision == quantized_model[4].layer.precision == "int16"
    expected = model(x, lengths=[5, 2, 3])[0]
    model.params["0.bias"] = np.ones(4)
    quantized_model.save(tmp_path / "quantized.safetensors")
    for candidate in [quantized_model, fastlstm.load(tmp_path / "quantized.safetensors")]:
        assert_allclose(candidate(x, lengths=[5, 2, 3])[0], expected, atol=1e-3)
        assert list(candidate.state_dict()) == list(weights)
        for name, array in candidate.state_dict().items():
            assert_allclose(array, weights[name], atol=1e-3)
    with pytest.raises(TypeError, match=r"Layer 0 is .*expected a float"):
        nn.Sequential(quantized_model[4]).quantize("int8")
    with pytest.raises(ValueError, match="no recurrent layer"):
        nn.Sequential(model[0]).quantize("int8")


@pytest.mark.parametrize("wrapper", [nn.Last, KerasRecurrent])
def test_members_that_train_in_int16_can_be_quantized(wrapper):
    def build_quantized_model(precision):
        layer = LSTM(64, 64, precision=precision, seed=0)
        return nn.Sequential(wrapper(layer)).quantize("int8")

    x = np.random.default_rng(0).normal(size=(5, 3, 64))
    assert_array_equal(build_quantized_model("int16")(x)[0], build_quantized_model(None)(x)[0])
