"""Quantized modules match quantized NumPy layers, and can be saved, loaded and restored."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastlstm.torch
from fastlstm import interop
from tests.support.assertions import assert_array_equal
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    assert_tensors_equal,
    flatten_tensors,
    save_to_buffer,
)

PRECISIONS = ["int16", "int8"]


class LSTMWithGain(nn.LSTM):
    def __init__(self):
        super().__init__(64, 64)
        self.gain = nn.Parameter(torch.rand(()))


FACTORIES = {
    "stack": lambda: nn.LSTM(64, 96, 2, batch_first=True, bidirectional=True, proj_size=64),
    "cell": lambda: nn.GRUCell(64, 64),
    "narrow": lambda: nn.RNN(64, 2, bias=False),
    "options": lambda: fastlstm.torch.LSTM(64, 64, layer_norm=True, precision="int16"),
    "subclass": LSTMWithGain,
    "accelerated subclass": lambda: fastlstm.torch.accelerate(LSTMWithGain()),
    "weight norm": lambda: parametrizations.weight_norm(nn.GRU(64, 64), "weight_hh_l0"),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_quantized_module_equals_quantized_numpy_layer(kind, precision):
    module = getattr(nn, kind)(64, 64)
    x = torch.randn(1, 5, 64)
    expected = interop.from_torch(module).quantize(precision)(x.numpy())[0]
    float_size = len(save_to_buffer(module.state_dict()).getvalue())
    assert fastlstm.torch.quantize(module, precision) is module
    y = flatten_tensors(module(x[0] if kind in CELL_KINDS else x))[0]
    assert_array_equal(y.reshape(expected.shape), expected)
    assert isinstance(module, getattr(nn, kind))
    assert isinstance(module, fastlstm.torch.Quantized)
    assert f"quantized={precision!r}" in repr(module)
    assert len(save_to_buffer(module.state_dict()).getvalue()) < 0.7 * float_size


def test_quantized_module_accepts_state_packed_input_and_lengths():
    lstm = FACTORIES["stack"]()
    x = torch.randn(3, 6, 64)
    lengths = [2, 6, 4]
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    state = torch.randn(4, 3, 64), torch.randn(4, 3, 96)
    expected = flatten_tensors(lstm(packed, state))
    fastlstm.torch.quantize(lstm, "int16").flatten_parameters()
    y, final_state = lstm(packed, state)
    assert_tensors_close(flatten_tensors((y, final_state)), expected, 2e-3)
    assert_tensors_equal(
        lstm(x, state, lengths=lengths), (pad_packed_sequence(y, True)[0], final_state)
    )
    with pytest.raises(ValueError, match="input has shape"):
        lstm(x[..., :3])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", FACTORIES)
def test_quantized_module_round_trips(name, precision):
    def make_model():
        return nn.Sequential(nn.Linear(3, 64), FACTORIES[name]())

    model = make_model()
    x = torch.randn(5, 3)
    float_outputs = flatten_tensors(model(x))
    float_weights = copy.deepcopy(model.state_dict())
    expected = flatten_tensors(fastlstm.torch.quantize(model, precision).to("cpu").eval()(x))
    assert_tensors_close(expected, float_outputs, 2e-3 if precision == "int16" else 0.1)

    copies = [copy.deepcopy(model), torch.load(save_to_buffer(model), weights_only=False)]
    state_dicts = [torch.load(save_to_buffer(model.state_dict()))]
    if name != "weight norm":  # The parametrization changes the float weights' keys.
        state_dicts.append(float_weights)
    for weights in state_dicts:
        copies.append(fastlstm.torch.quantize(make_model(), precision))
        copies[-1].load_state_dict(weights)
    for clone in copies:
        assert_tensors_equal(flatten_tensors(clone(x)), expected)
        assert_tensors_equal(clone.state_dict(), model.state_dict())
        assert type(clone[1]).__name__ == type(model[1]).__name__
    assert b"fastlstm.torch._" not in save_to_buffer(model).getvalue()


def test_invalid_state_dict_raises_and_leaves_module_unchanged():
    lstm = fastlstm.torch.quantize(nn.LSTM(64, 64), "int8")
    x = torch.randn(5, 64)
    expected = lstm(x)
    weights = lstm.state_dict()
    with pytest.raises(RuntimeError, match=r"Missing key.*weight_ih_l0"):
        nn.LSTM(64, 64).load_state_dict(weights)
    with pytest.raises(RuntimeError, match="weight_ih_l0 has shape"):
        lstm.load_state_dict(nn.LSTM(32, 64).state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*bias_hh_l0"):
        lstm.load_state_dict({k: v for k, v in weights.items() if k != "bias_hh_l0"})
    with pytest.raises(RuntimeError, match=r"Unexpected key.*other"):
        lstm.load_state_dict(weights | {"other": x})
    assert_tensors_equal(lstm(x), expected)


def test_failed_quantize_leaves_all_modules_unchanged():
    model = nn.ModuleList([nn.GRU(64, 64), nn.GRU(64, 64)])
    with pytest.raises(ValueError, match="precision is 'int4'"):
        fastlstm.torch.quantize(model, "int4")
    model[1].weight_hh_l0.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="weight_hh_l0 holds nan"):
        fastlstm.torch.quantize(model, "int8")
    prune.l1_unstructured(model[1], "weight_hh_l0", 0.5)
    with pytest.raises(ValueError, match="weight_hh_l0 is computed by a hook"):
        fastlstm.torch.quantize(model, "int8")
    assert [type(module) for module in model] == [nn.GRU] * 2


def test_backward_export_tracing_and_from_torch_raise():
    model = nn.Sequential(nn.Linear(3, 64), nn.GRU(64, 64))
    x = torch.randn(5, 3)
    fastlstm.torch.quantize(model, "int8")
    with pytest.raises(RuntimeError, match="inference only"):
        model(x)[0].sum().backward()
    with pytest.raises(ValueError, match="runs only eagerly"):
        torch.export.export(model, (x,))
    with pytest.raises(ValueError, match="runs only eagerly"):
        make_fx(lambda x: model(x), pre_dispatch=True)(x)
    with pytest.raises(ValueError, match="restore on it first"):
        interop.from_torch(model[1])
    with torch.no_grad():
        assert_tensors_equal(torch.compile(model, backend="eager")(x), model(x))


@pytest.mark.parametrize("name", ["stack", "cell", "subclass"])
def test_restore_registers_dequantized_weights_as_parameters(name):
    module = FACTORIES[name]()
    x = torch.randn(5, 64)
    kind = type(module)
    weights = copy.deepcopy(module.state_dict())
    expected = fastlstm.torch.quantize(module, "int16")(x)
    assert type(fastlstm.torch.restore(module)) is kind
    assert_tensors_close(dict(module.named_parameters()), dict(weights), 1e-4)
    assert_tensors_close(module(x), expected, 1e-3)


@pytest.mark.parametrize("name", ["stack", "cell", "weight norm"])
def test_restore_preserves_requires_grad(name):
    module = FACTORIES[name]().requires_grad_(False)
    trainable = "bias_ih" if name == "cell" else "bias_ih_l0"
    getattr(module, trainable).requires_grad_()
    with torch.no_grad():
        fastlstm.torch.quantize(module, "int8")
    for clone in (torch.load(save_to_buffer(module), weights_only=False), module):
        parameters = fastlstm.torch.restore(clone).named_parameters()
        assert [key for key, parameter in parameters if parameter.requires_grad] == [trainable]


@pytest.mark.parametrize("is_source_quantized", [False, True])
@pytest.mark.parametrize("prefixes", [("bias_hh",), ("weight_hh",), ("weight_ih", "bias_ih")])
@pytest.mark.parametrize("kind", ["LSTM", "GRUCell"])
def test_partial_load_replaces_only_given_weights(kind, prefixes, is_source_quantized):
    def select_weights(module):
        return {key: t for key, t in module.state_dict().items() if key.startswith(prefixes)}

    source, target = (getattr(nn, kind)(64, 64) for _ in range(2))
    expected = copy.deepcopy(target)
    x = torch.randn(5, 64)
    expected_keys = expected.load_state_dict(select_weights(source), strict=False)
    if is_source_quantized:
        fastlstm.torch.quantize(source, "int8")
    keys = fastlstm.torch.quantize(target, "int8").load_state_dict(
        select_weights(source), strict=False
    )
    assert keys == expected_keys
    assert_tensors_equal(target(x), fastlstm.torch.quantize(expected, "int8")(x))


@pytest.mark.parametrize("suffix", [".integers", ".step", ".balance"])
def test_incomplete_quantized_weight_is_reported_and_not_loaded(suffix):
    source, target = (fastlstm.torch.quantize(nn.LSTM(64, 64), "int8") for _ in range(2))
    initial_state_dict = target.state_dict()
    state_dict = {
        key: t for key, t in source.state_dict().items() if key.startswith("weight_hh_l0")
    }
    del state_dict["weight_hh_l0" + suffix]
    assert "weight_hh_l0" + suffix in target.load_state_dict(state_dict, strict=False).missing_keys
    assert_tensors_equal(target.state_dict(), initial_state_dict)


def test_float_weights_in_mixed_state_dict_are_quantized():
    source = nn.LSTM(64, 64)
    target = fastlstm.torch.quantize(nn.LSTM(64, 64), "int8")
    state_dict = {key: t for key, t in source.state_dict().items() if key != "weight_hh_l0"}
    expected = fastlstm.torch.quantize(source, "int8").state_dict()
    target.load_state_dict(state_dict | {k: t for k, t in expected.items() if "weight_hh_l0" in k})
    assert_tensors_equal(target.state_dict(), expected)
