"""Imports live layers and models of Keras 2 or 3."""

import sys
from collections.abc import Sequence
from typing import Protocol, cast

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.json_type import JsonObject
from fastlstm.interop._assumptions import Assumptions, convert_named_layers
from fastlstm.interop._keras.chain import convert_chain
from fastlstm.interop._keras.convert import convert_recurrent
from fastlstm.interop._keras.layer import (
    KERAS_PACKAGES,
    MODEL_CLASSES,
    KerasLayer,
    get_class_name,
    unwrap_time_distributed,
)
from fastlstm.interop._keras.recurrent import KerasRecurrent


class _LiveLayer(Protocol):
    """The attributes that are read from a layer of any of KERAS_PACKAGES."""

    name: str
    supports_masking: bool
    layers: Sequence[_LiveLayer]  # Only in a model
    forward_layer: _LiveLayer  # Only in a Bidirectional
    backward_layer: _LiveLayer  # Only in a Bidirectional

    def get_config(self) -> JsonObject: ...

    def get_weights(self) -> list[Array]: ...


def from_keras(source: object, assume: Assumptions = None) -> KerasRecurrent | nn.Sequential:
    """Copies a built recurrent layer, or a model that is a linear chain as in `read_model`.

    A layer with `stateful=True` needs `assume={"passes_state": True}`.
    """
    packages = [base.__module__.split(".")[0] for base in type(source).__mro__]
    package = next((name for name in packages if name in KERAS_PACKAGES), None)
    if package is None or not hasattr(source, "get_weights"):
        raise TypeError(
            f"source is a {type(source).__name__}, expected a Keras layer or model. For a file, "
            "use read_layers or read_model."
        )
    # The Keras inside TensorFlow 1 and early 2 behaves as tf.keras 2.
    version = "2.2.4-tf" if package == "tensorflow" else sys.modules[package].__version__
    layer = _read_live_layer(cast(_LiveLayer, source), version)
    if layer.class_name in MODEL_CLASSES:
        return convert_chain(layer, assume)
    return convert_named_layers([(layer.name, layer)], convert_recurrent, assume)[layer.name]


def _read_live_layer(source: _LiveLayer, version: str) -> KerasLayer:
    serialized = {"module": type(source).__module__, "class_name": type(source).__name__}
    class_name = get_class_name(serialized)
    if "." in class_name:  # A custom class, which is rejected later and may lack get_config
        return KerasLayer(source.name, class_name, config={}, weights={}, version=version)
    if class_name in MODEL_CLASSES:
        members = tuple(_read_live_layer(member, version) for member in source.layers)
        return KerasLayer(source.name, class_name, source.get_config(), {}, version, members)
    is_bidirectional = class_name == "Bidirectional"
    directions = [source.forward_layer, source.backward_layer] if is_bidirectional else [source]
    arrays = [array for direction in directions for array in direction.get_weights()]
    weights = {f"weight {index}": array for index, array in enumerate(arrays)}
    layer = KerasLayer(source.name, class_name, source.get_config(), weights, version)
    return unwrap_time_distributed(layer._replace(supports_masking=source.supports_masking))
