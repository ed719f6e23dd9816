"""The layout of legacy .h5 files, whose attributes list the layer names and weight names."""

import json
from collections.abc import Mapping

from fastlstm.interop import _limits
from fastlstm.interop._keras.hdf5 import Hdf5Index
from fastlstm.interop._keras.layer import MODEL_CLASSES, KerasLayer, Weight, get_class_name
from fastlstm.interop._keras.serialized import Serialized, list_members, parse_layer

type _Weights = Mapping[str, Weight]


def read_legacy_model(index: Hdf5Index, root: str) -> KerasLayer:
    version = index.get_attribute(root, "keras_version")
    top_level_weights: dict[str, _Weights] = {}
    for layer_name in index.get_string_list(root, "layer_names"):
        group = f"{root}/{layer_name}".lstrip("/")
        weight_names = index.get_string_list(group, "weight_names")
        top_level_weights[layer_name] = {
            name: index.arrays[f"{group}/{name}"] for name in weight_names
        }
    model_config = index.get_attribute("", "model_config")
    if model_config is None:
        members = tuple(
            KerasLayer(name, "", config=None, weights=weights, version=version)
            for name, weights in top_level_weights.items()
        )
        return KerasLayer("", "Model", config=None, weights={}, version=version, members=members)

    def read_layer(serialized: Serialized, weights: _Weights, depth: int) -> KerasLayer:
        _limits.check_depth(depth)
        if get_class_name(serialized) not in MODEL_CLASSES:
            return parse_layer(serialized, weights, version)
        weights_by_layer = _group_by_path_component(weights) if depth else top_level_weights
        members = []
        for member in list_members(serialized):
            # Keras 3 omits a nested model from the paths if its layers were built before it.
            default_weights = weights if get_class_name(member) in MODEL_CLASSES else {}
            member_weights = weights_by_layer.get(member["config"].get("name"), default_weights)
            members.append(read_layer(member, member_weights, depth + 1))
        return parse_layer(serialized, {}, version, *members)

    return read_layer(json.loads(model_config), {}, 0)._replace(name="")


def _group_by_path_component(weights: _Weights) -> Mapping[str, _Weights]:
    """A nested model's weights are stored as one list, whose paths contain its layers' names."""
    groups: dict[str, dict[str, Weight]] = {}
    for path, weight in weights.items():
        for component in path.split("/")[:-1]:
            groups.setdefault(component, {})[path] = weight
    return groups
