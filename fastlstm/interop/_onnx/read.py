"""Converts ONNX's LSTM, GRU and RNN nodes to layers."""

from typing import cast

import numpy as np

from fastlstm._core.checks import array_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.extras import require_extra
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm.interop._assumptions import Assumptions, LayerOverrides, convert_named_layers
from fastlstm.interop._limits import MemoryBudget
from fastlstm.interop._onnx.attributes import NodeAttributes, decode_attributes
from fastlstm.interop._onnx.constant_folding import ConstantFolder
from fastlstm.interop._onnx.graph import (
    STANDARD_DOMAINS,
    GraphNode,
    GraphValue,
    find_constant_sources,
    list_nodes,
)
from fastlstm.interop._onnx.recorded_options import decode_options
from fastlstm.interop._source import ModelFile
from fastlstm.interop._weights import (
    ONNX_GATE_ORDER,
    TORCH_GATE_ORDER,
    as_weight_array,
    make_layer,
    reorder_gates,
)

with require_extra("interop"):
    import onnx

# The operators' formal input names, in positional order
_GRU_AND_RNN_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h")
_LSTM_INPUTS = (*_GRU_AND_RNN_INPUTS, "initial_c", "P")
_QUANTIZATION_INPUTS = ("W_scale", "W_zero_point", "R_scale", "R_zero_point")

_WEIGHT_NDIMS = {"W": 3, "R": 3, "B": 2, "P": 2}


def read_onnx(source: ModelFile, budget: MemoryBudget, assume: Assumptions) -> dict[str, Recurrent]:
    model = onnx.load_model_from_string(source.file.read())
    constants = ConstantFolder(model, source.path, budget)
    nodes = list_nodes(model)
    # Matching the suffix includes other domains' variants, which raise rather than being skipped.
    recurrent_nodes = [
        (node.proto.name or node.proto.op_type.lower(), node)
        for node in nodes
        if node.proto.op_type.endswith(tuple(ONNX_GATE_ORDER))
    ]
    if not recurrent_nodes:
        raise ValueError(
            "The model has no LSTM, GRU or RNN node, expected at least 1. A cell that the "
            "exporter unrolled into MatMul and activation nodes cannot be detected: import the "
            "weights from the original checkpoint instead."
        )
    # `to_onnx` records options in the node whose first input the recurrent node produces.
    options_by_producer_id = {
        id(inputs[0].producer): options
        for proto, inputs in nodes
        if (options := decode_options(proto.doc_string)) and inputs and inputs[0]
    }

    def convert_layer(node: GraphNode, overrides: LayerOverrides) -> Recurrent:
        recorded_options = options_by_producer_id.get(id(node.proto), {})
        return _convert_node(node, constants, recorded_options, overrides)

    return convert_named_layers(recurrent_nodes, convert_layer, assume, allow_skip=True)


def _convert_node(
    node: GraphNode,
    constants: ConstantFolder,
    recorded_options: dict[str, object],
    overrides: LayerOverrides,
) -> Recurrent:
    cell = _get_cell(node.proto)
    inputs = _bind_inputs(node, cell)
    weights = _evaluate_weights(inputs, constants)
    _check_constant_call_arguments(inputs, constants, overrides)
    attributes = _read_attributes(node.proto)
    hidden_size = attributes.pop("hidden_size", weights["R"].shape[2])
    options = decode_attributes(cell, attributes)
    # Exporters write layout=0 for a batch-first model too, and insert a Transpose before the node.
    layout_override = {} if options["batch_first"] else overrides.get_optional(["batch_first"])
    options |= recorded_options | layout_override
    return make_layer(
        cell,
        _convert_weights(cell, weights, hidden_size, options),
        input_size=weights["W"].shape[2],
        hidden_size=hidden_size,
        bias="B" in weights,
        peephole="diagonal" if "P" in weights else None,
        **options,
    )


def _is_quantized_lstm(node: onnx.NodeProto) -> bool:
    """Whether `node` is the LSTM operator that ONNX Runtime's `quantize_dynamic` writes."""
    return (node.domain, node.op_type) == ("com.microsoft", "DynamicQuantizeLSTM")


def _get_cell(node: onnx.NodeProto) -> str:
    if _is_quantized_lstm(node):
        return "LSTM"
    if node.op_type not in ONNX_GATE_ORDER or node.domain not in STANDARD_DOMAINS:
        raise ValueError(
            f"The operator is {node.domain}.{node.op_type}, expected the standard LSTM, GRU or RNN."
        )
    return node.op_type


