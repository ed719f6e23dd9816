"""Streams: chunked and stepwise inference with persistent state."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastlstm
from fastlstm import interop
from tests.support.assertions import assert_array_equal
from tests.support.problems import create_random_layer, join_state, make_problem, split_state
from tests.support.strategies import layers


def create_random_array(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


@given(layers(dtype="float32", causal=True), st.lists(st.integers(0, 12), max_size=4))
def test_chunks_of_any_size_match_single_call(layer, split_indices):
    problem = make_problem(layer, 12, 3, ["mask", "reset"])
    y, state = layer(problem.x, problem.state, **problem.keywords)
    stream = layer.stream(3)
    axis = int(layer.batch_first)
    stream.state = problem.state
    arrays = (problem.x, problem.keywords["mask"], problem.keywords["reset"])
    chunk_inputs = zip(
        *(np.split(array, sorted(split_indices), axis) for array in arrays), strict=True
    )
    chunks = [stream(x, mask=mask, reset=reset) for x, mask, reset in chunk_inputs]
    assert_array_equal(np.concatenate(chunks, axis), y)
    for streamed, expected in zip(stream.state, state, strict=True):
        assert_array_equal(streamed, expected)


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_streamed_sequence_matches_batched_call(isa, cell):
    layer = create_random_layer(cell, 6, 40, 2)
    x = create_random_array(100, 32, 6)
    expected = layer.forward(x)[0][:, 5]
    stream = layer.stream()
    chunks = [stream(x[a:b, 5]) for a, b in pairwise([0, 1, 8, 8, 100])]
    assert_array_equal(np.concatenate(chunks), expected)
    stream.reset()
    assert_array_equal([stream.step(x_t) for x_t in x[:, 5]], expected)


def test_silero_in_random_chunks_matches_single_call(isa, data_directory):
    case = np.load(data_directory / "data" / "silero_vad_case.npz")
    lstm = fastlstm.LSTM(128, 128)
    lstm.load_state_dict({name: case[name] for name in lstm.params})
    x = case["x"]
    stream = lstm.stream()
    chunks = np.split(x, np.sort(np.random.default_rng(0).integers(0, len(x), 300)))
    assert_array_equal(np.concatenate([stream(c) for c in chunks]), lstm(x)[0])


def test_interleaved_sessions_match_unbatched_calls():
    layer = create_random_layer("LSTM", 5, 9, 2)
    rng = np.random.default_rng(0)
    stream = layer.stream(200)
    sessions = [[] for _ in range(200)]
    all_sessions = list(sessions)
    for _ in range(30):
        closed_rows = rng.choice(200, 5, replace=False)
        stream.reset(closed_rows)
        for row in closed_rows:
            sessions[row] = []
            all_sessions.append(sessions[row])
        rows = rng.permutation(200)[: rng.integers(0, 200)]
        x = rng.standard_normal((len(rows), 5))
        for row, x_t, y_t in zip(rows, x, stream.step(x, rows=rows), strict=True):
            sessions[row].append((x_t, y_t))
    for session in filter(None, all_sessions):
        x, y = zip(*session, strict=True)
        assert_array_equal(y, layer(x)[0])


def test_rows_accepts_boolean_mask():
    layer = create_random_layer("GRU", 3, 4)
    x = create_random_array(2, 3)
    mask_stream = layer.stream(3)
    index_stream = layer.stream(3)
    mask_stream.step(x, rows=[True, False, True])
    index_stream.step(x, rows=[0, 2])
    assert_array_equal(mask_stream.state, index_stream.state)
    assert mask_stream.state.any(axis=(0, 2)).tolist() == [True, False, True]


@pytest.mark.parametrize("rows", [np.array([0.0]), [1.0, 0.0], np.array([False], object)])
def test_rows_rejects_ambiguous_dtypes(rows):
    stream = create_random_layer("GRU", 3, 4).stream(len(rows))
    stream.step(create_random_array(len(rows), 3))
    for call in (stream.reset, partial(stream.step, create_random_array(len(rows), 3))):
        with pytest.raises(TypeError, match="booleans or integer indices"):
            call(rows=rows)
    stream.reset(rows=[])
    assert stream.state.all()


def test_out_may_be_strided_or_alias_x():
    layer = create_random_layer("LSTM", 8, 8)
    x = create_random_array(70, 3, 8)
    expected = layer(x)[0]
    strided = np.empty((3, 16), np.float32)[:, ::2]
    assert layer.stream(3).step(x[0], out=strided) is strided
    assert_array_equal(strided, expected[0])
    layer.stream(3)(x[::-1].copy()[::-1], out=x)
    assert_array_equal(x, expected)
    expected = layer(x[::-1])[0]
    assert_array_equal(layer.stream(3)(x[::-1], out=x), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("x", {"x": create_random_array(3, 4)}, ValueError),
        ("x", {"x": create_random_array(2, 3)}, ValueError),
        ("x", {"x": create_random_array(3)}, ValueError),
        ("x", {"rows": np.array([0, 1])}, ValueError),
        ("rows", {"rows": np.array([0, 1, 1])}, ValueError),
        ("rows", {"rows": np.array([0, 1, 3])}, ValueError),
        ("rows", {"rows": np.array([0, 1, -1])}, ValueError),
        ("rows", {"rows": [True, True]}, ValueError),
        ("out", {"out": np.empty((3, 5))}, TypeError),
        ("out", {"out": np.empty((3, 4), np.float32)}, ValueError),
        ("out", {"out": np.broadcast_to(create_random_array(3, 5), (3, 5))}, ValueError),
        ("out", {"out": []}, TypeError),
    ],
)
def test_failed_step_names_argument_and_preserves_state(name, arguments, error):
    stream = create_random_layer("LSTM", 3, 5).stream(3)
    stream.step(create_random_array(3, 3))
    initial_state = stream.state
    with pytest.raises(error, match=f"^{name} "):
        stream.step(**{"x": create_random_array(3, 3)} | arguments)
    assert_array_equal(stream.state, initial_state)


def test_state_getter_copies_and_setter_is_atomic():
    layer = create_random_layer("LSTM", 3, 5)
    stream = layer.stream()
    stream.state = h, c = layer(create_random_array(4, 3))[1]
    with pytest.raises(ValueError, match=r"c in state .* \(1, 1, 5\)"):
        stream.state = (np.zeros((1, 1, 5)), np.zeros((1, 2, 5)))
    assert_array_equal(stream.state, (h[:, None], c[:, None]))


@pytest.mark.parametrize(
    "wrap",
    [lambda layer: layer, lambda layer: layer.quantize("int16"), interop.KerasRecurrent],
    ids=["float", "quantized", "keras"],
)
@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_state_is_read_only_and_modified_copy_can_be_assigned(cell, wrap):
    layer = wrap(create_random_layer(cell, 3, 5))
    x = create_random_array(4, 2, 3)
    stream = layer.stream(2)
    stream(x)
    for part in split_state(stream.state):
        with pytest.raises(ValueError, match="read-only"):
            part[:, 1] = 0
    stream.state = stream.state
    modified_state = [part.copy() for part in split_state(stream.state)]
    for part in modified_state:
        part[:, 1] = 0
    stream.state = join_state(modified_state)
    y = stream(x)
    assert_array_equal(y[:, 0], layer(np.concatenate([x, x]))[0][4:, 0])
    assert_array_equal(y[:, 1], layer(x)[0][:, 1])


def test_stream_uses_updated_layer_weights():
    layer = create_random_layer("GRU", 3, 5)
    x = create_random_array(1, 3)
    stream = layer.stream()
    stream.step(x)
    layer.load_state_dict(create_random_layer("GRU", 3, 5, seed=1).state_dict())
    expected = layer(x[None], stream.state)[0][0]
    assert_array_equal(stream.step(x), expected)


@pytest.mark.parametrize("option", ["bidirectional", "reverse"])
def test_non_causal_layer_cannot_stream(option):
    with pytest.raises(ValueError, match=option):
        fastlstm.LSTM(3, 5, **{option: True}).stream()


def test_concurrent_streams_can_share_layer():
    layer = create_random_layer("LSTM", 16, 64)
    x = create_random_array(4, 300, 16)

    def run_stream(sequence):
        stream = layer.stream()
        return [stream.step(x_t) for x_t in sequence]

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(run_stream, x)), [layer(sequence)[0] for sequence in x])


def test_concurrent_steps_on_shared_stream_are_serialized():
    layer = create_random_layer("LSTM", 16, 64)
    x = create_random_array(4, 300, 16)
    stream = layer.stream(4)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda row: [stream.step(x_t, rows=[row]) for x_t in x[row]], range(4))
        assert_array_equal(list(results), [layer(sequence)[0] for sequence in x])
