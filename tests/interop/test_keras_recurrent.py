"""KerasRecurrent's gradients, storage and arguments. test_keras.py checks its outputs."""

import copy
import pickle
from dataclasses import asdict, fields

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlstm
from fastlstm import nn
from fastlstm.interop import KerasRecurrent
from tests.interop.checks import assert_values_close
from tests.support.assertions import assert_bitwise_equal
from tests.support.platforms import run_python
from tests.support.problems import (
    create_random_layer,
    join_state,
    make_problem,
    sample_normal,
    split_state,
)
from tests.support.strategies import layers


@st.composite
def problems(draw):
    def draw_choice(*values):
        return draw(st.sampled_from(values))

    options = {"bidirectional": draw_choice(True, False), "batch_first": draw_choice(True, False)}
    layer = create_random_layer(draw_choice("LSTM", "GRU", "RNN"), 3, 2, dtype="float64", **options)
    extras = draw(st.sets(st.sampled_from(["lengths", "mask", "reset", "last"])))
    problem = make_problem(
        layer, draw_choice(5, 1, 0), draw_choice(3, None, 0), extras, draw(st.integers(0, 99))
    )
    problem.layer = KerasRecurrent(
        layer,
        go_backwards=draw_choice(True, False),
        merge_mode=draw_choice("concat", "sum", "ave", "mul", None)
        if layer.bidirectional
        else "concat",
        zero_output_for_mask=draw_choice(False, True),
        dropout=draw_choice(0, 0.3),
    )
    return problem


@given(problems())
def test_gradients_match_finite_differences(problem):
    wrapper = problem.layer
    rng = np.random.default_rng(0)

    def forward(x, state):
        return wrapper.forward(x, state, seed=1, **problem.keywords)

    y, _, tape = forward(problem.x, problem.state)
    dy = rng.standard_normal(np.shape(y))
    grads = wrapper.backward(tape, dy)
    values = wrapper.state_dict() | {"x": problem.x} | dict(enumerate(split_state(problem.state)))
    direction = {name: rng.standard_normal(array.shape) for name, array in values.items()}

    def compute_loss(step):
        perturbed = {name: values[name] + step * direction[name] for name in values}
        x = perturbed.pop("x")
        state = join_state([perturbed.pop(index) for index in (0, 1) if index in perturbed])
        wrapper.load_state_dict(perturbed)
        return (np.array(forward(x, state)[0]) * dy).sum()

    gradients = grads.params | {"x": grads.x} | dict(enumerate(split_state(grads.state)))
    derivative = sum((gradient * direction[name]).sum() for name, gradient in gradients.items())
    assert derivative == pytest.approx(
        (compute_loss(1e-6) - compute_loss(-1e-6)) / 2e-6, rel=1e-6, abs=1e-7
    )


@settings(max_examples=40)
@given(problem=problems())
def test_save_pickle_and_deepcopy_preserve_all_options(problem, tmp_path_factory):
    wrapper = problem.layer
    path = tmp_path_factory.getbasetemp() / "wrapper.safetensors"
    wrapper.save(path)
    for restored in [
        fastlstm.load(path),
        pickle.loads(pickle.dumps(wrapper)),
        copy.deepcopy(wrapper),
    ]:
        assert restored.habits == wrapper.habits
        assert_values_close(problem.infer(restored)["y"], problem.infer()["y"], 0)


@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("bidirectional", [False, True])
@settings(max_examples=60)
@given(st.lists(st.booleans(), min_size=6, max_size=6), st.integers(1, 5), st.integers(1, 6))
def test_reset_equals_two_separate_calls(go_backwards, bidirectional, mask, reset_step, length):
    layer = create_random_layer("LSTM", 3, 2, bidirectional=bidirectional)
    wrapper = KerasRecurrent(layer, go_backwards=go_backwards)
    x = sample_normal(6, 3)
    reset = np.arange(6) == reset_step
    order = -1 if go_backwards else 1
    # A reset in the padding is never read.
    segments = [(slice(reset_step), reset_step), (slice(reset_step, 6), length - reset_step)]
    segments = (segments if reset_step < length else [(slice(6), length)])[::order]
    runs = [
        wrapper(x[segment], mask=mask[segment], lengths=step_count)[0]
        for segment, step_count in segments
    ]
    y = wrapper(x, mask=mask, reset=reset, lengths=length)[0]
    assert_values_close(y, np.concatenate(runs), 0)
    last = wrapper(x, mask=mask, reset=reset, lengths=length, return_sequences=False)[0]
    assert_values_close(last, np.r_[y[-1, :2], y[0, 2:]], 0)


