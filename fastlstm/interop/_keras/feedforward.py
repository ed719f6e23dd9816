"""Converts the non-recurrent layers of a Keras model to `fastlstm.nn` layers."""

from collections.abc import Mapping
from typing import Any

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.saving.saveable import deserialize
from fastlstm.interop._assumptions import LayerOverrides
from fastlstm.interop._keras.layer import KerasLayer
from fastlstm.interop._keras.settings import convert_activation, reject_unknown_settings
from fastlstm.interop._weights import as_weight_array

# The supported classes, with the settings that are converted.
FEEDFORWARD_SETTINGS = {
    "Dense": ("activation", "use_bias"),
    "Embedding": ("mask_zero",),
    "Dropout": ("rate", "noise_shape"),
    "SpatialDropout1D": ("rate",),
    "Activation": ("activation",),
    "Masking": ("mask_value",),
}


def convert_feedforward(layer: KerasLayer, overrides: LayerOverrides) -> list[nn.Layer]:
    """Returns a list, because an activation becomes a separate layer."""
    config = layer.config or {}
    reject_unknown_settings(config, FEEDFORWARD_SETTINGS[layer.class_name])
    weights = _read_weights(layer, config)
    members: list[nn.Layer] = []
    if layer.class_name == "Dense":
        members.append(_build_linear(*weights))
    if layer.class_name == "Embedding":
        members.append(_build_embedding(weights[0], config.get("mask_zero", False)))
    if layer.class_name == "Masking":
        members.append(nn.Masking(config["mask_value"]))
    if "rate" in config:
        members.append(_build_dropout(layer, config))
    activation = config.get("activation")
    if activation == "softmax":
        members.append(nn.Activation("softmax"))
    elif activation not in (None, "linear"):
        members.append(nn.Activation(convert_activation(activation, layer.version, overrides)))
    return members


def _read_weights(layer: KerasLayer, config: Mapping[str, Any]) -> list[Array]:
    weights = [as_weight_array(path, weight[()]) for path, weight in layer.weights.items()]
    weight_counts = {"Dense": 2 if config.get("use_bias", True) else 1, "Embedding": 1}
    expected_count = weight_counts.get(layer.class_name, 0)
    if len(weights) != expected_count:
        raise ValueError(
            f"The layer has {len(weights)} weights, expected {expected_count} for its "
            f"{layer.class_name} configuration."
        )
    return weights


def _build_linear(kernel: Array, bias: Array | None = None) -> nn.Linear:
    in_features, out_features = as_weight_array("kernel", kernel, 2).shape
    arguments = {
        "in_features": in_features,
        "out_features": out_features,
        "bias": bias is not None,
        "dtype": kernel.dtype,
    }
    tensors = {"weight": kernel.T} if bias is None else {"weight": kernel.T, "bias": bias}
    linear: nn.Linear = deserialize({"kind": "Linear", "arguments": arguments}, tensors)
    return linear


def _build_embedding(table: Array, mask_zero: bool) -> nn.Embedding:
    num_embeddings, embedding_dim = as_weight_array("embeddings", table, 2).shape
    arguments = {
        "num_embeddings": num_embeddings,
        "embedding_dim": embedding_dim,
        "mask_zero": mask_zero,
        "dtype": table.dtype,
    }
    description = {"kind": "Embedding", "arguments": arguments}
    embedding: nn.Embedding = deserialize(description, {"weight": table})
    return embedding


def _build_dropout(layer: KerasLayer, config: Mapping[str, Any]) -> nn.Dropout:
    is_spatial = layer.class_name == "SpatialDropout1D"
    noise_shape = (None, 1, None) if is_spatial else config.get("noise_shape")
    if noise_shape is not None and layer.is_time_distributed:
        raise ValueError(
            f"noise_shape is {noise_shape!r:.60} inside TimeDistributed, expected None. Move the "
            "layer out of TimeDistributed."
        )
    return nn.Dropout(config["rate"], noise_shape=noise_shape)
