"""Converts between the attributes of ONNX's recurrent nodes and a layer's options."""

import math
from typing import TypedDict

from fastlstm._core import activation_names
from fastlstm._core.activation_names import Activation
from fastlstm._core.checks import scalar_checks
from fastlstm._core.config import DEFAULT_ACTIVATIONS, Config

# ONNX defines no default alpha and beta for these, or ONNX Runtime uses different defaults.
_ACTIVATIONS_WITHOUT_DEFAULTS = ("affine", "scaled_tanh", "thresholded_relu")


class NodeAttributes(TypedDict, total=False):
    """The types that ONNX specifies. A file with other types raises during decoding."""

    activation_alpha: list[float]
    activation_beta: list[float]
    activations: list[bytes]
    clip: float
    direction: bytes
    hidden_size: int
    input_forget: int
    layout: int
    linear_before_reset: int
    output_sequence: int


def decode_attributes(cell: str, attributes: NodeAttributes) -> dict[str, object]:
    """Returns the layer's options. Pops each known attribute, and rejects any that remain."""
    direction = attributes.pop("direction", b"forward").decode()
    scalar_checks.validate_choice("direction", direction, ["forward", "reverse", "bidirectional"])
    is_bidirectional = direction == "bidirectional"
    clip = attributes.pop("clip", math.inf)
    options: dict[str, object] = {
        "reverse": direction == "reverse",
        "bidirectional": is_bidirectional,
        "batch_first": scalar_checks.validate_bool("layout", attributes.pop("layout", 0)),
        "gate_clip": None if clip == math.inf else clip,
        "activations": _decode_activations(cell, attributes, 2 if is_bidirectional else 1),
    }
    if cell == "LSTM":
        input_forget = attributes.pop("input_forget", 0)
        options["coupled"] = scalar_checks.validate_bool("input_forget", input_forget)
    if cell == "GRU":
        options["reset_after"] = attributes.pop("linear_before_reset", 0) != 0
    attributes.pop("output_sequence", None)  # Before opset 7, it specified whether Y is optional.
    if attributes:
        raise ValueError(
            f"The node has the unsupported attributes {list(attributes)!r:.200}, expected only "
            f"those that ONNX defines for {cell}."
        )
    return options


def _decode_activations(
    cell: str, attributes: NodeAttributes, direction_count: int
) -> list[tuple[object, ...]]:
    onnx_names = [name.decode() for name in attributes.pop("activations", [])]
    # An activation consumes the next alpha and the next beta only if it has that parameter.
    alphas = iter(attributes.pop("activation_alpha", []))
    betas = iter(attributes.pop("activation_beta", []))
    if cell == "RNN" and len(onnx_names) == 2:  # ONNX's default has 2 items for any direction.
        onnx_names = onnx_names[:direction_count]
    expected_count = len(DEFAULT_ACTIVATIONS[cell]) * direction_count
    if len(onnx_names) not in (0, expected_count):
        raise ValueError(f"activations has {len(onnx_names)} items, expected {expected_count}.")
    activations: list[tuple[object, ...]] = []
    for onnx_name in onnx_names:
        name = activation_names.parse_activation(onnx_name).name
        defaults = activation_names.DEFAULT_CONSTANTS[name]
        values = [next(iterator, None) for iterator in (alphas, betas)[: len(defaults)]]
        if None in values and name in _ACTIVATIONS_WITHOUT_DEFAULTS:
            attribute_name = "activation_alpha" if values[0] is None else "activation_beta"
            raise ValueError(
                f"{attribute_name} has no value for {onnx_name}, expected an explicit value: the "
                "defaults differ between runtimes."
            )
        constants = [
            default if value is None else value
            for value, default in zip(values, defaults, strict=True)
        ]
        activations.append((name, *constants))
    return activations


def encode_attributes(config: Config) -> dict[str, object]:
    """Returns a node's attributes, without those that are zero or empty, as ONNX's defaults are."""
    attributes: dict[str, object] = {
        "hidden_size": config.hidden_size,
        "clip": config.gate_clip,
        "input_forget": int(config.coupled),
        "linear_before_reset": int(config.cell == "GRU" and config.reset_after),
    }
    if config.bidirectional:
        attributes["direction"] = "bidirectional"
    elif config.reverse:
        attributes["direction"] = "reverse"
    if not config.has_default_activations:
        attributes |= _encode_activations(config)
    return {name: value for name, value in attributes.items() if value}


def _encode_activations(config: Config) -> dict[str, object]:
    onnx_names = []
    alphas = []
    betas = []
    for direction in range(config.directions):
        for activation in config.get_activations(direction):
            if activation.name == "identity":  # ONNX has no identity activation.
                activation = Activation("affine", 1.0, 0.0)
            onnx_names.append(activation.name.title().replace("_", ""))
            constant_count = len(activation_names.DEFAULT_CONSTANTS[activation.name])
            if constant_count > 0:
                alphas.append(activation.alpha)
            if constant_count > 1:
                betas.append(activation.beta)
    return {"activations": onnx_names, "activation_alpha": alphas, "activation_beta": betas}