def test_go_backwards_matches_a_layer_with_swapped_directions():
    layer = create_random_layer("LSTM", 3, 2, bidirectional=True, batch_first=True)
    swapped = copy.deepcopy(layer)
    weights = layer.state_dict()
    swapped.load_state_dict(
        dict(zip(weights, [*weights.values()][4:] + [*weights.values()][:4], strict=True))
    )
    x = sample_normal(3, 5, 3)
    state = sample_normal(2, 2, 3, 2)
    steps = {"reset": [[1, 0, 0, 1, 0], [0, 1, 0, 0, 1], [1, 0, 1, 0, 0]], "lengths": [5, 4, 0]}
    wrapper = KerasRecurrent(layer, go_backwards=True, zero_output_for_mask=True)
    y, last, tape = wrapper.forward(x, tuple(state), **steps)
    expected, expected_last, expected_tape = swapped.forward(x, tuple(state[:, ::-1]), **steps)
    assert_values_close(np.array(last)[:, ::-1], expected_last, 0)
    pairs = [(y[:, ::-1], expected), (tape.cells(), expected_tape.cells())]
    for actual, reference in [*pairs, (tape.gates()["f"], expected_tape.gates()["f"])]:
        assert_values_close(np.roll(actual, 2, -1), reference, 0)


def test_wrapper_forwards_attributes_and_inspection_methods():
    layer = create_random_layer("LSTM", 3, 4, num_layers=2)
    x = sample_normal(5, 2, 3)
    wrapper = KerasRecurrent(layer, return_sequences=False)
    assert (wrapper.input_size, wrapper.hidden_size, wrapper.num_layers) == (3, 4, 2)
    assert wrapper.summary().startswith(layer.summary())
    assert "return_sequences=False" in wrapper.summary()
    assert_values_close(wrapper.fused_weights(1)[0], layer.fused_weights(1)[0], 0)
    assert_values_close(wrapper.forward(x)[2].cells(1)[-1], layer(x)[1][1][1], 0)


def test_wrapper_trains_in_a_sequential():
    wrapper = KerasRecurrent(fastlstm.GRU(3, 4, batch_first=True, seed=0), return_sequences=False)
    model = nn.Sequential(wrapper, nn.Linear(4, 1, seed=0))
    x = sample_normal(8, 5, 3)
    initial_weight = wrapper.params["weight_hh_l0"]
    y, _, tape = model.forward(x, lengths=[5, 4] * 4)
    grads = model.backward(tape, y, input_gradient=False)
    model.params.update(
        {name: model.params[name] - 0.01 * gradient for name, gradient in grads.params.items()}
    )
    assert (wrapper.layer.params["weight_hh_l0"] != initial_weight).any()
    assert np.square(model(x, lengths=[5, 4] * 4)[0]).sum() < np.square(y).sum()


def test_quantize_preserves_the_options(tmp_path):
    layer = create_random_layer("LSTM", 3, 4, bidirectional=True)
    wrapper = KerasRecurrent(layer, go_backwards=True, merge_mode="sum")
    x = sample_normal(5, 2, 3)
    wrapper.quantize("int16").save(tmp_path / "quantized.safetensors")
    quantized = pickle.loads(pickle.dumps(fastlstm.load(tmp_path / "quantized.safetensors")))
    assert isinstance(quantized.layer, fastlstm.Quantized)
    assert quantized.precisions == layer.quantize("int16").precisions
    for name, weight in layer.params.items():
        assert_values_close(quantized.state_dict()[name], weight, 1e-3)
    y = nn.Sequential(quantized)(x, lengths=[5, 3])[0]
    assert_values_close(y, wrapper(x, lengths=[5, 3])[0], 1e-3)
    with pytest.raises(TypeError, match="inference only"):
        quantized.forward(x)


def test_stream_rejects_go_backwards():
    layer = fastlstm.LSTM(3, 4)
    x = sample_normal(5, 1, 3)
    assert_values_close(KerasRecurrent(layer).stream()(x), layer(x)[0], 0)
    with pytest.raises(ValueError, match="go_backwards"):
        KerasRecurrent(layer, go_backwards=True).stream()