def _read_attributes(node: onnx.NodeProto) -> NodeAttributes:
    values = {
        attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    return cast(NodeAttributes, values)


def _bind_inputs(node: GraphNode, cell: str) -> dict[str, GraphValue]:
    """Returns the inputs that `node` has, by their formal names."""
    quantization_names = _QUANTIZATION_INPUTS if _is_quantized_lstm(node.proto) else ()
    names = [*(_LSTM_INPUTS if cell == "LSTM" else _GRU_AND_RNN_INPUTS), *quantization_names]
    required_names = ["W", "R", *quantization_names]
    inputs = {name: value for name, value in zip(names, node.inputs, strict=False) if value}
    if not inputs.keys() >= set(required_names) or len(node.inputs) > len(names):
        raise ValueError(
            f"The {node.proto.op_type} node has the inputs {list(node.proto.input)}, expected "
            f"{names}, of which {required_names} are required."
        )
    return inputs


def _evaluate_weights(inputs: dict[str, GraphValue], constants: ConstantFolder) -> dict[str, Array]:
    """Returns W, R, and B and P if present, as floating-point arrays in ONNX's layout."""
    weights = {}
    for name, ndim in _WEIGHT_NDIMS.items():
        if name not in inputs:
            continue
        array = constants.evaluate_value(inputs[name])
        if f"{name}_scale" in inputs:
            scale = constants.evaluate_value(inputs[f"{name}_scale"])
            zero_point = constants.evaluate_value(inputs[f"{name}_zero_point"])
            weights[name] = _dequantize_weight(name, array, scale, zero_point)
        else:
            weights[name] = as_weight_array(name, array, ndim)
    # Any number of nodes can share an initializer, and each layer copies it.
    byte_count = sum(array.nbytes for array in weights.values())
    constants.budget.consume_bytes(byte_count, "The layer's copy of the weights")
    return weights


def _dequantize_weight(name: str, integers: Array, scale: Array, zero_point: Array) -> Array:
    """Converts (D, inputs, 4H) to (D, 4H, inputs). `scale` is per direction or per channel."""
    if integers.ndim != 3 or integers.dtype not in (np.int8, np.uint8):
        raise ValueError(
            f"{name} has dtype {integers.dtype} and shape {integers.shape}, expected 3 axes of "
            "int8 or uint8."
        )
    direction_count, _, channel_count = integers.shape
    scale_shape = (direction_count, channel_count) if scale.ndim == 2 else (direction_count,)
    array_checks.check_shape(f"{name}_scale", scale, scale_shape, "")
    array_checks.check_shape(f"{name}_zero_point", zero_point, scale_shape, "")
    broadcast_shape = (direction_count, -1, 1)
    centered_weights = integers.swapaxes(1, 2).astype(np.float32) - zero_point.reshape(
        broadcast_shape
    )
    return as_weight_array(name, centered_weights * scale.reshape(broadcast_shape))


def _check_constant_call_arguments(
    inputs: dict[str, GraphValue], constants: ConstantFolder, overrides: LayerOverrides
) -> None:
    """Requires `passes_state` for a stored nonzero state, and `passes_lengths` for lengths."""
    for name in ("initial_h", "initial_c"):
        if name not in inputs:
            continue
        sources = find_constant_sources(inputs[name], follow_shapes=False)
        arrays = map(constants.evaluate_value, sources or [])
        if any(array.dtype.kind not in "biu" and array.any() for array in arrays):
            reason = f"The file stores a nonzero {name}, {inputs[name].name!r}"
            overrides.require_caller_to_pass("state", reason)
    lengths = inputs.get("sequence_lens")
    if lengths and find_constant_sources(lengths, follow_shapes=True) is not None:
        reason = f"The file stores a constant sequence_lens, {lengths.name!r}"
        overrides.require_caller_to_pass("lengths", reason)


def _convert_weights(
    cell: str, weights: dict[str, Array], hidden_size: int, options: dict[str, object]
) -> dict[str, Array]:
    """Returns the layer's parameters by name, given W, R, B and P in ONNX's layout."""
    onnx_order = ONNX_GATE_ORDER[cell]
    layer_order = "igo" if options.get("coupled") else TORCH_GATE_ORDER[cell]
    suffixes = ["_l0", "_l0_reverse"] if options["bidirectional"] else ["_l0"]
    row_count = len(onnx_order) * hidden_size
    expected_shapes = {
        "W": (row_count, weights["W"].shape[2]),
        "R": (row_count, hidden_size),
        "B": (2 * row_count,),
        "P": (3 * hidden_size,),
    }
    for name, array in weights.items():
        array_checks.check_shape(name, array, (len(suffixes), *expected_shapes[name]), "")
    parameters: dict[str, Array] = {}
    for direction, suffix in enumerate(suffixes):
        arrays = {"weight_ih": weights["W"][direction], "weight_hh": weights["R"][direction]}
        if "B" in weights:
            arrays["bias_ih"], arrays["bias_hh"] = np.split(weights["B"][direction], 2)
        for name, array in arrays.items():
            parameters[name + suffix] = reorder_gates(array, onnx_order, layer_order)
        if "P" in weights:
            peepholes = reorder_gates(weights["P"][direction], "iof", layer_order.replace("g", ""))
            parameters["weight_ch" + suffix] = peepholes
    return parameters
