"""Inference-only layers with quantized weights."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np

from fastlstm._core.checks import array_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import State
from fastlstm._core.config import Config, Shape
from fastlstm._core.json_type import JsonObject
from fastlstm._core.layers import fixed_point
from fastlstm._core.layers.inference import InferenceLayer
from fastlstm._core.layers.summary import format_summary
from fastlstm._core.module import compare_names
from fastlstm._core.native import NativeLayer, NativeWeights, QuantizedMatrix
from fastlstm._core.parameters import Parameters, copy_validated
from fastlstm._core.saving.saveable import PickledAsSaved

# Files store the scales of a quantized matrix under its name with these suffixes.
_ROW_SCALES_SUFFIX = ".step"
_SMOOTHING_SCALES_SUFFIX = ".balance"
_SCALE_SUFFIXES = (_ROW_SCALES_SUFFIX, _SMOOTHING_SCALES_SUFFIX)


class Quantized[StateType: State = State](InferenceLayer[StateType], PickledAsSaved):
    """The result of a layer's `quantize`. It is called, streamed and saved like the layer.

    The input, the output, the biases, the cell update and the state are float32.
    """

    _derived_attributes = ("_params", "_config", "_precision")

    def _deserialize_state(self, arguments: JsonObject, tensors: dict[str, Array]) -> None:
        self._precision = _validate_precision(arguments["precision"])
        self._config = Config(arguments["cell"], **arguments["options"], dtype="float32")
        native_layer = NativeLayer(self._config)
        arrays = _validate_tensors(tensors, native_layer.get_parameter_shapes())
        self._params = Parameters(arrays, partial(_bind_weights, native_layer))

    def _serialize_state(self) -> tuple[JsonObject, dict[str, Array]]:
        return _serialize_arguments(self._config, self._precision), self._params.snapshot.arrays

    @property
    def precision(self) -> str:
        """The `precision` argument of `quantize`."""
        return self._precision

    @property
    def precisions(self) -> dict[str, str]:
        """The actual precision of each matrix: "int8", "int16" or "float32"."""
        arrays = self._params.snapshot.arrays
        return {name: array.dtype.name for name, array in arrays.items() if array.ndim == 2}

    def state_dict(self) -> dict[str, Array]:
        """Returns the dequantized weights in float32, with the float layer's parameter names."""
        arrays = self._params.snapshot.arrays
        return {
            name: _dequantize_parameter(arrays, name)
            for name in arrays
            if not name.endswith(_SCALE_SUFFIXES)
        }

    def summary(self) -> str:
        """Returns the float layer's summary, followed by the precision of each matrix."""
        precisions = ", ".join(f"{name} {dtype}" for name, dtype in self.precisions.items())
        return f"{format_summary(self._config, repr(self))}\n  precision   {precisions}"

    def forward(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(
            "forward and backward require a float layer, but this is a quantized layer "
            f"({self.precision}) for inference only. Train the float layer instead."
        )

    backward = forward

    def __repr__(self) -> str:
        return f"{self._config.format_call(self._config.cell)}.quantize({self._precision!r})"


def quantize(config: Config, weights: dict[str, Array], precision: str) -> Quantized:
    precision = _validate_precision(precision)
    tensors = dict(weights)
    for name, weight in weights.items():
        if not (np.abs(weight) <= np.finfo(np.float32).max).all():
            invalid_value = weight[~(np.abs(weight) <= np.finfo(np.float32).max)][0]
            raise ValueError(
                f"{name} holds {invalid_value}, expected finite float32 values to quantize."
            )
        if weight.ndim != 2:
            continue
        input_bias = _compute_input_bias(weights, name)
        if quantized := fixed_point.quantize_matrix(weight, precision, input_bias):
            tensors[name] = quantized.integers
            tensors[name + _ROW_SCALES_SUFFIX] = quantized.row_scales
            tensors[name + _SMOOTHING_SCALES_SUFFIX] = quantized.smoothing_scales
    return from_tensors(config, tensors, precision)


def from_tensors(config: Config, tensors: dict[str, Array], precision: str) -> Quantized:
    """Creates a layer from weights that are already quantized, and their scales."""
    float32_config = replace(config, dtype="float32", precision=None)
    layer = Quantized()
    layer._deserialize_state(_serialize_arguments(float32_config, precision), tensors)
    return layer


def replace_tensors(layer: Quantized, tensors: dict[str, Array]) -> Quantized:
    """Returns a copy with some weights replaced. Those without scales are quantized first."""
    float_tensors = {
        name: array
        for name, array in tensors.items()
        if "." not in name and name + _ROW_SCALES_SUFFIX not in tensors
    }
    weights = layer.state_dict()
    requantized = quantize(layer.config, weights | float_tensors, layer.precision)
    unchanged_tensors = _select_tensors(layer, weights.keys() - tensors.keys())
    merged = unchanged_tensors | tensors | _select_tensors(requantized, float_tensors)
    return from_tensors(layer.config, merged, layer.precision)


def _select_tensors(layer: Quantized, names: Collection[str]) -> dict[str, Array]:
    """Returns the parameters in `names`, with their scales."""
    arrays = layer._params.snapshot.arrays
    return {key: array for key, array in arrays.items() if key.partition(".")[0] in names}


def _compute_input_bias(weights: dict[str, Array], name: str) -> Array | None:
    """Returns bias_ih + bias_hh if `name` is the first layer's weight_ih, and otherwise None."""
    if not name.startswith("weight_ih_l0"):
        return None
    suffix = name.removeprefix("weight_ih")
    return np.asarray(
        np.add(weights.get("bias_ih" + suffix, 0), weights.get("bias_hh" + suffix, 0))
    )


def _dequantize_parameter(arrays: dict[str, Array], name: str) -> Array:
    row_scales = arrays.get(name + _ROW_SCALES_SUFFIX)
    if row_scales is None:
        return arrays[name].copy()
    smoothing_scales = arrays.get(name + _SMOOTHING_SCALES_SUFFIX, 1)
    return np.asarray(arrays[name] * row_scales[:, None] * smoothing_scales)


def _serialize_arguments(config: Config, precision: str) -> JsonObject:
    return {"cell": config.cell, "options": config.get_arguments(), "precision": precision}


def _bind_weights(native_layer: NativeLayer, arrays: dict[str, Array]) -> NativeWeights:
    """The engine takes int8 weights as int16. It packs them immediately and keeps no such copy."""
    parameters: list[Array | QuantizedMatrix] = []
    for name, array in arrays.items():
        if name + _ROW_SCALES_SUFFIX in arrays:
            matrix = QuantizedMatrix(
                integers=array.astype(np.int16, copy=False),
                row_scales=arrays[name + _ROW_SCALES_SUFFIX],
                bit_count=8 * array.itemsize,
                smoothing_scales=arrays.get(name + _SMOOTHING_SCALES_SUFFIX),
            )
            parameters.append(matrix)
        elif not name.endswith(_SCALE_SUFFIXES):
            parameters.append(array)
    return native_layer.bind(parameters)


def _validate_precision(precision: object) -> str:
    return scalar_checks.validate_choice("precision", precision, ["int16", "int8"])


def _validate_tensors(tensors: dict[str, Array], shapes: dict[str, Shape]) -> dict[str, Array]:
    """Returns copies in the order of `shapes`, each quantized matrix followed by its scales."""
    quantized_names = [
        name for name in shapes if name in tensors and tensors[name].dtype.kind == "i"
    ]
    row_scale_keys = [name + _ROW_SCALES_SUFFIX for name in quantized_names]
    smoothing_keys = [name + _SMOOTHING_SCALES_SUFFIX for name in quantized_names]
    # Format version 1 has no smoothing scales.
    present_smoothing_keys = [key for key in smoothing_keys if key in tensors]
    compare_names([*shapes, *row_scale_keys, *present_smoothing_keys], tensors)
    arrays = {}
    for name, shape in shapes.items():
        if name in quantized_names:
            arrays.update(_validate_quantized_matrix(tensors, name, shape))
        else:
            arrays[name] = copy_validated(name, tensors[name], shape, np.float32)
    return arrays


def _validate_quantized_matrix(
    tensors: dict[str, Array], name: str, shape: Shape
) -> dict[str, Array]:
    """Returns copies of the matrix `name` and of its scales."""
    integers = tensors[name]
    array_checks.check_shape(name, integers, shape, "")
    if integers.ndim != 2 or integers.dtype not in (np.int8, np.int16):
        raise ValueError(
            f"{name} has dtype {integers.dtype} and shape {integers.shape}, expected a matrix of "
            "int8 or int16."
        )
    fixed_point.check_overflow(name, integers, name + _SMOOTHING_SCALES_SUFFIX in tensors)
    arrays = {name: np.array(integers, order="C")}
    scale_shapes = {
        name + _ROW_SCALES_SUFFIX: shape[:1],
        name + _SMOOTHING_SCALES_SUFFIX: shape[1:],
    }
    for key, scale_shape in scale_shapes.items():
        if key in tensors:
            arrays[key] = copy_validated(key, tensors[key], scale_shape, np.float32)
    return arrays