@given(layers(widths=(3, 7), dtype="float32", causal=True), st.data())
def test_masked_stream_is_bitwise_identical_to_one_call(layer, data):
    def draw_choice(*values):
        return data.draw(st.sampled_from(values))

    wrapped_layer = layer.quantize("int16") if draw_choice(False, True) else layer
    wrapper = KerasRecurrent(wrapped_layer, zero_output_for_mask=draw_choice(False, False, True))
    rng = np.random.default_rng(draw_choice(*range(99)))

    def to_layer_layout(array):
        return array.swapaxes(0, 1) if layer.batch_first else array

    x = sample_normal(9, 3, layer.input_size)
    mask = rng.random((9, 3)) < 0.5
    reset = rng.random((9, 3)) < 0.15
    stream = wrapper.stream(3)
    state = draw_choice(None, wrapped_layer(to_layer_layout(x))[1])
    if state is not None:
        stream.state = state
    y = np.full((9, 3, layer.config.output_size), np.nan, np.float32)
    for rows in ([2, 0], [1]):
        for segment in np.split(np.arange(9), sorted(rng.integers(0, 10, 4))):
            indices = np.ix_(segment, rows)
            if len(segment) == 1 and mask[indices].all() and not reset[indices].any():
                y[indices] = stream.step(x[indices][0], rows=rows)
            else:
                out = y[indices]
                steps = {"mask": mask[indices], "reset": reset[indices]}
                steps = {name: to_layer_layout(flags) for name, flags in steps.items()}
                stream(to_layer_layout(x[indices]), rows=rows, out=to_layer_layout(out), **steps)
                y[indices] = out
    expected = wrapper(
        to_layer_layout(x), state, mask=to_layer_layout(mask), reset=to_layer_layout(reset)
    )[0]
    assert_bitwise_equal({"y": to_layer_layout(y)}, {"y": expected})


def test_stream_repeats_its_last_output_until_reset():
    stream = KerasRecurrent(create_random_layer("GRU", 3, 4)).stream()
    x = sample_normal(2, 3)
    last = stream.step(x[0])
    assert_values_close(stream(x, lengths=0), [last, last], 0)
    stream.reset()
    assert not stream(x, lengths=0).any()


@pytest.mark.parametrize("precision", [None, "int16"])
def test_all_options_are_read_only(precision):
    layer = fastlstm.LSTM(3, 4, bidirectional=True, zoneout=0.1, cell_clip=2)
    layer = layer.quantize(precision) if precision else layer
    wrapper = KerasRecurrent(layer, go_backwards=True, merge_mode="sum", dropout=0.3)
    options = {field.name: getattr(layer.config, field.name) for field in fields(layer.config)}
    del options["gate_masks"]  # No constructor takes it.
    options["precision"] = precision  # A quantized layer's precision is not in its config.
    for name, value in (options | asdict(wrapper.habits)).items():
        assert getattr(wrapper, name) == value
    for name in [*options, *asdict(wrapper.habits), "nonlinearity", "forget_bias", "seed"]:
        with pytest.raises(AttributeError, match=f"{name} cannot be assigned"):
            setattr(wrapper, name, 1)


def test_training_warns_that_the_gates_share_a_recurrent_mask():
    wrapper = KerasRecurrent(fastlstm.GRU(3, 4, recurrent_dropout=0.2))
    x = sample_normal(5, 3)
    with pytest.warns(UserWarning, match="a mask for each gate"):
        wrapper.forward(x)


def test_invalid_argument_is_named_in_the_error():
    with pytest.raises(ValueError, match="merge_mode"):
        KerasRecurrent(fastlstm.GRU(3, 4), merge_mode="sum")
    with pytest.raises(TypeError, match="layer is a str"):
        KerasRecurrent("lstm")
    with pytest.raises(ValueError, match="mask has shape"):
        KerasRecurrent(fastlstm.GRU(3, 4), go_backwards=True)(sample_normal(5, 2, 3), mask=[1, 0])


def test_loading_wrappers_and_importing_arrays_needs_no_extra(tmp_path):
    nn.Sequential(KerasRecurrent(fastlstm.GRU(3, 4))).save(tmp_path / "model.safetensors")
    (tmp_path / "model.h5").write_bytes(b"\x89HDF")
    result = run_python(f"""
        import sys
        sys.modules.update(dict.fromkeys(["onnx", "h5py", "torch", "keras", "ml_dtypes"]))
        import numpy as np, fastlstm
        from fastlstm import interop

        print(fastlstm.load({str(tmp_path / "model.safetensors")!r})(np.ones((5, 3)))[0].shape)
        layer = interop.from_tf1(np.ones((5, 8)), np.ones(8), forget_bias=1)
        layer = interop.from_state_dict(layer.state_dict())
        print(layer.hidden_size)
        interop.read_layers({str(tmp_path / "model.h5")!r})
    """)
    assert result.stdout.splitlines() == ["(5, 4)", "2"], result.stderr
    assert "Module h5py is not installed. It is in fastlstm's extra 'interop'" in result.stderr
