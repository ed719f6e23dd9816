"""Reads an HDF5 file without following links or opening other files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.extras import require_extra
from fastlstm.interop import _limits
from fastlstm.interop._limits import MemoryBudget
from fastlstm.interop._weights import convert_bfloat16

with require_extra("interop"):
    import h5py

# Any other filter would make HDF5 search for a plug-in.
_BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}
_LIBRARY_BYTES = 2**24  # For HDF5's metadata cache and chunk cache
_BUFFERS_PER_CHUNK = 4  # The stored chunk, and the filter output buffer, which grows by doubling


def open_file(source: IO[bytes]) -> h5py.File:
    _check_available_memory(0)
    return h5py.File(source, "r")


def _check_available_memory(byte_count: int) -> None:
    """Raises MemoryError. HDF5 itself crashes, or reports a corrupt file, if allocation fails."""
    np.empty(_LIBRARY_BYTES + byte_count, np.uint8)


@dataclass(frozen=True)
class StoredArray:
    """An HDF5 dataset that is read lazily, by `array[()]`."""

    dataset: h5py.Dataset
    budget: MemoryBudget

    def __getitem__(self, index: tuple[()]) -> Array:
        dataset = self.dataset
        name = dataset.name
        properties = dataset.id.get_create_plist()
        if dataset.external or dataset.is_virtual:
            storage = "external" if dataset.external else "virtual"
            raise ValueError(
                f"Dataset {name!r:.200} has {storage} storage, expected internal storage: fastlstm "
                "never reads other files."
            )
        filter_count = properties.get_nfilters()
        filter_ids = {
            properties.get_filter(filter_index)[0] for filter_index in range(filter_count)
        }
        if unsupported_ids := sorted(filter_ids - _BUILT_IN_FILTERS):
            raise ValueError(
                f"Dataset {name!r:.200} has the HDF5 filter IDs {unsupported_ids}, expected only 1 "
                "(gzip), 2 (shuffle) or 3 (fletcher32)."
            )
        chunk_bytes = int(np.prod(dataset.chunks or 0, dtype=object)) * dataset.dtype.itemsize
        self.budget.consume_bytes(max(dataset.nbytes, chunk_bytes), name)
        _check_available_memory(dataset.nbytes + _BUFFERS_PER_CHUNK * chunk_bytes)
        if decode_text(dataset.attrs.get("dtype")) == "bfloat16":
            return convert_bfloat16(dataset[()].view(np.uint16))
        if dataset.dtype.kind not in "fiu":
            raise ValueError(
                f"Dataset {name!r:.200} has dtype {dataset.dtype!s:.60}, expected a floating-point "
                "or integer dtype."
            )
        return np.asarray(dataset[()])

    @property
    def address(self) -> int:
        """The file offset of the dataset's header, which increases in write order."""
        return int(h5py.h5o.get_info(self.dataset.id).addr)


class Hdf5Index:
    """All groups and datasets of a file, keyed by path. The root group's path is ""."""

    def __init__(self, file: h5py.File, budget: MemoryBudget) -> None:
        self.groups: dict[str, h5py.Group] = {"": file}
        self.arrays: dict[str, StoredArray] = {}
        for item_count, (path, item) in enumerate(_iterate_descendants(file, "", {file.id})):
            _limits.check_item_count(item_count)
            if isinstance(item, h5py.Group):
                self.groups[path] = item
            elif isinstance(item, h5py.Dataset):
                self.arrays[path] = StoredArray(item, budget)

    def get_attribute(self, path: str, name: str) -> str | None:
        return decode_text(self.groups[path].attrs.get(name)) if path in self.groups else None

    def get_string_list(self, path: str, name: str) -> list[str]:
        """Keras splits a list that is too long for one attribute into name0, name1 and so on."""
        attributes = self.groups[path].attrs
        keys = [name] if name in attributes else []
        while name not in attributes and f"{name}{len(keys)}" in attributes:
            keys.append(f"{name}{len(keys)}")
        return [str(decode_text(item)) for key in keys for item in attributes[key]]


def decode_text(value: object) -> str | None:
    if value is None:
        return None
    return value.decode() if isinstance(value, bytes) else str(value)


def _iterate_descendants(
    group: h5py.Group, prefix: str, visited_ids: set[object]
) -> Iterator[tuple[str, h5py.HLObject]]:
    _limits.check_depth(prefix.count("/"))
    for name in group:
        # Some versions of Keras joined names with a backslash on Windows.
        path = prefix + name.replace("\\", "/")
        if not isinstance(link := group.get(name, getlink=True), h5py.HardLink):
            raise ValueError(
                f"{path!r:.200} has link type {type(link).__name__}, expected HardLink: fastlstm "
                "never follows soft or external links."
            )
        item = group[name]
        yield path, item
        if isinstance(item, h5py.Group):
            if item.id in visited_ids:
                raise ValueError(
                    f"Group {path!r:.200} is linked twice, expected 1 hard link per group."
                )
            visited_ids.add(item.id)
            yield from _iterate_descendants(item, path + "/", visited_ids)
