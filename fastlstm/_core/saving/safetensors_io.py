"""The safetensors container: a header length, a JSON header, and the bytes of each tensor.

The safetensors package mmaps the file, so truncation raises SIGBUS even with its pread backend,
and it aborts the process when an allocation fails. This module does neither, and is zero-copy.
"""

import json
import math
from collections.abc import Buffer, Mapping
from typing import IO

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.json_type import JsonObject

_LENGTH_BYTES = 8
_ALIGNMENT = 8  # The first tensor's alignment in bytes, which suffices for every dtype
_METADATA_KEY = "__metadata__"
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
_DTYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_READABLE_DTYPES = _DTYPES | {"BF16": np.dtype("<u2")}  # NumPy has no bfloat16.


def serialize_tensors(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> list[Buffer]:
    """Returns the file's content as consecutive buffers. C-contiguous tensors are not copied."""
    header: JsonObject = {_METADATA_KEY: metadata}
    buffers: list[Buffer] = []
    offset = 0
    # Descending item size keeps every tensor aligned.
    for name, array in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        if array.dtype not in _DTYPE_CODES:
            raise TypeError(
                f"{name} has dtype {array.dtype}, expected a safetensors dtype: "
                f"{', '.join(map(str, _DTYPE_CODES))}."
            )
        header[name] = {
            "dtype": _DTYPE_CODES[array.dtype],
            "shape": array.shape,
            "data_offsets": [offset, offset + array.nbytes],
        }
        buffers.append(array.ravel().data)
        offset += array.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % _ALIGNMENT)
    return [len(encoded).to_bytes(_LENGTH_BYTES, "little"), encoded, *buffers]


class SafetensorsReader:
    """Reads the header of a file of `file_size` bytes, and then single tensors on request."""

    def __init__(self, file: IO[bytes], file_size: int) -> None:
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        self._file = file
        self._data_start = _LENGTH_BYTES + header_size
        if self._data_start > file_size:
            raise _make_error(f"it has {file_size} bytes, expected {self._data_start} or more")
        try:
            self.entries: JsonObject = json.loads(file.read(header_size).decode())
        except ValueError as error:
            raise _make_error(f"its header is not JSON: {error}") from error
        self.metadata: dict[str, str] = self.entries.pop(_METADATA_KEY, None) or {}
        data_size = 0
        for start, end in sorted(entry["data_offsets"] for entry in self.entries.values()):
            if not start == data_size <= end:
                raise _make_error(
                    f"a tensor has data_offsets {[start, end]!r:.60}, expected a contiguous range "
                    f"that starts at {data_size}"
                )
            data_size = end
        if self._data_start + data_size != file_size:
            raise _make_error(f"it has {file_size} bytes, expected {self._data_start + data_size}")

    def read_tensor(self, name: str) -> Array:
        """Returns a new, writable array. A BF16 tensor is returned as its bits, in uint16."""
        entry = self.entries[name]
        dtype = _READABLE_DTYPES[entry["dtype"]]
        shape = entry["shape"]
        start, end = entry["data_offsets"]
        if math.prod(map(int, shape)) * dtype.itemsize != end - start:
            raise _make_error(
                f"tensor {name!r:.200} has {end - start} bytes, expected the size of shape "
                f"{shape!r:.200} in {dtype}"
            )
        array = np.empty(shape, dtype)
        self._file.seek(self._data_start + start)
        # Every binary file has `readinto`, although `IO` does not declare it.
        if self._file.readinto(array.ravel().data) != array.nbytes:  # type: ignore[attr-defined]
            raise _make_error(
                f"it is truncated in tensor {name!r:.200}, expected {array.nbytes} bytes"
            )
        return array


def _make_error(reason: str) -> ValueError:
    return ValueError(f"The file is truncated, corrupt or not a safetensors file: {reason}.")
