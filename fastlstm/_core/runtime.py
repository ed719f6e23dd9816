"""The engine's process-wide settings: its ISA and its thread count."""

import os
from typing import TypedDict

import _fastlstm
from fastlstm._core.checks import scalar_checks

MAX_THREADS = 2**31 - 1


def _choose_isa() -> str:
    available_isas = _fastlstm.get_available_isas()
    name = os.environ.get("FASTLSTM_ISA", "").strip().lower() or available_isas[-1]
    if name not in available_isas:
        raise ValueError(
            f"FASTLSTM_ISA is {name!r}, expected an ISA that this CPU supports: "
            f"{', '.join(available_isas)}."
        )
    return name


isa = _choose_isa()


def set_num_threads(threads: int | None) -> None:
    """Sets the max thread count of all subsequent calls, in all Python threads.

    The count is capped at the number of usable cores. None restores the default, which is
    `OMP_NUM_THREADS` or else the number of physical cores.
    """
    if threads is not None:
        threads = scalar_checks.validate_integer("threads", threads, 1, MAX_THREADS)
    _fastlstm.set_requested_thread_count(threads or 0)


def get_num_threads() -> int:
    """Returns the max thread count of a call from the current thread."""
    return _fastlstm.get_usable_thread_count()


class LastCall(TypedDict):
    threads: int
    split: str  # "none", "rows", "directions", "units", "layers" or "input ahead"
    crowded: bool  # Whether the call ran single-threaded because of CPU contention


class Info(TypedDict):
    isa: str
    available_isas: list[str]
    openmp: bool
    threads: int
    l2_cache_bytes: int
    last_call: LastCall


def info() -> Info:
    """Returns the active ISA, the ISAs that this CPU supports, and the threading configuration.

    "last_call" is the plan of this thread's last forward or backward pass of a layer or a stream.
    """
    return {
        "isa": isa,
        "available_isas": _fastlstm.get_available_isas(),
        "openmp": _fastlstm.has_openmp(),
        "threads": get_num_threads(),
        "l2_cache_bytes": _fastlstm.get_l2_cache_bytes(),
        "last_call": _fastlstm.get_last_plan(),
    }


def release_memory() -> None:
    """Frees the idle blocks of the memory pool, which caches them to avoid page faults."""
    _fastlstm.free_idle_memory()


def get_include() -> str:
    """Returns the directory of `fastlstm.h`, for compiling C or Cython code that steps a stream."""
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "include")
