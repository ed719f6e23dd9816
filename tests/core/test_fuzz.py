"""Fuzzes every entry point of the engine: each call returns or raises a descriptive error."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fastlstm
from fastlstm import reference
from tests.support.assertions import assert_array_equal, assert_bitwise_equal, assert_close
from tests.support.problems import create_random_layer, make_problem

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:dropout acts")]
FUZZ_SETTINGS = settings(max_examples=max(400, settings().max_examples))

LAYERS = [
    create_random_layer("LSTM", 3, 2, 2, proj_size=1),
    create_random_layer("GRU", 3, 3, batch_first=True, bidirectional=True),
    create_random_layer("RNN", 1, 2, dtype="float64"),
    create_random_layer("GRU", 3, 48, 2).quantize("int8"),
]
DTYPES = ["f4", "f8", ">f4", ">f8", "f2", "i8", ">i8", "u1", "?", "c8", "U1", "O", "M8[s]"]
scalars = st.one_of(st.none(), st.booleans(), st.integers(-2, 4), st.floats(), st.text(max_size=2))
nested_lists = st.recursive(scalars, st.lists, max_leaves=4)


@st.composite
def draw_memory_layout(draw, array):
    """Draws an array with the same values, and any axis order, strides and byte order."""
    order = draw(st.permutations(range(array.ndim)))
    strides = [draw(st.sampled_from([1, 1, -1, 2, -3])) for _ in order]
    dtype = array.dtype.newbyteorder(draw(st.sampled_from("==S")))
    shape = [array.shape[axis] * abs(stride) for axis, stride in zip(order, strides, strict=True)]
    view = np.zeros(shape, dtype)[(*(slice(None, None, stride) for stride in strides), ...)]
    view = view.transpose(np.argsort(order).tolist())
    view[...] = array
    return view


@st.composite
def draw_mutated_value(draw, valid):
    if isinstance(valid, tuple):
        return tuple(
            draw(st.one_of(st.just(part), make_invalid_value_strategy(part))) for part in valid
        )
    shape = draw(
        st.one_of(st.just(np.shape(valid)), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
    )
    array = np.resize(valid, shape) + draw(st.sampled_from([0, 0, -1, 5]))
    return draw(draw_memory_layout(np.asarray(array).astype(draw(st.sampled_from(DTYPES[:-2])))))


def make_invalid_value_strategy(valid):
    arrays_of_any_dtype = st.sampled_from(DTYPES).map(
        lambda dtype: np.zeros(np.shape(valid) if isinstance(valid, np.ndarray) else 2, dtype)
    )
    return st.one_of(
        draw_mutated_value(valid), draw_mutated_value(valid), arrays_of_any_dtype, nested_lists
    )


def corrupt_arguments(data, arguments):
    names = data.draw(st.sets(st.sampled_from(sorted(arguments)), min_size=1, max_size=2))
    return arguments | {
        name: data.draw(make_invalid_value_strategy(arguments[name]), label=name)
        for name in sorted(names)
    }


def try_call(function, arguments):
    """Returns the result, or None if the call raises an error that names one of the arguments."""
    try:
        return function(**arguments)
    except (TypeError, ValueError) as error:
        message = str(error)
    assert any(f"{name} " in message for name in arguments), message
    return None


def make_small_problem(layer):
    return make_problem(layer, 3, 2, ["lengths", "mask", "reset"])


@FUZZ_SETTINGS
@given(st.sampled_from(LAYERS[:3]), st.data())
def test_results_do_not_depend_on_memory_layout(layer, data):
    problem = make_small_problem(layer)
    inference_results = problem.infer()
    training_results = problem.train()

    def randomize_layout(value):
        if isinstance(value, tuple):
            return tuple(map(randomize_layout, value))
        return data.draw(draw_memory_layout(value)) if isinstance(value, np.ndarray) else value

    for name in ("x", "state", "dy", "dstate"):
        setattr(problem, name, randomize_layout(getattr(problem, name)))
    problem.keywords = {name: randomize_layout(value) for name, value in problem.keywords.items()}
    assert_bitwise_equal(problem.infer(), inference_results)
    assert_bitwise_equal(problem.train(), training_results)


@FUZZ_SETTINGS
@given(st.sampled_from(LAYERS), st.data())
def test_layer_accepts_same_arguments_as_reference(layer, data):
    problem = make_small_problem(layer)
    arguments = corrupt_arguments(
        data, {"x": problem.x, "state": problem.state, **problem.keywords}
    )
    result = try_call(layer, arguments)
    if isinstance(layer, fastlstm.Recurrent):
        expected = try_call(lambda **a: reference.run(layer, dtype=layer.dtype, **a), arguments)
        assert (
            (result is None) == (expected is None) == (try_call(layer.forward, arguments) is None)
        )
        if result is not None and np.isfinite(expected[0]).all():
            assert_close({"y": result[0]}, {"y": expected[0]}, 16 * np.finfo(layer.dtype).eps)


@FUZZ_SETTINGS
@given(st.sampled_from(LAYERS[:3]), st.sampled_from(LAYERS[:3]), st.data())
def test_backward_handles_invalid_arguments(layer, other, data):
    problem = make_small_problem(other)
    tape = other.forward(problem.x, **problem.keywords)[2]
    arguments = corrupt_arguments(
        data, {"dy": problem.dy, "dstate": problem.dstate, "input_gradient": True}
    )
    result = try_call(layer.backward, arguments | {"tape": tape})
    assert result is None or layer is other


@FUZZ_SETTINGS
@given(st.sampled_from([LAYERS[0], *LAYERS[2:]]), st.booleans(), st.data())
def test_stream_handles_invalid_arguments_and_preserves_state(layer, is_chunk, data):
    problem = make_small_problem(layer)
    stream = layer.stream(3)
    stream.step(problem.x[:, 0])
    initial_state = [part.copy() for part in stream.state]
    arguments = {"x": problem.x, "out": problem.dy, **problem.keywords}
    del arguments["return_sequences"]
    arguments = arguments if is_chunk else {"x": problem.x[0], "out": problem.dy[0]}
    arguments = corrupt_arguments(data, arguments | {"rows": np.array([2, 0])})
    if try_call(stream if is_chunk else stream.step, arguments) is None:
        for part, expected in zip(stream.state, initial_state, strict=True):
            assert_array_equal(part, expected)
    try_call(stream.reset, {"rows": arguments["rows"]})
    try_call(
        lambda state: setattr(stream, "state", state),
        corrupt_arguments(data, {"state": stream.state}),
    )


@FUZZ_SETTINGS
@given(st.sampled_from([fastlstm.LSTM, fastlstm.GRU, fastlstm.RNN]), st.data())
def test_constructor_returns_working_layer_or_raises(cell, data):
    valid = {"input_size": 2, "hidden_size": 3, "num_layers": 2}
    names = st.sampled_from([*valid, *cell.__init__.__kwdefaults__])
    layer = try_call(
        cell,
        valid
        | data.draw(
            st.dictionaries(names, st.one_of(scalars, make_invalid_value_strategy(1)), max_size=2)
        ),
    )
    if layer is not None:
        y, _, tape = layer.forward(np.ones((2, layer.input_size)))
        assert layer.backward(tape, y).x.shape == (2, layer.input_size)


@FUZZ_SETTINGS
@given(st.sampled_from(LAYERS), st.data())
def test_corrupted_file_loads_or_raises_value_error(tmp_path, layer, data):
    path = tmp_path / "layer"
    if not (original_path := tmp_path / str(LAYERS.index(layer))).exists():
        layer.save(original_path)
    content = bytearray(original_path.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        index = data.draw(st.integers(0, min(len(content), 1200) - 1))
        content[index] = data.draw(st.one_of(st.integers(0, 255), st.sampled_from(b"0123456789")))
    path.write_bytes(content)
    loaded = None
    with contextlib.suppress(ValueError):
        loaded = fastlstm.load(path)
    assert loaded is None or len(loaded(np.ones((2, loaded.input_size)))[0]) == 2
