"""Runs a build without OpenMP on PyTorch's thread pool. A second pool would oversubscribe cores."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

import torch

import _fastlstm

_LIBRARY_NAMES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}


def use_torch_thread_pool() -> None:
    """Passes the addresses of two functions of PyTorch's stable C ABI to the extension."""
    if _fastlstm.has_openmp():
        return
    library_name = _LIBRARY_NAMES.get(sys.platform, "libtorch_cpu.so")
    path = Path(torch.__file__).with_name("lib") / library_name
    # If the lookup fails, as in a frozen executable, the engine's own pool gives the same results.
    with suppress(OSError, AttributeError):
        # conda installs the library outside the package, on the loader's search path.
        library = ctypes.CDLL(str(path) if path.exists() else library_name)
        functions = (library.torch_parallel_for, library.torch_get_num_threads)
        addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
        _fastlstm.set_torch_parallel_api(*addresses)
