"""Reads the layers in a file from torch.save, without PyTorch and without running its code."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm.interop import _limits
from fastlstm.interop._assumptions import Assumptions
from fastlstm.interop._limits import MemoryBudget
from fastlstm.interop._pytorch.containers import Checkpoint, Storage, parse_checkpoint
from fastlstm.interop._pytorch.pickles import ObjectStub, get_global_name
from fastlstm.interop._pytorch.state_dict import convert_layers, flatten_metadata, has_layers
from fastlstm.interop._source import ModelFile
from fastlstm.interop._weights import convert_bfloat16

_REBUILD_FUNCTION_PREFIXES = ("torch._utils._rebuild_", "torch._tensor._rebuild_")
_TENSOR_FACTORIES = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
# Each takes the tensor as its first argument.
_TENSOR_WRAPPERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
)
_PARAMETER_KEY_PATTERN = re.compile(r"(^|\.)(weight|bias|gain)_(ih|hh|hr|ch|c)(_\w+)?$")
_MAX_REPORTED_ENTRIES = 5


class _TensorLayout(NamedTuple):
    """`offset` and `strides` are in elements."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_checkpoint(
    source: ModelFile, budget: MemoryBudget, assume: Assumptions
) -> dict[str, Recurrent]:
    checkpoint = parse_checkpoint(source.file, budget)
    # With cuDNN, all weights of a layer share one storage.
    checkpoint = checkpoint._replace(read_storage=cache(checkpoint.read_storage))
    entries = _flatten_entries(checkpoint.root, 0, {})
    non_tensors = {
        key: value
        for key, value in entries.items()
        if isinstance(value, ObjectStub) and not _is_tensor(value)
    }
    keys = [key for key in entries if key not in non_tensors or _PARAMETER_KEY_PATTERN.search(key)]
    if non_tensors and not has_layers(keys):
        raise _make_unsupported_object_error(non_tensors)

    def read_entry(key: str) -> object:
        entry = entries[key]
        if not isinstance(entry, ObjectStub):
            return entry
        if (layout := _get_tensor_layout(entry)) is None:
            raise _make_unsupported_object_error({key: entry})
        return _read_tensor(key, layout, checkpoint, budget)

    return convert_layers(keys, read_entry, assume)


def _read_tensor(
    key: str, layout: _TensorLayout, checkpoint: Checkpoint, budget: MemoryBudget
) -> Array:
    storage, offset, shape, strides = layout
    dtype = storage.dtype.newbyteorder("<" if checkpoint.byte_order == "little" else ">")
    elements = np.frombuffer(checkpoint.read_storage(storage.key), dtype)[storage.offset :]
    last_index = offset + sum(
        (size - 1) * stride for size, stride in zip(shape, strides, strict=True)
    )
    if min(offset, *shape, *strides, 0) < 0 or last_index >= len(elements):
        raise ValueError(
            f"The file is corrupt: {key!r:.200} has offset {offset}, shape {shape!r:.60} and "
            f"strides {strides!r:.60}, which is out of bounds for its storage. Expected "
            f"non-negative values and element indices below {len(elements)}."
        )
    # With a stride of 0, the tensor can be arbitrarily larger than its storage.
    budget.consume_bytes(math.prod(shape) * dtype.itemsize, key)
    array = as_strided(elements[offset:], shape, [stride * dtype.itemsize for stride in strides])
    return convert_bfloat16(array) if storage.type_name == "BFloat16" else array


def _flatten_entries(
    value: object, depth: int, memo: dict[int, dict[str, object]]
) -> dict[str, object]:
    """Returns the stubs in nested dicts, lists and tuples by dotted path. The root's path is ""."""
    _limits.check_depth(depth)
    if id(value) in memo:  # Shared containers would otherwise take exponential time.
        return memo[id(value)]
    if isinstance(value, ObjectStub) and not (value.dict_items or value.list_items):
        return {"": value}
    entries: dict[str, object] = {}
    for name, child in _get_children(value).items():
        if isinstance(name, str | int) and isinstance(child, dict | list | tuple | ObjectStub):
            for path, entry in _flatten_entries(child, depth + 1, memo).items():
                entries[f"{name}.{path}" if path else str(name)] = entry
            _limits.check_item_count(len(entries))
    if isinstance(value, ObjectStub) and isinstance(value.state, dict):
        metadata = _get_children(value.state.get("_metadata"))
        entries |= flatten_metadata(cast(Mapping[str, object], metadata))
    memo[id(value)] = entries
    return entries


def _get_children(value: object) -> dict[object, object]:
    if isinstance(value, ObjectStub):
        return value.dict_items or _get_children(value.list_items)
    if isinstance(value, list | tuple):  # A tensor in a list cannot belong to a state dict.
        return {index: item for index, item in enumerate(value) if not _is_tensor(item)}
    return value if isinstance(value, dict) else {}


def _is_tensor(value: object) -> bool:
    return isinstance(value, ObjectStub) and value.global_name.startswith(
        _REBUILD_FUNCTION_PREFIXES
    )


def _get_tensor_layout(tensor: ObjectStub) -> _TensorLayout | None:
    """Returns None unless `tensor` is a dense tensor that is not quantized."""
    factory_name = tensor.global_name
    arguments = tensor.arguments
    # A tensor with attributes is pickled as (factory, class, factory arguments, attributes).
    if (
        factory_name == "torch._tensor._rebuild_from_type_v2"
        and get_global_name(arguments[1]) == "torch.Tensor"
    ):
        factory_name = get_global_name(arguments[0])
        arguments = cast(tuple[object, ...], arguments[2])
    if factory_name in _TENSOR_WRAPPERS:
        return _get_tensor_layout(cast(ObjectStub, arguments[0]))
    # A seventh argument marks the tensor as a negated or conjugated view of its storage.
    if factory_name not in _TENSOR_FACTORIES or len(arguments) >= 7:
        return None
    return _TensorLayout._make(arguments[:4])


def _make_unsupported_object_error(stubs: dict[str, ObjectStub]) -> ValueError:
    # NumPy's objects are listed last, because they are the least likely to contain a layer.
    keys = sorted(stubs, key=lambda key: stubs[key].global_name.startswith("numpy"))
    descriptions = []
    for key in keys[:_MAX_REPORTED_ENTRIES]:
        label = f"the entry {key!r:.100}" if key else "the root object"
        descriptions.append(f"{label} ({stubs[key].global_name:.100})")
    return ValueError(
        "The file has no dense tensors for a recurrent layer, and loading "
        f"{', '.join(descriptions)} could run code. Save model.state_dict() instead, or pass a "
        "model that you trust to from_torch."
    )
