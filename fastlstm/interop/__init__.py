"""Imports weights from PyTorch, Keras, TensorFlow 1 and ONNX, and exports them to ONNX.

An imported layer reproduces the outputs of its source. Otherwise the import raises an error.
"""

from fastlstm._core.saving.public_names import set_public_module as _set_public_module
from fastlstm.interop._keras.in_memory import from_keras
from fastlstm.interop._keras.recurrent import KerasRecurrent
from fastlstm.interop._onnx.write import to_onnx
from fastlstm.interop._pytorch.modules import from_torch
from fastlstm.interop._pytorch.state_dict import from_state_dict
from fastlstm.interop._readers import read_layers, read_model
from fastlstm.interop._tensorflow import from_tf1

__all__ = [
    "KerasRecurrent",
    "from_keras",
    "from_state_dict",
    "from_tf1",
    "from_torch",
    "read_layers",
    "read_model",
    "to_onnx",
]

_set_public_module(__name__)
