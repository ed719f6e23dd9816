"""Parses the two container formats of torch.save: a zip archive, and concatenated pickles.

The casts state the types that torch.save writes. Other types raise an exception when they are used,
which `read_layers` reports as a corrupt file.
"""

import io
import os
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple, cast

import numpy as np

from fastlstm.interop._limits import MemoryBudget
from fastlstm.interop._pytorch.pickles import get_global_name, read_pickle

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_LENGTH_BYTES = 8
_STORAGE_DTYPES = {
    **{"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "u2"},
    **{"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?"},
    **{"ComplexDouble": "c16", "ComplexFloat": "c8", "QInt32": "i4", "QInt8": "i1"},
}


@dataclass(frozen=True)
class Storage:
    key: str
    type_name: str  # "Float" for torch.FloatStorage
    offset: int = 0  # In elements

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(_STORAGE_DTYPES.get(self.type_name, "u1"))


class Checkpoint(NamedTuple):
    root: object  # The unpickled object, with stubs
    read_storage: Callable[[str], bytes]  # Takes a `Storage.key`.
    byte_order: str


def parse_checkpoint(file: IO[bytes], budget: MemoryBudget) -> Checkpoint:
    is_archive = file.read(2) == b"PK"
    file.seek(0)
    return _parse_archive(file, budget) if is_archive else _parse_legacy_file(file)


def _parse_archive(file: IO[bytes], budget: MemoryBudget) -> Checkpoint:
    archive = zipfile.ZipFile(file)
    names = archive.namelist()
    directory = next(name for name in names if name.endswith("/data.pkl")).removesuffix("data.pkl")

    def read_member(name: str) -> bytes:
        info = archive.getinfo(directory + name)
        budget.consume_bytes(info.file_size, name)
        if info.CRC == 0:  # Saved with compute_crc32=False. zipfile skips the check without CRC.
            del info.CRC
        with archive.open(info) as member:
            return member.read(info.file_size)

    has_byte_order = directory + "byteorder" in names
    byte_order = read_member("byteorder").decode() if has_byte_order else "little"
    root = read_pickle(io.BytesIO(read_member("data.pkl")), _parse_storage_id)
    return Checkpoint(root, lambda key: read_member(f"data/{key}"), byte_order)


def _parse_legacy_file(file: IO[bytes]) -> Checkpoint:
    """Parses the format before PyTorch 1.6: five pickles, then each storage's length and data."""
    itemsizes: dict[str, int] = {}

    def load_persistent_id(persistent_id: object) -> object:
        id_fields = cast(Sequence[object], persistent_id)
        if id_fields[0] == "module":  # ("module", class, source file, source code)
            return id_fields[1]
        storage = _parse_storage_id(persistent_id)
        itemsizes[storage.key] = storage.dtype.itemsize
        return storage

    if read_pickle(file, load_persistent_id) != _LEGACY_MAGIC_NUMBER:
        raise ValueError("The file is a plain pickle, expected a file from torch.save.")
    read_pickle(file, load_persistent_id)  # The protocol version
    read_pickle(file, load_persistent_id)  # The system information
    root = read_pickle(file, load_persistent_id)
    storage_keys = cast(Iterable[str], read_pickle(file, load_persistent_id))
    byte_ranges = _locate_legacy_storages(file, storage_keys, itemsizes)

    def read_storage(key: str) -> bytes:
        start, byte_count = byte_ranges[key]
        file.seek(start)
        return file.read(byte_count)

    return Checkpoint(root, read_storage, "little")


def _locate_legacy_storages(
    file: IO[bytes], storage_keys: Iterable[str], itemsizes: dict[str, int]
) -> dict[str, tuple[int, int]]:
    """Returns the start and byte count of each storage that follows the current position."""
    position = file.tell()
    file_size = file.seek(0, os.SEEK_END)
    byte_ranges = {}
    for key in storage_keys:
        file.seek(position)
        byte_count = int.from_bytes(file.read(_LEGACY_LENGTH_BYTES), "little") * itemsizes[key]
        byte_ranges[key] = position + _LEGACY_LENGTH_BYTES, byte_count
        position += _LEGACY_LENGTH_BYTES + byte_count
        if position > file_size:
            raise ValueError(
                f"The file is truncated: it has {file_size} bytes, expected at least {position}."
            )
    return byte_ranges


def _parse_storage_id(persistent_id: object) -> Storage:
    """Parses ("storage", class, key, device, length), to which the legacy format appends a view."""
    _, storage_class, key, _, _, *views = cast(Sequence[object], persistent_id)
    type_name = get_global_name(storage_class).rpartition(".")[2].removesuffix("Storage")
    view = cast(tuple[str, int, int] | None, views[0] if views else None)  # (key, offset, length)
    return Storage(cast(str, key), type_name, view[1] if view else 0)
