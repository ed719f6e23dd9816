"""Array-like inputs are converted, and invalid arguments raise errors that name them."""

import numpy as np
import pytest

import fastlstm
from tests.support.assertions import assert_array_equal
from tests.support.frameworks import import_or_skip
from tests.support.problems import create_random_layer

X = np.random.default_rng(0).integers(-3, 4, (6, 3, 4)).astype(np.float32)


def copy_unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


CONVERSIONS = {
    "list": np.ndarray.tolist,
    "float64": lambda a: a.astype(np.float64),
    "float16": lambda a: a.astype(np.float16),
    "int": lambda a: a.astype(np.int8),
    "object": lambda a: a.astype(object),
    "big-endian": lambda a: a.astype(">f4"),
    "fortran": np.asfortranarray,
    "negative strides": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "strided features": lambda a: a.repeat(2, axis=-1)[..., ::2],
    "wide rows": lambda a: np.concatenate([a, a], axis=-1)[..., : a.shape[-1]],
    "unaligned": copy_unaligned,
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "subclass": np.ma.masked_array,
}


@pytest.mark.parametrize("conversion", CONVERSIONS.values(), ids=CONVERSIONS)
def test_array_conversions_give_bitwise_identical_results(conversion):
    layer = create_random_layer("LSTM", 4, 4)

    def compute_results(convert):
        state = (convert(X[:1]), convert(X[1:2]))
        keywords = {"lengths": np.array([6, 2, 5], np.uint8), "mask": convert(1.0 * (X > -3))}
        keywords["mask"] = np.asarray(keywords["mask"])[..., 0]
        y, _, tape = layer.forward(convert(X), state, **keywords)
        return layer(convert(X), state)[0], y, layer.backward(tape, convert(X), state).x

    assert_array_equal(compute_results(conversion), compute_results(np.array))


def test_data_frame_is_read_as_one_sequence():
    pandas = import_or_skip("pandas")
    frame = pandas.DataFrame(X[:, 0]).astype({0: "Int64", 1: "Float64"})
    layer = create_random_layer("GRU", 4, 5)
    assert_array_equal(layer(frame)[0], layer(X[:, 0])[0])


@pytest.mark.slow
def test_series_of_vectors_and_pytorch_tensors_are_accepted():
    pandas = import_or_skip("pandas")
    torch = import_or_skip("torch")
    layer = create_random_layer("GRU", 4, 5)
    x = X[:, 0]
    tensors = [torch.tensor(x, requires_grad=True), torch.tensor(x).bfloat16()]
    for array_like in (pandas.Series(list(x)), *tensors):
        assert_array_equal(layer(array_like)[0], layer(x)[0])


def test_batch_first_does_not_apply_to_state():
    lstm = fastlstm.LSTM(256, 512, batch_first=True)
    x = np.zeros((60, 8, 256))
    y, (h, c) = lstm(x)
    assert (y.shape, h.shape) == ((60, 8, 512), (1, 60, 512))
    with pytest.raises(
        ValueError, match=r"h in state .*\(60, 1, 512\).*\(1, 60, 512\).*batch_first"
    ):
        lstm(x, (h.swapaxes(0, 1), c))


@pytest.mark.parametrize("state", [None, np.zeros((1, 5, 7), np.float32)])
def test_invalid_feature_count_is_rejected_with_or_without_state(state):
    with pytest.raises(ValueError, match=r"x has shape \(3, 5, 2\).*13"):
        fastlstm.GRU(13, 7)(np.zeros((3, 5, 2), np.float32), state)


H = np.zeros((1, 3, 5), np.float32)


@pytest.mark.parametrize("method", ["__call__", "forward"])
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", X[0, 0], ValueError),
        ("x", X[None], ValueError),
        ("x", None, TypeError),
        ("x", "text", TypeError),
        ("x", X.astype(complex), TypeError),
        ("x", X.astype(str), TypeError),
        ("x", [[1, 2, 3, None]], TypeError),
        ("x", [X[:2, 0], X[:3, 0]], ValueError),
        ("x", np.ma.masked_less(X, 0), ValueError),
        ("state", H, TypeError),
        ("state", (H,), TypeError),
        ("state", (H, H, H), TypeError),
        ("state", (H, H[0]), ValueError),
        ("state", (H[:, :2], H), ValueError),
        ("state", (H, "c"), TypeError),
        ("lengths", [1, 2], ValueError),
        ("lengths", np.array([1, 2, 7]), ValueError),
        ("lengths", np.array([1, 2, -1]), ValueError),
        ("lengths", [1, 2, 2.5], ValueError),
        ("lengths", [1, 2, np.nan], ValueError),
        ("lengths", [1, 2, 2**70], ValueError),
        ("lengths", [True, True, False], TypeError),
        ("lengths", 3, ValueError),
        ("mask", np.ones((3, 6), bool), ValueError),
        ("mask", np.full((6, 3), 2), ValueError),
        ("reset", np.ones(6, bool), ValueError),
        ("reset", np.full((6, 3), 0.5), ValueError),
        ("return_sequences", "no", TypeError),
    ],
)
def test_invalid_call_argument_is_named_in_error(method, name, value, error):
    with pytest.raises(error, match=rf"\b{name} "):
        getattr(fastlstm.LSTM(4, 5), method)(**{"x": X, name: value})


