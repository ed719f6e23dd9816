"""A Keras model as a tree of plain data, read from a file or from a model in memory."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from fastlstm._core.checks.array_checks import Array
from fastlstm._keras_semantics import cells
from fastlstm.interop._keras.calls import LayerCall, parse_call

MODEL_CLASSES = ("Sequential", "Functional", "Model")
CELL_KINDS = cells.CELL_KINDS | {"CuDNNLSTM": "LSTM", "CuDNNGRU": "GRU"}
RECURRENT_CLASSES = (*CELL_KINDS, "RNN", "Bidirectional")
KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")

_CELL_GROUP_PATTERN = re.compile(r"(lstm|gru|simple_rnn|stacked_rnn)_cells?(_\d+)?")


class Weight(Protocol):
    """An array in memory or in a file. `weight[()]` reads it."""

    def __getitem__(self, index: tuple[()], /) -> Array: ...


class KerasLayer(NamedTuple):
    name: str
    class_name: str  # Qualified with its module unless it is built in; "" if unknown
    config: Mapping[str, Any] | None  # None if only the weights are known
    weights: Mapping[str, Weight]  # By path, in Keras's order
    version: str | None
    members: tuple[KerasLayer, ...] = ()  # A model's layers
    is_time_distributed: bool = False
    supports_masking: bool | None = None  # None for a file, which does not store it
    calls: tuple[LayerCall, ...] = ()  # Set by `iterate_members`


def get_class_name(serialized: Mapping[str, Any]) -> str:
    """Qualifies the name of a custom class, which may equal the name of a built-in one."""
    module = serialized.get("module", "keras")
    name = serialized["class_name"]
    return str(name if str(module).split(".")[0] in KERAS_PACKAGES else f"{module}.{name}")


def iterate_members(model: KerasLayer) -> Iterator[KerasLayer]:
    """Yields the layers of `model` with their calls, which only a Functional model records."""
    config = model.config or {}
    is_functional = "output_layers" in config
    entries = {entry["name"]: entry for entry in config["layers"]} if is_functional else {}
    for member in model.members:
        nodes = entries[member.name]["inbound_nodes"] if member.name in entries else []
        is_recurrent = member.class_name in RECURRENT_CLASSES and not member.is_time_distributed
        yield member._replace(calls=tuple(parse_call(node, is_recurrent) for node in nodes))


def find_recurrent_layers(layer: KerasLayer, prefix: str = "") -> Iterator[tuple[str, KerasLayer]]:
    """Yields every layer with recurrent weights, and its path through any nested models."""
    name = prefix + layer.name
    if layer.class_name in MODEL_CLASSES:
        for member in iterate_members(layer):
            # A model forwards its call arguments to its layers.
            member = member._replace(calls=layer.calls + member.calls)
            yield from find_recurrent_layers(member, f"{name}/" if name else "")
    elif layer.class_name in RECURRENT_CLASSES:
        yield name, layer
    else:
        groups = _group_cell_weights(layer.weights)
        if layer.class_name and groups and ("" in groups or "go_backwards" in (layer.config or {})):
            yield name, layer  # An unsupported recurrent class, which the conversion rejects
            return
        for owner, weights in groups.items():
            path = name if name and len(groups) == 1 else f"{name}/{owner}".strip("/") or "layer"
            yield path, KerasLayer(path, "", None, weights, layer.version)


def unwrap_time_distributed(layer: KerasLayer) -> KerasLayer:
    """TimeDistributed only adds an axis, so it is replaced by the layer that it wraps."""
    if layer.class_name != "TimeDistributed" or layer.config is None:
        return layer
    inner = layer.config["layer"]
    return layer._replace(
        class_name=get_class_name(inner), config=inner["config"], is_time_distributed=True
    )


def is_backward_weight(path: str) -> bool:
    return any(part.startswith("backward_") for part in path.split("/")[:-1])


def _group_cell_weights(weights: Mapping[str, Weight]) -> dict[str, dict[str, Weight]]:
    """Groups the weights of recurrent cells by the path of the layer that owns them."""
    cell_paths = {path.rpartition("/")[0] for path in weights if "recurrent_kernel" in path}
    cell_counts = Counter(path.rpartition("/")[0] for path in cell_paths)
    groups: dict[str, dict[str, Weight]] = {}
    for path, weight in weights.items():
        parts = path.split("/")
        owner = parts[:-1]
        if "/".join(owner) not in cell_paths:
            continue
        # Sibling cells in a custom layer are separate layers, unless they form a StackedRNNCells.
        if cell_counts["/".join(owner[:-1])] == 1 or "stacked_rnn_cells" in path:
            while owner and _CELL_GROUP_PATTERN.fullmatch(owner[-1]):
                owner.pop()
        if len(owner) > 1 and owner[-1].startswith(("forward_", "backward_")):
            owner.pop()
        groups.setdefault("/".join(owner), {})["/".join(parts[len(owner) :])] = weight
    return groups
