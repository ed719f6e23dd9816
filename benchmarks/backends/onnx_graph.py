"""A problem as a minimal ONNX model, with one recurrent node per layer and static shapes.

It does not use fastlstm's exporter, so that a change in the exporter cannot slow down the peers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from benchmarks.problem import Array, Problem
from benchmarks.timing import Results

type NamedArrays = dict[str, NDArray[np.generic]]
type NamedShapes = dict[str, tuple[int, ...]]

# For each gate block in ONNX's order, its index in PyTorch's order.
GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}
# The runtimes do not support the latest versions of the onnx package.
OPSET_VERSION = 14
IR_VERSION = 8


@dataclass(frozen=True)
class Graph:
    model: bytes
    inputs: NamedArrays
    output_shapes: NamedShapes

    def convert_outputs(self, outputs: Sequence[Array]) -> Results:
        """Concatenates the directions outside the timed call, so the peers keep their layout."""
        y, *states = outputs
        step_count, _, batch_size, _ = y.shape
        results = {"y": y.transpose(0, 2, 1, 3).reshape(step_count, batch_size, -1)}
        # The states are ordered by layer, and each output's name starts with "h" or "c".
        state_names = [name[0] for name in self.output_shapes][1:]
        for part_name in set(state_names):
            named_states = zip(state_names, states, strict=True)
            results[part_name] = np.concatenate(
                [state for name, state in named_states if name == part_name]
            )
        return results


def make_graph(problem: Problem) -> Graph:
    case = problem.case
    lengths = case.make_lengths()
    inputs: NamedArrays = {"x0": problem.x}
    if lengths is not None:
        inputs["lengths"] = lengths.astype(np.int32)
    state_shape = (case.direction_count, case.batch_size, case.hidden_size)
    output_shapes: NamedShapes = {f"y{case.layer_count - 1}": (case.step_count, *state_shape)}
    constants: NamedArrays = {}
    nodes = []
    for index in range(case.layer_count):
        if index > 0:
            constants["x_shape"] = np.array([case.step_count, case.batch_size, -1], np.int64)
            nodes += _make_reshape_nodes(index)
        weights = _convert_weights(problem, index)
        initial_state = {
            f"{name}{index}_in": np.split(part, case.layer_count)[index]
            for name, part in problem.state.items()
        }
        final_shapes = {f"{name}{index}_out": state_shape for name in problem.state}
        node = helper.make_node(
            case.cell,
            [f"x{index}", *weights, "" if lengths is None else "lengths", *initial_state],
            [f"y{index}", *final_shapes],
            hidden_size=case.hidden_size,
            direction="bidirectional" if case.bidirectional else "forward",
            linear_before_reset=1 if case.cell == "GRU" else None,  # PyTorch's GRU variant
        )
        nodes.append(node)
        constants |= weights
        inputs |= initial_state
        output_shapes |= final_shapes
    model = _serialize_model(case.name, nodes, inputs, output_shapes, constants)
    return Graph(model, inputs, output_shapes)


def _make_reshape_nodes(index: int) -> list[NodeProto]:
    """Returns the nodes from the previous layer's (T, D, B, H) to layer `index`'s (T, B, D·H)."""
    return [
        helper.make_node("Transpose", [f"y{index - 1}"], [f"t{index}"], perm=[0, 2, 1, 3]),
        helper.make_node("Reshape", [f"t{index}", "x_shape"], [f"x{index}"]),
    ]


def _convert_weights(problem: Problem, index: int) -> dict[str, Array]:
    parameters = problem.layer.state_dict()
    gate_order = GATE_ORDER[problem.case.cell]

    def stack_directions(name: str) -> Array:
        directions = []
        for suffix in ("", "_reverse")[: problem.case.direction_count]:
            blocks = np.split(parameters[f"{name}_l{index}{suffix}"], len(gate_order))
            directions.append(np.concatenate([blocks[gate] for gate in gate_order]))
        return np.stack(directions)

    biases = [stack_directions("bias_ih"), stack_directions("bias_hh")]
    return {
        f"W{index}": stack_directions("weight_ih"),
        f"R{index}": stack_directions("weight_hh"),
        f"B{index}": np.concatenate(biases, axis=1),
    }


def _serialize_model(
    graph_name: str,
    nodes: list[NodeProto],
    inputs: NamedArrays,
    output_shapes: NamedShapes,
    constants: NamedArrays,
) -> bytes:
    input_infos = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in inputs.items()
    ]
    output_infos = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in output_shapes.items()
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, graph_name, input_infos, output_infos, initializers)
    opset = helper.make_opsetid("", OPSET_VERSION)
    model = helper.make_model(graph, opset_imports=[opset], ir_version=IR_VERSION)
    return bytes(model.SerializeToString())
