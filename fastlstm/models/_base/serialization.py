"""A model's attributes as they are stored: JSON plus named arrays in a file, or in a pickle.

A record is a named tuple of this package, or a pandas offset. Both forms store it as
{"type": name, "fields": {...}}, so neither depends on the path of its class.
"""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.json_type import JsonObject
from fastlstm._core.saving.pickled_state import PickledState
from fastlstm._core.saving.saveable import deserialize, serialize
from fastlstm.models._base import offset_fields

type _Encoded = str | float | list[_Encoded] | JsonObject | None

_OFFSET_TYPE = "DateOffset"


def _get_record_fields(value: Any, record_types: tuple[type, ...]) -> tuple[str, dict[str, object]]:
    """Returns the type name and the fields of a record, or ("", {}) for any other value."""
    if isinstance(value, pd.offsets.BaseOffset | timedelta):
        return _OFFSET_TYPE, offset_fields.get_fields(to_offset(value))
    if type(value) in record_types:
        return type(value).__name__, value._asdict()
    return "", {}


def unwrap_records(value: object, record_types: tuple[type, ...]) -> object:
    type_name, fields = _get_record_fields(value, record_types)
    if not type_name:
        return value
    fields = {name: unwrap_records(field, record_types) for name, field in fields.items()}
    return {"type": type_name, "fields": fields}


def wrap_records(value: object, record_types: tuple[type, ...]) -> object:
    if not (isinstance(value, dict) and value.keys() == {"type", "fields"}):
        return value
    factories: dict[str, Callable[..., object]] = {
        record.__name__: record for record in record_types
    }
    factories[_OFFSET_TYPE] = offset_fields.create_offset
    fields = {name: wrap_records(field, record_types) for name, field in value["fields"].items()}
    return factories[value["type"]](**fields)


class Encoder:
    """Converts attributes to JSON, in which each dict names its type, and collects the arrays."""

    def __init__(self, record_types: tuple[type, ...]) -> None:
        self._record_types = record_types
        self.tensors: dict[str, Array] = {}

    def encode_attributes(self, attributes: Mapping[str, object], prefix: str = "") -> JsonObject:
        return {name: self._encode(prefix + name, value) for name, value in attributes.items()}

    def _encode(self, path: str, value: object) -> _Encoded:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.dtype) or value is np.float32 or value is np.float64:
            return np.dtype(value).name
        if isinstance(value, nn.Sequential):
            description, tensors = serialize(value)
            self.tensors |= {f"{path}.{name}": tensor for name, tensor in tensors.items()}
            return {"type": "network", "name": path, "description": description}
        if isinstance(value, Mapping):
            return {"type": "dict", "items": self._encode(path, list(map(list, value.items())))}
        type_name, fields = _get_record_fields(value, self._record_types)
        if type_name:
            return {"type": type_name, "fields": self.encode_attributes(fields, f"{path}.")}
        if isinstance(value, list | tuple | range):
            items = [self._encode(f"{path}.{index}", item) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"type": "tuple", "items": items}
        if hasattr(value, "__array__") and np.ndim(value):
            array = np.asarray(value)
            if array.dtype.kind in "OUmMbiuf":
                return self._encode_array(path, array)
        raise TypeError(
            f"{path} is {value!r:.60}, which cannot be saved; expected strings, numbers, or "
            "arrays, lists or dicts of them."
        )

    def _encode_array(self, path: str, array: Array) -> JsonObject:
        if array.dtype.kind in "OU":
            type_name = "objects" if array.dtype == object else "strings"
            return {"type": type_name, "items": self._encode(path, array.tolist())}
        is_time = array.dtype.kind in "mM"
        self.tensors[path] = np.ascontiguousarray(array.view(np.int64) if is_time else array)
        return {"type": "array", "name": path, "dtype": str(array.dtype)}


def decode_attributes(encoded: JsonObject, tensors: dict[str, Array]) -> PickledState:
    """Leaves records unwrapped, as they are in a pickle."""
    return {name: _decode(value, tensors) for name, value in encoded.items()}


def _decode(value: _Encoded, tensors: dict[str, Array]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    type_name = value["type"]
    if "fields" in value:
        return {"type": type_name, "fields": decode_attributes(value["fields"], tensors)}
    if type_name == "network":
        prefix = value["name"] + "."
        network_tensors = {
            name.removeprefix(prefix): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix)
        }
        return deserialize(value["description"], network_tensors)
    if type_name == "array":
        return tensors[value["name"]].view(value["dtype"])
    items = _decode(value["items"], tensors)
    if type_name == "objects":
        return np.fromiter(items, object, len(items))
    if type_name == "strings":
        return np.array(items, str)
    return {"dict": dict, "tuple": tuple}[type_name](items)
