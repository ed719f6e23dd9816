"""Installs and removes the hooks that run a model's recurrent layers on the engine.

The hooks are instance attributes of the layers. Keras serializes only classes, configurations and
weights, so saved files do not contain them.
"""

import warnings
from typing import Literal

import keras

from fastlstm._core.checks import scalar_checks
from fastlstm.keras import _backends, _cells
from fastlstm.keras._hook import Hook
from fastlstm.keras._loop import InnerLoop, can_use_engine

# If one of these methods returns True, Bidirectional runs a fused kernel and bypasses its layers.
_FUSION_CHECKS = ("_can_attempt_fused_lstm", "_can_attempt_fused_gru")
_TRACED_FUNCTIONS = ("train_function", "test_function", "predict_function")


def accelerate[Model](model: Model, precision: Literal["int16", "int8"] | None = None) -> Model:
    """Run the LSTM, GRU and SimpleRNN layers of `model` on the engine, and return `model`.

    `model` is a model or a single layer. It is modified in place, including the layers nested in
    Bidirectional and other layers. Weights, configuration and saved files are unchanged. An
    unsupported layer is skipped with a warning.

    With `precision` "int16" or "int8", the matrix multiplications use fixed point. With None, each
    layer keeps its current precision.
    """
    scalar_checks.validate_choice("precision", precision, [None, "int16", "int8"])
    layers = _list_layers(model)
    recurrent_layers: list[keras.layers.RNN] = [
        layer for layer in layers if isinstance(layer, tuple(_cells.CELL_CLASSES))
    ]
    if not recurrent_layers:
        warnings.warn(
            "fastlstm.keras.accelerate found no LSTM, GRU or SimpleRNN. If the model creates its "
            "layers in build, build it first.",
            stacklevel=2,
        )
    for layer in recurrent_layers:
        if reason := _backends.get_fallback_reason() or _cells.get_fallback_reason(layer):
            warnings.warn(f"fastlstm.keras.accelerate skipped {layer.name}. {reason}", stacklevel=2)
        elif precision or not _is_hooked(layer):
            layer.__dict__["inner_loop"] = InnerLoop(layer, precision)
    for layer in layers:
        if isinstance(layer, keras.layers.Bidirectional) and _is_hooked(layer.forward_layer):
            layer.__dict__.update({name: _FusionCheck(layer, name) for name in _FUSION_CHECKS})
    _clear_traced_functions(layers)
    return model


def restore[Model](model: Model) -> Model:
    """Undo `accelerate`, and return `model`."""
    layers = _list_layers(model)
    for layer in layers:
        attributes = layer.__dict__
        for name in ("inner_loop", *_FUSION_CHECKS):
            if isinstance(attributes.get(name), Hook):
                del attributes[name]
    _clear_traced_functions(layers)
    return model


class _FusionCheck(Hook):
    """Replaces one of `_FUSION_CHECKS`, and returns False while the layers use the engine."""

    def __init__(self, layer: keras.layers.Bidirectional, method_name: str) -> None:
        self._layer = layer
        self._method_name = method_name

    def __call__(self, *arguments: object, **keywords: object) -> bool:
        layer = self._layer
        forward_layer = layer.forward_layer
        has_engine_dtype = layer.compute_dtype in _cells.ENGINE_DTYPES
        if has_engine_dtype and forward_layer.built and can_use_engine(forward_layer):
            return False
        return bool(getattr(type(layer), self._method_name)(layer, *arguments, **keywords))


def _list_layers(model: object) -> list[keras.Layer]:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"model is a {type(model).__name__}, expected a model or layer of Keras 3.")
    return list(model._flatten_layers())


def _is_hooked(layer: keras.Layer) -> bool:
    return isinstance(vars(layer).get("inner_loop"), InnerLoop)


def _clear_traced_functions(layers: list[keras.Layer]) -> None:
    """Forces a retrace. A model that has already run would otherwise reuse its cached graphs."""
    for layer in layers:
        for name in _TRACED_FUNCTIONS:
            if getattr(layer, name, None) is not None:
                setattr(layer, name, None)
