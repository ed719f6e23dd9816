"""Opens a path, an open file, bytes or an ONNX ModelProto as a seekable binary file."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, NamedTuple

from fastlstm._core.saving.reading import open_input
from fastlstm.interop._file_formats import has_known_signature

if TYPE_CHECKING:
    from onnx import ModelProto

type ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | ModelProto

_MAX_PATH_BYTES = 4096  # PATH_MAX on Linux


class ModelFile(NamedTuple):
    label: str  # Identifies the file in error messages.
    file: IO[bytes]  # Seekable, at offset 0
    size: int
    path: str | None  # ONNX external data is resolved relative to its directory.


@contextmanager
def open_model_file(source: ModelSource) -> Iterator[ModelFile]:
    if isinstance(source, str | os.PathLike) or (isinstance(source, bytes) and _is_path(source)):
        path = os.fsdecode(source)
        # An OSError propagates unchanged, because it already names the path and the cause.
        with open_input(path) as file:
            yield ModelFile(repr(path), file, file.size, path)
        return
    content = _read_content(source)
    # The `name` of other file objects, such as archive members, is not a file system path.
    name = source.name if isinstance(source, io.BufferedReader | io.FileIO) else None
    if isinstance(name, str):
        yield ModelFile(repr(name), io.BytesIO(content), len(content), name)
    else:
        label = f"the {type(source).__name__} object"
        yield ModelFile(label, io.BytesIO(content), len(content), None)


def _is_path(source: bytes) -> bool:
    """Whether `source` is a path, possibly of a missing file, rather than file content."""
    if not 0 < len(source) <= _MAX_PATH_BYTES or b"\0" in source:
        return False
    return os.path.isfile(source) or not has_known_signature(source)


def _read_content(source: object) -> bytes:
    onnx = sys.modules.get("onnx")  # `source` can be a ModelProto only if onnx is imported.
    if onnx is not None and isinstance(source, onnx.ModelProto):
        return bytes(source.SerializeToString())
    # A runtime protocol would miss tempfile's wrappers, which provide `read` through __getattr__.
    read = None if isinstance(source, io.TextIOBase) else getattr(source, "read", None)
    content = source if read is None else read()
    if not isinstance(content, bytes | bytearray | memoryview):
        raise TypeError(
            f"path is a {type(source).__name__}, expected a path, bytes, a file opened with 'rb' "
            "or an ONNX ModelProto. For a model in memory, use from_torch or from_keras."
        )
    return bytes(content)
