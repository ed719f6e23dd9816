"""Builds the ONNX model of a layer, with one standard recurrent node per stacked layer."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.extras import require_extra
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm.interop._onnx.attributes import encode_attributes
from fastlstm.interop._onnx.recorded_options import encode_options
from fastlstm.interop._weights import ONNX_GATE_ORDER, reorder_gates

if TYPE_CHECKING:
    import onnx

# OPSET and IR_VERSION are below the onnx package's defaults, which runtimes do not support yet.
OPSET = 14
IR_VERSION = 8

_TENSOR_PROTO_BOOL = 9


class _NodeSpec(NamedTuple):
    """The arguments of `onnx.helper.make_node`."""

    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, object]
    name: str | None
    doc_string: str | None


class ModelBuilder:
    """The `_add_*` methods that return a string return the name of the resulting tensor."""

    def __init__(self, layer: Recurrent, has_state: bool, has_lengths: bool) -> None:
        self._config = layer.config
        self._weights = layer.state_dict()
        self._input_state_names = list(layer.config.state_widths) if has_state else []
        self._has_lengths = has_lengths
        self._nodes: list[_NodeSpec] = []
        self._initializers: dict[str, Array] = {}
        self._add_layer_stack()
        self._add_final_state()

    def build_model(self) -> onnx.ModelProto:
        with require_extra("interop"):
            from onnx import helper, numpy_helper

        def declare_tensor(name: str, dtype: str, *shape: int | str) -> onnx.ValueInfoProto:
            element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, element_type, shape)

        def make_node(spec: _NodeSpec) -> onnx.NodeProto:
            node = helper.make_node(
                spec.op_type, spec.inputs, spec.outputs, spec.name, spec.doc_string
            )
            for name in sorted(spec.attributes):
                node.attribute.append(helper.make_attribute(name, spec.attributes[name]))
            return node

        config = self._config
        dtype = config.dtype
        leading_axes = ("batch", "steps") if config.batch_first else ("steps", "batch")
        state_shape = (config.num_layers * config.directions, "batch", config.hidden_size)
        inputs = [declare_tensor("x", dtype, *leading_axes, config.input_size)]
        for name in self._input_state_names:
            inputs.append(declare_tensor(f"{name}0", dtype, *state_shape))
        if self._has_lengths:
            inputs.append(declare_tensor("lengths", "int32", "batch"))
        output_width = config.directions * config.hidden_size
        outputs = [declare_tensor("y", dtype, *leading_axes, output_width)]
        outputs += [declare_tensor(name, dtype, *state_shape) for name in config.state_widths]
        graph = helper.make_graph(
            [make_node(spec) for spec in self._nodes],
            config.cell.lower(),
            inputs,
            outputs,
            [numpy_helper.from_array(array, name) for name, array in self._initializers.items()],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="fastlstm"
        )

    def _add_node(
        self,
        op_type: str,
        inputs: list[str],
        outputs: list[str],
        attributes: dict[str, object] | None = None,
        *,
        name: str | None = None,
        doc_string: str | None = None,
    ) -> str:
        self._nodes.append(_NodeSpec(op_type, inputs, outputs, attributes or {}, name, doc_string))
        return outputs[0]

    def _add_initializer(self, name: str, array: Array) -> str:
        self._initializers[name] = array
        return name

    def _add_layer_stack(self) -> None:
        config = self._config
        x = "x"
        if config.batch_first:  # ONNX Runtime rejects layout=1, so the nodes are time-major.
            x = self._add_node("Transpose", [x], ["x_l0"], {"perm": [1, 0, 2]})
        for name in self._input_state_names:
            layer_states = [f"{name}0_l{index}" for index in range(config.num_layers)]
            self._add_node("Split", [f"{name}0"], layer_states, {"axis": 0})
        output_width = config.directions * config.hidden_size
        output_shape = self._add_initializer("joined", np.array([0, 0, output_width], np.int64))
        for layer_index in range(config.num_layers):
            is_last = layer_index == config.num_layers - 1
            y = self._add_recurrent_node(x, layer_index)  # (steps, directions, batch, hidden)
            y = self._add_node(
                "Transpose",
                [y],
                [f"directions_l{layer_index}"],
                {"perm": [2, 0, 1, 3] if is_last and config.batch_first else [0, 2, 1, 3]},
                doc_string=encode_options(config),
            )
            output_name = "y" if is_last else f"x_l{layer_index + 1}"
            x = self._add_node("Reshape", [y, output_shape], [output_name])

    def _add_final_state(self) -> None:
        # ONNX Runtime zeroes the state of a sequence of length 0, whereas a layer keeps it.
        restores_initial_state = bool(self._input_state_names) and self._has_lengths
        if restores_initial_state:
            self._add_node("Cast", ["lengths"], ["has_steps"], {"to": _TENSOR_PROTO_BOOL})
            axis = self._add_initializer("unit_axis", np.array([1], np.int64))
            self._add_node("Unsqueeze", ["has_steps", axis], ["row_has_steps"])
        for name in self._config.state_widths:
            layer_states = [f"{name}_l{index}" for index in range(self._config.num_layers)]
            output_name = f"{name}_last" if restores_initial_state else name
            self._add_node("Concat", layer_states, [output_name], {"axis": 0})
            if restores_initial_state:
                self._add_node("Where", ["row_has_steps", output_name, f"{name}0"], [name])

    def _add_recurrent_node(self, x: str, layer_index: int) -> str:
        config = self._config
        initializers = {
            name: self._add_initializer(f"{name}_l{layer_index}", array)
            for name, array in self._convert_weights(layer_index).items()
        }
        initial_state = {name: f"{name}0_l{layer_index}" for name in self._input_state_names}
        inputs = [  # An empty name omits an optional input.
            x,
            initializers["W"],
            initializers["R"],
            initializers.get("B", ""),
            "lengths" if self._has_lengths else "",
            initial_state.get("h", ""),
            initial_state.get("c", ""),
            initializers.get("P", ""),
        ]
        while not inputs[-1]:
            inputs.pop()
        outputs = [f"{name}_l{layer_index}" for name in ("y", *config.state_widths)]
        node_name = f"{config.cell.lower()}_l{layer_index}"
        attributes = encode_attributes(config)
        return self._add_node(config.cell, inputs, outputs, attributes, name=node_name)

    def _convert_weights(self, layer_index: int) -> dict[str, Array]:
        """Returns W, R, and B and P if the layer has them, in ONNX's layout."""
        config = self._config
        suffixes = [suffix for index, _, suffix in config.iter_sublayers() if index == layer_index]

        def stack_directions(
            name: str,
            source_order: str = config.gate_order,
            target_order: str = ONNX_GATE_ORDER[config.cell],
        ) -> Array:
            arrays = [self._weights[name + suffix] for suffix in suffixes]
            if config.coupled:
                # Some runtimes ignore input_forget. The negated input-gate rows still give
                # f = 1 - i there, since sigmoid(-a) = 1 - sigmoid(a).
                arrays = [
                    np.concatenate([array, -reorder_gates(array, source_order, "i")])
                    for array in arrays
                ]
                source_order += "f"
            return np.stack([reorder_gates(array, source_order, target_order) for array in arrays])

        weights = {"W": stack_directions("weight_ih"), "R": stack_directions("weight_hh")}
        if config.bias:
            weights["B"] = np.hstack([stack_directions("bias_ih"), stack_directions("bias_hh")])
        if config.peephole:
            weights["P"] = stack_directions("weight_ch", config.gate_order.replace("g", ""), "iof")
        return weights
