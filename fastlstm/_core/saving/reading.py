"""Opens a file that another process may overwrite or truncate while it is read."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager

from fastlstm._core.saving.writing import Path


class InputFile(io.BufferedReader):
    """A binary file whose `read` allocates at most `size` bytes, whatever length is requested.

    A damaged length field then causes a short read, and not a MemoryError.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(os.fspath(path)))
        status = os.fstat(self.fileno())
        self.size = status.st_size
        self._modification_time = status.st_mtime_ns

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(None if size is None else min(size, self.size))

    def check_unmodified(self) -> None:
        status = os.fstat(self.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modification_time):
            raise ValueError(f"{os.fsdecode(self.name)!r} was modified while it was being read.")


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    """Raises ValueError on exit if the file was modified, since the reads may mix two versions."""
    with InputFile(path) as file:
        yield file
        file.check_unmodified()
