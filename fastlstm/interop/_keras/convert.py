"""Converts one Keras recurrent layer to a KerasRecurrent."""

import warnings

import numpy as np

from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm._keras_semantics import versions
from fastlstm._keras_semantics.cells import has_per_gate_masks
from fastlstm.interop._assumptions import LayerOverrides
from fastlstm.interop._keras.calls import LayerCall
from fastlstm.interop._keras.cells import (
    DROPOUT_SETTINGS,
    Cell,
    LayerConfig,
    list_directions,
    read_stack,
)
from fastlstm.interop._keras.layer import KerasLayer, is_backward_weight
from fastlstm.interop._keras.recurrent import KerasRecurrent
from fastlstm.interop._keras.weights_only import infer_config
from fastlstm.interop._weights import as_weight_array, make_layer

# For each direction, its cells from the bottom to the top.
type _Stacks = list[list[Cell]]


def convert_recurrent(layer: KerasLayer, overrides: LayerOverrides) -> KerasRecurrent:
    # Files list frozen weights last, which may be the forward direction's.
    paths = sorted(layer.weights, key=is_backward_weight)
    arrays = {path: as_weight_array(path, layer.weights[path][()]) for path in paths}
    if layer.config is None:
        source = LayerConfig(*infer_config(arrays, overrides))
    else:
        source = LayerConfig(layer.class_name, layer.config)
    directions = list_directions(source)
    loop_config = directions[0].config
    if loop_config.get("stateful"):
        overrides.require_caller_to_pass("state", "stateful is True")

    weights = iter(arrays.values())
    stacks = [read_stack(direction, weights, layer.version, overrides) for direction in directions]
    if unused_count := len(list(weights)):
        raise ValueError(
            f"The layer has {len(paths)} weights, expected {len(paths) - unused_count} for its "
            f"{source.class_name} configuration. Their paths are {paths!r:.300}."
        )
    _check_uniform_cells(stacks)
    for call in layer.calls:
        _check_call_arguments(call, stacks, overrides)

    time_major = scalar_checks.validate_bool("time_major", loop_config.get("time_major", False))
    converted = _build_layer(stacks, batch_first=not time_major)
    if difference := _find_dropout_difference(stacks):
        message = f"Layer {layer.name!r} trains differently: {difference}. Inference is unaffected."
        warnings.warn(message, stacklevel=1)
    if len(stacks) == 2:
        zero_output_for_mask = versions.zeroes_bidirectional_padding(layer.version)
    else:
        zero_output_for_mask = loop_config.get("zero_output_for_mask", False)
    merge_mode: str = source.config.get("merge_mode", "concat")
    return KerasRecurrent(
        converted,
        return_sequences=loop_config.get("return_sequences", False),
        go_backwards=loop_config.get("go_backwards", False),
        merge_mode=merge_mode,
        zero_output_for_mask=zero_output_for_mask,
        dropout=stacks[0][0].config.get("dropout", 0),
    )


def _build_layer(stacks: _Stacks, batch_first: bool) -> Recurrent:
    has_bias = any("bias_ih" in cell.tensors for stack in stacks for cell in stack)
    tensors: dict[str, Array] = {}
    for suffix, stack in zip(["", "_reverse"], stacks, strict=False):
        for layer_index, cell in enumerate(stack):
            zeros = np.zeros_like(cell.tensors["weight_hh"][:, 0])
            default_biases = {"bias_ih": zeros, "bias_hh": zeros} if has_bias else {}
            for name, array in (default_biases | cell.tensors).items():
                tensors[f"{name}_l{layer_index}{suffix}"] = array
    first_cell = stacks[0][0]
    layer_count = len(stacks[0])
    return make_layer(
        first_cell.kind,
        tensors,
        input_size=first_cell.tensors["weight_ih"].shape[1],
        hidden_size=first_cell.hidden_size,
        num_layers=layer_count,
        bias=has_bias,
        batch_first=batch_first,
        bidirectional=len(stacks) == 2,
        reset_after=first_cell.reset_after,
        activations=[function for stack in stacks for function in stack[0].activations],
        dropout=stacks[0][-1].config.get("dropout", 0) if layer_count > 1 else 0,
        recurrent_dropout=first_cell.config.get("recurrent_dropout", 0),
    )


def _check_uniform_cells(stacks: _Stacks) -> None:
    cells = [cell for stack in stacks for cell in stack]
    values_by_setting: dict[str, list[object]] = {
        "class": [cell.kind for cell in cells],
        "units": [cell.hidden_size for cell in cells],
        "reset_after": [cell.reset_after for cell in cells],
    }
    for setting, values in values_by_setting.items():
        if len(set(values)) > 1:
            raise ValueError(
                f"The cells differ in {setting}: {values!r:.200}, expected equal values."
            )
    for stack in stacks:
        if any(cell.activations != stack[0].activations for cell in stack):
            raise ValueError(
                "The stacked cells differ in activations: "
                f"{[cell.activations for cell in stack]!r:.200}, expected equal values."
            )
    if len(stacks) == 2 and len(cells) > 2:
        raise ValueError(
            f"The Bidirectional wraps a stack and has {len(cells)} cells in total, expected 1 per "
            "direction: fastlstm merges the directions after each layer."
        )


def _check_call_arguments(call: LayerCall, stacks: _Stacks, overrides: LayerOverrides) -> None:
    """A state or mask that other layers compute is an input like x, and needs no confirmation."""
    has_dropout = any(
        cell.config.get(name) for stack in stacks for cell in stack for name in DROPOUT_SETTINGS
    )
    constants = call._replace(arguments={name: call.get_constants(name) for name in call.arguments})
    for name in call.arguments:
        if name == "training":
            if (
                has_dropout
                and not call.has_no_effect(name)
                and not overrides.get_bool("calls_forward")
            ):
                raise ValueError(
                    "The layer is called with training=True, expected False or None: dropout also "
                    "applies in inference. Call the layer's forward, and confirm that with "
                    "assume={'calls_forward': True}."
                )
        elif name in ("initial_state", "mask"):
            if not constants.has_no_effect(name):
                reason = f"The layer is called with a constant {name}"
                overrides.require_caller_to_pass(name.removeprefix("initial_"), reason)
        elif not call.has_no_effect(name):
            raise ValueError(
                f"The layer is called with the argument {name!r:.60}, expected only initial_state, "
                "mask and training. Build the model without that argument."
            )


def _find_dropout_difference(stacks: _Stacks) -> str | None:
    """Describes a difference in training that the converted layer cannot detect later."""

    def has_mixed_rates(setting: str, cells: list[Cell]) -> bool:
        return len({cell.config.get(setting, 0) for cell in cells}) > 1

    if (
        has_mixed_rates("recurrent_dropout", [cell for stack in stacks for cell in stack])
        or has_mixed_rates("dropout", [stack[0] for stack in stacks])
        or has_mixed_rates("dropout", stacks[0][1:])
    ):
        rates = {
            name: [cell.config.get(name, 0) for stack in stacks for cell in stack]
            for name in DROPOUT_SETTINGS
        }
        return f"its cells have different dropout rates, {rates}, but fastlstm uses one for all"
    first_cell = stacks[0][0]
    config = first_cell.config
    if (
        has_per_gate_masks(first_cell.kind, config.get("implementation"))
        and config.get("dropout")
        and not config.get("recurrent_dropout")
    ):
        return (
            f"with dropout={config['dropout']!r:.60}, Keras draws a dropout mask for each gate, "
            "whereas fastlstm shares one mask"
        )
    return None
