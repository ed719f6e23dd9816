"""The HDF5 layout of .keras and .weights.h5 files."""

import re
from collections import Counter
from collections.abc import Iterator

from fastlstm.interop import _limits
from fastlstm.interop._keras.hdf5 import Hdf5Index, StoredArray
from fastlstm.interop._keras.layer import MODEL_CLASSES, KerasLayer, get_class_name
from fastlstm.interop._keras.serialized import Serialized, list_members, parse_layer

_LAYER_LIST_GROUPS = ("layers", "_layer_checkpoint_dependencies")
_CELL_WEIGHT_NAMES = {"0": "kernel", "1": "recurrent_kernel", "2": "bias"}
_CELL_NAME_PATTERN = re.compile(r"(lstm|gru|simple_rnn)_cell(_\d+)?")


class Hdf5Layout:
    """Each layer is a group, whose subgroup "vars" holds its arrays. `group` is a group's path."""

    def __init__(self, index: Hdf5Index, version: str | None) -> None:
        self._index = index
        self._version = version
        self._children: dict[str, dict[str, None]] = {}  # The values are ordered sets of names.
        for path in [*index.groups, *index.arrays]:
            while path:
                parent, _, name = path.rpartition("/")
                self._children.setdefault(parent, {})[name] = None
                path = parent

    def read_layer(self, serialized: Serialized, group: str) -> KerasLayer:
        _limits.check_depth(group.count("/"))
        if get_class_name(serialized) in MODEL_CLASSES:
            layer = parse_layer(
                serialized, {}, self._version, *self._read_members(serialized, group)
            )
        else:
            layer = parse_layer(serialized, self.collect_weights(group), self._version)
        if not group:
            return layer._replace(name="")
        if layer.weights and (stored_name := self._get_layer_name(group)) not in (None, layer.name):
            raise ValueError(
                f"The weights in {group} belong to layer {stored_name!r:.200}, expected "
                f"{layer.name!r}."
            )
        return layer

    def collect_weights(self, group: str) -> dict[str, StoredArray]:
        """Returns the arrays below `group` in write order, keyed by paths as in a legacy file."""
        variables_group = _join_path(group, "vars")
        weight_names = _CELL_WEIGHT_NAMES if self._is_cell(group) else {}
        weights = {
            weight_names.get(key, key): self._index.arrays[f"{variables_group}/{key}"]
            for key in sorted(self._children.get(variables_group, ()), key=int)
        }
        subgroups = [
            (name, child_weights)
            for name in self._children.get(group, ())
            if name != "vars" and (child_weights := self.collect_weights(_join_path(group, name)))
        ]
        subgroups.sort(key=lambda item: max(array.address for array in item[1].values()))
        for name, child_weights in subgroups:
            prefix = self._get_path_prefix(name, _join_path(group, name))
            # Layers of a subclassed model may share a name.
            if any(prefix + path in weights for path in child_weights):
                prefix = name + "/"
            weights |= {prefix + path: array for path, array in child_weights.items()}
        return weights

    def _read_members(self, model: Serialized, group: str) -> Iterator[KerasLayer]:
        """A layer's group is named after its class, and numbered in the model's order."""
        children = self._children.get(group, ())
        list_group = next((name for name in _LAYER_LIST_GROUPS if name in children), "layers")
        class_counts: Counter[str] = Counter()
        for member in list_members(model):
            name = _to_snake_case(member["class_name"].split(">")[-1])
            numbered_name = f"{name}_{class_counts[name]}" if class_counts[name] else name
            class_counts[name] += 1
            yield self.read_layer(member, _join_path(group, f"{list_group}/{numbered_name}"))

    def _get_path_prefix(self, name: str, group: str) -> str:
        """Returns the component that `group` contributes to a legacy weight path."""
        if group.endswith("cell/cells"):
            return "stacked_rnn_cells/"
        if name in (*_LAYER_LIST_GROUPS, "cell"):
            return ""
        if name in ("forward_layer", "backward_layer") or _CELL_NAME_PATTERN.fullmatch(name):
            return name + "/"
        return (self._get_layer_name(group) or name) + "/"

    def _is_cell(self, group: str) -> bool:
        name = group.rpartition("/")[2]
        candidates = (name, self._get_layer_name(group) or "")
        has_cell_name = any(map(_CELL_NAME_PATTERN.fullmatch, candidates))
        return has_cell_name or name == "cell" or group.endswith(f"cell/cells/{name}")

    def _get_layer_name(self, group: str) -> str | None:
        return self._index.get_attribute(f"{group}/vars", "name")


def _join_path(group: str, name: str) -> str:
    return f"{group}/{name}".lstrip("/")


def _to_snake_case(name: str) -> str:
    """Follows Keras: SimpleRNN becomes simple_rnn, and ConvLSTM2D becomes conv_lstm2d."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", name)).lower()
