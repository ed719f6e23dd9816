"""The `precision` option in imports and exports."""

import pytest

import fastlstm
from fastlstm import interop
from tests.support.frameworks import import_or_skip


@pytest.mark.parametrize("class_name", ["LSTM", "GRUCell"])
def test_from_torch_preserves_precision_of_float32_module(class_name):
    import_or_skip("torch")
    module = getattr(import_or_skip("fastlstm.torch"), class_name)(3, 5, precision="int16")
    assert interop.from_torch(module).precision == "int16"
    assert interop.from_state_dict(module.state_dict()).precision is None
    assert interop.from_torch(module.double()).precision is None


@pytest.mark.parametrize("precision", [None, "int16"])
def test_keras_wrapper_exposes_precision(precision):
    wrapper = interop.KerasRecurrent(fastlstm.GRU(3, 5, precision=precision))
    assert wrapper.precision == precision
    assert wrapper.quantize("int8").precision == "int8"


def test_to_onnx_ignores_precision():
    import_or_skip("onnx")
    float32_layer = fastlstm.LSTM(3, 5, seed=0)
    int16_layer = fastlstm.LSTM(3, 5, precision="int16", seed=0)
    assert interop.to_onnx(int16_layer) == interop.to_onnx(float32_layer)
