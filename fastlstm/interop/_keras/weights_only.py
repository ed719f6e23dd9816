"""Reconstructs the configuration that a weights-only Keras file lacks."""

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.json_type import JsonObject
from fastlstm._keras_semantics.cells import CELL_KINDS
from fastlstm.interop._assumptions import LayerOverrides
from fastlstm.interop._keras.layer import is_backward_weight
from fastlstm.interop._weights import infer_cell_type

# The name of a Keras class, and its configuration.
type _LayerConfig = tuple[str, JsonObject]

_CLASS_NAMES = {kind: class_name for class_name, kind in CELL_KINDS.items()}


def infer_config(arrays: dict[str, Array], overrides: LayerOverrides) -> _LayerConfig:
    """Returns the class and configuration that match the weight shapes and `overrides`."""
    cells = [_infer_cell(weights) for weights in _group_by_cell(arrays)]
    is_bidirectional = any(map(is_backward_weight, arrays))
    cell_options = overrides.get_required(_get_required_options(cells, is_bidirectional))
    optional_names = ["return_sequences", "time_major"]
    if not is_bidirectional:
        optional_names.append("zero_output_for_mask")
    loop_options = {"return_sequences": True, **overrides.get_optional(optional_names)}
    loop_options["go_backwards"] = cell_options.pop("go_backwards")
    merge_mode = cell_options.pop("merge_mode", None)

    def serialize_cells(suffix: str, options: JsonObject) -> list[JsonObject]:
        return [
            {"class_name": class_name + suffix, "config": cell_options | options | config}
            for class_name, config in cells
        ]

    if is_bidirectional:
        if len(cells) != 2:
            raise ValueError(
                f"The bidirectional layer has {len(cells)} cells, expected 2, one per direction."
            )
        forward, backward = serialize_cells("", loop_options)
        config = {"layer": forward, "backward_layer": backward, "merge_mode": merge_mode}
        return "Bidirectional", config
    if len(cells) == 1:
        (layer,) = serialize_cells("", loop_options)
        return layer["class_name"], layer["config"]
    stack = {"class_name": "StackedRNNCells", "config": {"cells": serialize_cells("Cell", {})}}
    return "RNN", {"cell": stack, **loop_options}


def _group_by_cell(arrays: dict[str, Array]) -> list[list[Array]]:
    groups: dict[str, list[Array]] = {}
    for path, array in arrays.items():
        groups.setdefault(path.rpartition("/")[0], []).append(array)
    for cell_path, weights in groups.items():
        if len(weights) not in (2, 3):
            raise ValueError(
                f"Cell {cell_path!r:.200} has {len(weights)} weights, expected 2 or 3 for an LSTM, "
                "GRU or SimpleRNN: kernel, recurrent_kernel and optionally bias."
            )
        if weights[1].ndim != 2:
            raise ValueError(
                f"recurrent_kernel of cell {cell_path!r:.200} has shape {weights[1].shape}, "
                "expected 2 axes for an LSTM, GRU or SimpleRNN."
            )
    return list(groups.values())


def _get_required_options(cells: list[_LayerConfig], is_bidirectional: bool) -> JsonObject:
    """Returns the options that the weight shapes do not determine, with Keras's defaults."""
    options: JsonObject = {}
    for class_name, config in cells:
        if not class_name.startswith("CuDNN"):
            options["activation"] = "tanh"
        if class_name in ("LSTM", "GRU"):
            options["recurrent_activation"] = "sigmoid"
        if class_name == "GRU" and "reset_after" not in config:
            options["reset_after"] = True
    options["go_backwards"] = False
    if is_bidirectional:
        options["merge_mode"] = "concat"
    return options


def _infer_cell(weights: list[Array]) -> _LayerConfig:
    """Returns a cell's class, and the options that its weight shapes determine."""
    units, gate_width = weights[1].shape
    class_name = _CLASS_NAMES[infer_cell_type(gate_width, units)]
    if len(weights) == 2:
        return class_name, {"use_bias": False}
    if weights[2].shape == (2 * gate_width,):
        return "CuDNN" + class_name, {}
    return class_name, {"reset_after": weights[2].ndim == 2} if class_name == "GRU" else {}
