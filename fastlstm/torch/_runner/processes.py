"""Enables the engine in a program and in all Python processes that it starts, and counts calls.

A process pool terminates its workers without running their exit handlers. So each thread increments
counters in its own memory-mapped files, and the main process sums them.
"""

import mmap
import os
import sys
import threading
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import mkstemp

from fastlstm.torch import _dispatcher

_PRECISION_VARIABLE = "FASTLSTM_RUNNER_PRECISION"
_COUNTS_VARIABLE = "FASTLSTM_RUNNER_COUNTS"
# A counter file holds a uint64, followed by the outcome of the counted calls in UTF-8.
_COUNT_BYTES = 8


def enable_in_all_processes(precision: str | None, counts_directory: str) -> None:
    startup_directory = str(Path(__file__).with_name("startup"))
    search_path = filter(None, [startup_directory, os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(search_path)
    os.environ[_PRECISION_VARIABLE] = precision or ""
    os.environ[_COUNTS_VARIABLE] = counts_directory
    enable_in_this_process()


def enable_in_this_process() -> None:
    directory = os.environ.get(_COUNTS_VARIABLE)
    if directory is None:  # The parent process passed PYTHONPATH, but not this variable.
        return

    def count_call(outcome: str) -> None:
        with suppress(FileNotFoundError):  # The main process has exited and removed `directory`.
            _map_counter(directory, os.getpid(), threading.get_ident(), outcome)[0] += 1

    _dispatcher.observers[:] = [count_call]
    _dispatcher.enable(os.environ.get(_PRECISION_VARIABLE) or None)  # type: ignore[arg-type]


def read_counts(counts_directory: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for path in Path(counts_directory).iterdir():
        content = path.read_bytes()
        count = int.from_bytes(content[:_COUNT_BYTES], sys.byteorder)
        counts[content[_COUNT_BYTES:].decode()] += count
    return +counts


@cache
def _map_counter(directory: str, process_id: int, thread_id: int, outcome: str) -> memoryview:
    """`process_id` and `thread_id` are only part of the cache key."""
    with open(mkstemp(dir=directory)[0], "r+b", buffering=0) as file:
        file.write(bytes(_COUNT_BYTES) + outcome.encode())
        return memoryview(mmap.mmap(file.fileno(), _COUNT_BYTES)).cast("Q")