def test_invalid_backward_argument_is_named_in_error():
    lstm = fastlstm.LSTM(4, 5)
    other_lstm = fastlstm.LSTM(4, 5)
    y, state, tape = lstm.forward(X)
    with pytest.raises(ValueError, match=r"dy has shape \(3, 5\), expected \(6, 3, 5\)"):
        lstm.backward(tape, y[0])
    with pytest.raises(TypeError, match="dstate"):
        lstm.backward(tape, y, state[0])
    with pytest.raises(TypeError, match="tape is a ndarray"):
        lstm.backward(y, tape)
    with pytest.raises(ValueError, match="tape comes from another layer"):
        other_lstm.backward(tape, y)


@pytest.mark.parametrize(
    ("cell", "arguments", "error"),
    [
        ("LSTM", {"input_size": 0}, ValueError),
        ("LSTM", {"hidden_size": 2.0}, TypeError),
        ("LSTM", {"hidden_size": 10**12}, ValueError),
        ("LSTM", {"num_layers": True}, TypeError),
        ("LSTM", {"proj_size": 5}, ValueError),
        ("LSTM", {"dropout": 1.5}, ValueError),
        ("LSTM", {"zoneout": float("nan")}, ValueError),
        ("LSTM", {"bidirectional": "False"}, TypeError),
        ("LSTM", {"dtype": np.float16}, ValueError),
        ("LSTM", {"dtype": "nonsense"}, TypeError),
        ("LSTM", {"seed": -1}, ValueError),
        ("LSTM", {"forget_bias": None}, TypeError),
        ("LSTM", {"forget_bias": 10**400}, ValueError),
        ("LSTM", {"forget_bias": 3, "gates": "io"}, ValueError),
        ("LSTM", {"peephole": True}, ValueError),
        ("LSTM", {"gates": "ifg"}, ValueError),
        ("LSTM", {"gates": "ii"}, ValueError),
        ("LSTM", {"cell_clip": 0}, ValueError),
        ("LSTM", {"activations": ["tanh"]}, ValueError),
        ("LSTM", {"activations": ["tanh", "gelu", "tanh"]}, ValueError),
        ("LSTM", {"activations": [np.tanh] * 3}, TypeError),
        ("LSTM", {"coupled": True, "gates": "io"}, ValueError),
        ("LSTM", {"peephole": "full", "gates": ""}, ValueError),
        ("LSTM", {"reverse": True, "bidirectional": True}, ValueError),
        ("GRU", {"proj_size": 2}, TypeError),
        ("GRU", {"peephole": "full"}, TypeError),
        ("RNN", {"layer_norm": True}, TypeError),
        ("RNN", {"nonlinearity": "gelu"}, ValueError),
        ("RNN", {"activations": [("tanh", 2)]}, ValueError),
        ("RNN", {"nonlinearity": "relu", "activations": ["tanh"]}, ValueError),
    ],
)
def test_invalid_option_is_named_in_error(cell, arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        getattr(fastlstm, cell)(**{"input_size": 4, "hidden_size": 5} | arguments)


def test_dropout_with_one_layer_warns():
    with pytest.warns(UserWarning, match="num_layers=1"):
        fastlstm.LSTM(4, 5, dropout=0.5)


@pytest.mark.parametrize(
    "step_strides", [(1, 1), (3, 1), (2, 3), (0, 1), (1, 0), (0, 0), (-1, 1), (9, 1)]
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_overlapping_float64_windows_match_contiguous_copy(step_strides, order):
    series = np.asarray(np.random.default_rng(0).standard_normal((200, 3)), order=order)
    step_stride, feature_stride = series.strides
    strides = (step_strides[0] * step_stride, step_strides[1] * step_stride, feature_stride)
    x = np.lib.stride_tricks.as_strided(series[20:], (12, 7, 3), strides)
    layer = create_random_layer("GRU", 3, 4)
    assert_array_equal(layer(x)[0], layer(x.astype(np.float32, order="C"))[0])
