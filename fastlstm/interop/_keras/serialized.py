"""Reads the JSON form of a Keras layer: a dict with "class_name" and "config"."""

from collections.abc import Mapping
from typing import Any

from fastlstm.interop._keras.layer import (
    KerasLayer,
    Weight,
    get_class_name,
    unwrap_time_distributed,
)

type Serialized = Mapping[str, Any]


def list_members(model: Serialized) -> list[Serialized]:
    config = model["config"]
    return config if isinstance(config, list) else list(config["layers"])  # A list until Keras 2.2


def parse_layer(
    serialized: Serialized, weights: Mapping[str, Weight], version: str | None, *members: KerasLayer
) -> KerasLayer:
    config = serialized["config"] if isinstance(serialized["config"], dict) else {}
    name = str(config.get("name", ""))
    layer = KerasLayer(name, get_class_name(serialized), config, weights, version, members)
    return unwrap_time_distributed(layer)
