"""Reads the tensors that an ONNX model stores in external files."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePath

from fastlstm._core.saving.reading import open_input
from fastlstm.interop._limits import MemoryBudget


class ExternalDataReader:
    """Reads only files in the model's directory.

    If the model is a symbolic link, the directories of both the link and its target are allowed.
    The Hugging Face cache requires both: snapshots/<revision> contains links to files in blobs.
    """

    def __init__(self, model_path: str | None, budget: MemoryBudget) -> None:
        self._allowed_directories: list[Path] = []
        if model_path is not None:
            path = Path(model_path)
            self._allowed_directories = [path.parent.resolve(), path.resolve().parent]
        self._budget = budget
        self._budgeted_paths: set[Path] = set()

    def read_bytes(self, entries: Mapping[str, str]) -> bytes:
        """Returns the byte range that `entries`, a tensor's `external_data`, specifies."""
        location = entries["location"]
        path = self._resolve_location(location)
        file_size = path.stat().st_size
        if path not in self._budgeted_paths:
            self._budgeted_paths.add(path)
            self._budget.add_file(file_size)
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or file_size - offset
        if not 0 <= offset <= offset + length <= file_size:
            raise ValueError(
                f"The external data has offset {offset} and length {length}, expected a byte range "
                f"within 0 to {file_size}, the size of {location!r:.200}."
            )
        with open_input(path) as file:
            file.seek(offset)
            return file.read(length)

    def _resolve_location(self, location: str) -> Path:
        if not self._allowed_directories:
            raise ValueError(
                f"The external data is in the file {location!r:.200}, but the model's directory is "
                "unknown. Pass the model's path, or the result of onnx.load."
            )
        relative_path = PurePath(os.path.normpath(location))
        if not relative_path.anchor and os.pardir not in relative_path.parts:
            for directory in self._allowed_directories:
                path = (directory / relative_path).resolve()
                if path.is_file() and any(map(path.is_relative_to, self._allowed_directories)):
                    return path
        raise ValueError(
            f"The external data location is {location!r:.200}, expected a file in the model's "
            "directory."
        )
