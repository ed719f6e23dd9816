"""Traverses an ONNX graph, and links each node to the producers of its inputs."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.extras import require_extra
from fastlstm.interop import _limits

with require_extra("interop"):
    import onnx
    import onnx.inliner

STANDARD_DOMAINS = ("", "ai.onnx")
# The number of leading inputs that supply the output's elements. The others supply only a shape.
_DATA_INPUT_COUNTS = {
    "Shape": 0,
    "Size": 0,
    "ConstantOfShape": 0,
    "Expand": 1,
    "Tile": 1,
    "Reshape": 1,
}


@dataclass(eq=False)
class GraphValue:
    """An initializer, the output of `producer`, or a graph input if both are None."""

    name: str
    initializer: onnx.TensorProto | None = None
    producer: onnx.NodeProto | None = None
    producer_inputs: list[GraphValue | None] = field(default_factory=list, repr=False)
    cached_array: Array | None = None


class GraphNode(NamedTuple):
    proto: onnx.NodeProto
    inputs: list[GraphValue | None]  # None for an omitted optional input


def list_nodes(model: onnx.ModelProto) -> list[GraphNode]:
    """Returns all nodes in graph order, including those of subgraphs and local functions."""
    return list(_walk_graph(_inline_functions(model).graph, ChainMap()))


def find_constant_sources(root: GraphValue, *, follow_shapes: bool) -> list[GraphValue] | None:
    """Returns the constants that `root` depends on, or None if it depends on a graph input.

    Inputs that supply only a shape count as dependencies if `follow_shapes` is true.
    """
    constants = []
    visited = {root}
    stack = [root]
    while stack:
        value = stack.pop()
        node = value.producer
        if value.initializer is not None or (node and node.op_type == "Constant"):
            constants.append(value)
        elif node is None or any(map(get_subgraphs, node.attribute)):
            return None
        else:
            if node.op_type == "ConstantOfShape":
                constants += [GraphValue(value.name, attribute.t) for attribute in node.attribute]
            input_count = None if follow_shapes else _DATA_INPUT_COUNTS.get(node.op_type)
            unvisited = set(filter(None, value.producer_inputs[:input_count])) - visited
            stack += unvisited
            visited |= unvisited
    return constants


def get_subgraphs(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else list(attribute.graphs)


def _walk_graph(
    graph: onnx.GraphProto, outer_scope: ChainMap[str, GraphValue]
) -> Iterator[GraphNode]:
    """Names that `graph` defines shadow those of `outer_scope`."""
    scope = outer_scope.new_child({item.name: GraphValue(item.name) for item in graph.input})
    _limits.check_depth(len(scope.maps))
    scope.update({tensor.name: GraphValue(tensor.name, tensor) for tensor in graph.initializer})
    # ONNX requires the nodes to be in topological order.
    for node in graph.node:
        inputs = [scope.get(name) or GraphValue(name) if name else None for name in node.input]
        yield GraphNode(node, inputs)
        for attribute in node.attribute:
            for subgraph in get_subgraphs(attribute):
                yield from _walk_graph(subgraph, scope)
        scope.update({name: GraphValue(name, None, node, inputs) for name in node.output})


def _inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inlines local functions. Checks the node count first, since it can grow exponentially."""
    functions = {
        (function.domain, function.name, function.overload): function
        for function in model.functions
    }

    @cache
    def count_call_nodes(key: tuple[str, str, str]) -> int:
        return count_body_nodes(functions[key]) if key in functions else 1

    def count_body_nodes(body: onnx.GraphProto | onnx.FunctionProto) -> int:
        node_count = 0
        for node in body.node:
            node_count += count_call_nodes((node.domain, node.op_type, node.overload))
            for attribute in node.attribute:
                node_count += sum(map(count_body_nodes, get_subgraphs(attribute)))
        return node_count

    if not functions:
        return model
    _limits.check_item_count(count_body_nodes(model.graph))
    return onnx.inliner.inline_local_functions(model)
