"""Reads the cells of a Keras recurrent layer from its configuration and weights."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastlstm._core.activation_names import ActivationLike
from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._keras_semantics import cells
from fastlstm.interop._assumptions import LayerOverrides
from fastlstm.interop._keras.layer import CELL_KINDS, RECURRENT_CLASSES, get_class_name
from fastlstm.interop._keras.settings import convert_activation, reject_unknown_settings
from fastlstm.interop._weights import as_weight_array

DROPOUT_SETTINGS = ("dropout", "recurrent_dropout")
_CELL_SETTINGS = (
    "activation",
    "recurrent_activation",
    "use_bias",
    "reset_after",
    *DROPOUT_SETTINGS,
)
_LOOP_SETTINGS = (
    "return_sequences",
    "go_backwards",
    "stateful",
    "time_major",
    "zero_output_for_mask",
)
_CELL_CLASSES = ("LSTMCell", "GRUCell", "SimpleRNNCell")
_CUDNN_ACTIVATIONS = {"activation": "tanh", "recurrent_activation": "sigmoid"}


class LayerConfig(NamedTuple):
    class_name: str
    config: Mapping[str, Any]


class Cell(NamedTuple):
    kind: str
    activations: list[ActivationLike]
    reset_after: bool
    tensors: dict[str, Array]  # In the engine's names, shapes and gate order
    config: Mapping[str, Any]

    @property
    def hidden_size(self) -> int:
        return int(self.tensors["weight_hh"].shape[1])


def list_directions(layer: LayerConfig) -> list[LayerConfig]:
    """Returns the forward and backward layer of a Bidirectional, or else `layer` alone."""
    class_name, config = layer
    if class_name != "Bidirectional":
        return [layer]
    reject_unknown_settings(config, ("layer", "backward_layer", "merge_mode"))
    directions = config["layer"], config.get("backward_layer") or config["layer"]
    return [LayerConfig(get_class_name(inner), inner["config"]) for inner in directions]


def read_stack(
    direction: LayerConfig, weights: Iterator[Array], version: str | None, overrides: LayerOverrides
) -> list[Cell]:
    """Returns the stacked cells of one direction, and consumes their arrays from `weights`."""
    return [_read_cell(cell, weights, version, overrides) for cell in _list_cells(direction)]


def _list_cells(direction: LayerConfig) -> list[LayerConfig]:
    """Each cell is named for the corresponding layer class: "LSTM" for an LSTMCell."""
    class_name, config = direction
    if class_name in CELL_KINDS:
        reject_unknown_settings(config, _LOOP_SETTINGS + _CELL_SETTINGS)
        return [direction]
    if class_name != "RNN":
        raise ValueError(
            f"class_name is {class_name!r:.120}, expected one of Keras's "
            f"{', '.join(RECURRENT_CLASSES)}."
        )
    reject_unknown_settings(config, (*_LOOP_SETTINGS, "cell"))
    is_stacked = get_class_name(config["cell"]) == "StackedRNNCells"
    cell_configs = []
    for cell in config["cell"]["config"]["cells"] if is_stacked else [config["cell"]]:
        cell_class = get_class_name(cell)
        if cell_class not in _CELL_CLASSES:
            raise ValueError(
                f"cell has class_name {cell_class!r:.120}, expected one of Keras's "
                f"{', '.join(_CELL_CLASSES)}."
            )
        reject_unknown_settings(cell["config"], _CELL_SETTINGS)
        cell_configs.append(LayerConfig(cell_class.removesuffix("Cell"), cell["config"]))
    return cell_configs


def _read_cell(
    cell: LayerConfig, weights: Iterator[Array], version: str | None, overrides: LayerOverrides
) -> Cell:
    class_name, config = cell
    kind = CELL_KINDS[class_name]
    is_cudnn = class_name.startswith("CuDNN")
    # A GRU saved before Keras had the reset_after option behaves as reset_after=False.
    reset_after = kind != "GRU" or is_cudnn or config.get("reset_after", False)
    tensors = _read_kernels(kind, config, weights, is_cudnn)
    if config.get("use_bias", True):
        gate_width = len(tensors["weight_hh"])
        bias = _read_weight(weights, "bias")
        if is_cudnn:
            array_checks.check_shape("bias", bias, (2 * gate_width,), "")
            bias = bias.reshape(2, gate_width)
        else:
            shape = (
                (2, gate_width) if cells.has_recurrent_bias(kind, reset_after) else (gate_width,)
            )
            array_checks.check_shape("bias", bias, shape, "")
        tensors["bias_ih"], tensors["bias_hh"] = cells.split_bias(bias, np)
    activation_config = _CUDNN_ACTIVATIONS if is_cudnn else config
    options = cells.get_activation_options(kind)
    return Cell(
        kind=kind,
        activations=[
            convert_activation(activation_config[option], version, overrides, option)
            for option in options
        ],
        reset_after=reset_after,
        tensors={name: cells.reorder_weight(array, kind, np) for name, array in tensors.items()},
        config=config,
    )


def _read_kernels(
    kind: str, config: Mapping[str, Any], weights: Iterator[Array], is_cudnn: bool
) -> dict[str, Array]:
    """Returns weight_ih and weight_hh in the engine's shapes, but in Keras's gate order."""
    kernel = _read_weight(weights, "kernel", ndim=2)
    recurrent_kernel = _read_weight(weights, "recurrent_kernel", ndim=2)
    units = config.get("units", len(recurrent_kernel))
    gate_count = cells.count_gates(kind)
    array_checks.check_shape("kernel", kernel, (len(kernel), gate_count * units), "")
    array_checks.check_shape("recurrent_kernel", recurrent_kernel, (units, gate_count * units), "")
    return {
        name: _convert_cudnn_kernel(array, gate_count) if is_cudnn else array.T
        for name, array in [("weight_ih", kernel), ("weight_hh", recurrent_kernel)]
    }


def _read_weight(weights: Iterator[Array], name: str, ndim: int | None = None) -> Array:
    if (array := next(weights, None)) is None:
        raise ValueError(
            f"The weight {name} is missing, expected a built layer. If the layer is not built, "
            "call build first."
        )
    return as_weight_array(name, array, ndim)


def _convert_cudnn_kernel(kernel: Array, gate_count: int) -> Array:
    """A CuDNN kernel has Keras's shape, but each gate's elements are in (H, I) row-major order."""
    blocks = np.split(kernel, gate_count, axis=1)
    return np.concatenate([block.reshape(block.shape[::-1]) for block in blocks])
