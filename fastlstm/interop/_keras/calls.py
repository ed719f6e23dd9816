"""The arguments with which a Functional model of Keras calls its layers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

type _Node = Mapping[str, Any] | Sequence[Any]  # An item of "inbound_nodes", or a part of one

_INPUT_KEYWORDS = ("inputs", "sequences")
_CONSTANT_CLASSES = ("__tensor__", "__numpy__")


class TensorRef(NamedTuple):
    """A reference to an output of one of the model's layers."""

    layer_name: str
    output_index: int


class LayerCall(NamedTuple):
    """Each value is flattened to its TensorRefs and constants. None gives an empty list."""

    inputs: list[object]
    arguments: dict[str, list[object]]

    def get_constants(self, name: str) -> list[object]:
        return [item for item in self.arguments.get(name, []) if not isinstance(item, TensorRef)]

    def has_no_effect(self, name: str) -> bool:
        """Whether omitting argument `name` gives the same output, assuming no other mask."""
        values = self.arguments.get(name, [])
        if name in ("training", "initial_state"):
            return all(value == 0 for value in values)
        if name == "mask":
            return all(value == 1 for value in values)
        return name == "constants" and not values


def parse_call(node: _Node, is_recurrent: bool) -> LayerCall:
    """Parses one item of a layer's "inbound_nodes", in the format of Keras 2 or 3."""
    if isinstance(node, Mapping) and set(node) == {"args", "kwargs"}:
        keywords = dict(node["kwargs"])
        positional = list(node["args"])
        positional = positional or [keywords.pop(key) for key in _INPUT_KEYWORDS if key in keywords]
        names = ["initial_state", "mask", "training"] if is_recurrent else ["training", "mask"]
        names += [f"argument {index + 1}" for index in range(len(names) + 1, len(positional))]
        keywords.update(zip(names, positional[1:], strict=False))
        inputs = flatten_value(positional[:1])
    else:
        keywords = {}
        inputs = []
        for name, _, value, *rest in _iterate_keras_2_inputs(node):
            if name == "_CONSTANT_VALUE":
                inputs += flatten_value(value)
            else:
                inputs.append(TensorRef(name, value))
            keywords.update(*rest)
    arguments = {name: flatten_value(value) for name, value in keywords.items()}
    if is_recurrent and len(inputs) > 1:  # Keras 2 lists the state after x.
        arguments["initial_state"] = arguments.get("initial_state", []) + inputs[1:]
        inputs = inputs[:1]
    return LayerCall(inputs, arguments)


def flatten_value(value: object) -> list[object]:
    """Returns the TensorRefs and constants in a nested value."""
    if isinstance(value, Mapping):
        if value.get("class_name") == "__keras_tensor__":
            return flatten_value(value["config"]["keras_history"])
        if value.get("class_name") in _CONSTANT_CLASSES:
            return flatten_value(value["config"]["value"])
        if value.get("class_name") == "__tuple__":
            return flatten_value(value["items"] if "items" in value else value["config"]["value"])
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return [] if value is None else [value]
    if len(value) == 3 and isinstance(value[0], str) and isinstance(value[2], int):
        return [TensorRef(value[0], value[2])]
    return [leaf for item in value for leaf in flatten_value(item)]


def _iterate_keras_2_inputs(node: _Node) -> Iterator[Sequence[Any]]:
    """Yields (layer name, call index, output index, optional keywords) for each input."""
    items = list(node.values()) if isinstance(node, Mapping) else node
    if items and isinstance(items[0], str):
        yield items
    else:
        for item in items:
            yield from _iterate_keras_2_inputs(item)
