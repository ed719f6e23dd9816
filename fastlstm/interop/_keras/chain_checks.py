"""Checks that the graph of a Functional Keras model is a linear chain."""

from collections.abc import Mapping
from typing import Any

from fastlstm._keras_semantics import versions
from fastlstm.interop._keras.calls import LayerCall, TensorRef, flatten_value
from fastlstm.interop._keras.layer import (
    RECURRENT_CLASSES,
    KerasLayer,
    get_class_name,
    iterate_members,
)

# Keras 3 serializes the operations that compute the mask of Embedding and Masking as layers.
MASK_OPERATIONS = ("NotEqual", "Any")

_HINT = "The model is not a linear chain. read_layers returns the recurrent layers of any model."


def get_mask_value(first_layer: KerasLayer) -> float | None:
    """Returns the input value that `first_layer` masks, or None if it creates no mask."""
    config = first_layer.config or {}
    return 0 if config.get("mask_zero") else config.get("mask_value")


def check_topology(model: KerasLayer, first_layer: KerasLayer, is_first: bool = True) -> None:
    """Each layer must be called once, and only on the first output of the previous layer.

    `is_first` is whether `model` receives the input of the outermost model.
    """
    layers = {
        member.name: member
        for member in iterate_members(model)
        if member.class_name not in MASK_OPERATIONS
    }
    inner_layers = [layer for layer in layers.values() if layer.class_name != "InputLayer"]
    for index, layer in enumerate(inner_layers):
        check_topology(layer, first_layer, is_first and index == 0)
    config = model.config or {}
    if "output_layers" not in config:
        return
    # The operations that have yet to appear before the first layer's mask is complete
    pending_operations = (
        list(MASK_OPERATIONS) if first_layer.class_name == "Masking" else ["NotEqual"]
    )
    mask = flatten_value(config["input_layers"])
    previous_output: list[object] = []
    for entry in config["layers"]:
        name = entry["name"]
        if is_first and pending_operations and get_class_name(entry) == pending_operations[0]:
            if not _computes_chain_mask(entry, mask, first_layer):
                raise ValueError(
                    f"Operation {name!r:.200} ({get_class_name(entry)}) computes a custom mask, "
                    f"expected the mask of layer {first_layer.name!r:.200}. {_HINT}"
                )
            mask = [TensorRef(name, 0)]
            pending_operations.pop(0)
        elif name in layers:
            calls = layers[name].calls
            expected_inputs = [previous_output] if previous_output else []
            actual_inputs = [call.inputs for call in calls]
            previous_output = [TensorRef(name, 0)]
            for call in calls:
                _check_call_arguments(
                    layers[name], call, first_layer, None if pending_operations else mask
                )
            if len(calls) != len(expected_inputs):
                raise ValueError(
                    f"Layer {name!r:.200} has {len(calls)} calls, expected "
                    f"{len(expected_inputs)}. {_HINT}"
                )
            if actual_inputs != expected_inputs:
                raise ValueError(
                    f"Layer {name!r:.200} has the inputs {actual_inputs[0]!r:.200}, expected "
                    f"{expected_inputs[0]!r:.200}, the output of the previous layer. {_HINT}"
                )
        else:
            raise ValueError(
                f"{name!r:.200} has class_name {entry['class_name']!r:.120}, expected a layer that "
                f"is called on the output of the previous layer. {_HINT}"
            )
    if (outputs := flatten_value(config["output_layers"])) != previous_output:
        raise ValueError(
            f"output_layers is {outputs!r:.200}, expected {previous_output!r:.200}, the output of "
            f"the last layer. {_HINT}"
        )


def _check_call_arguments(
    layer: KerasLayer, call: LayerCall, first_layer: KerasLayer, chain_mask: list[object] | None
) -> None:
    has_mask = get_mask_value(first_layer) is not None
    for name, values in call.arguments.items():
        if name == "mask" and has_mask:
            # Keras 3 replaces mask=None by the propagated mask, whereas Keras 2 does not.
            is_keras_3 = layer.version is not None and versions.is_keras_3(layer.version)
            is_supported = values == chain_mask or (
                not values and (is_keras_3 or layer.name == first_layer.name)
            )
        elif name == "initial_state" and values:
            # The caller can pass a constant state, but with one Keras 3 drops the propagated mask.
            is_constant = values == call.get_constants(name)
            is_supported = layer.class_name in RECURRENT_CLASSES and is_constant and not has_mask
        else:
            is_supported = call.has_no_effect(name)
        if not is_supported:
            raise ValueError(
                f"Layer {layer.name!r:.200} is called with {name:.60}={values or None!r:.60}, "
                f"expected only the output of the previous layer. {_HINT}"
            )


def _computes_chain_mask(
    entry: Mapping[str, Any], source: list[object], first_layer: KerasLayer
) -> bool:
    """Whether the operation `entry` computes the first layer's mask, and not a custom mask."""
    mask_value = get_mask_value(first_layer)
    operands = flatten_value(entry["inbound_nodes"])
    if mask_value is None:
        return False
    if get_class_name(entry) == "Any":
        return operands == source and flatten_value(entry["config"]["axis"]) == [-1]
    return operands == [*source, mask_value]
