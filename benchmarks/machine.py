"""The CPU's model, thread counts and peak FMA rate."""

import ctypes
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import fastlstm
from benchmarks.timing import wait_until_idle

FMA_FUNCTION_NAME = "run_fma_loop"
FMA_TRIAL_COUNT = 8
FMA_TRIAL_SECONDS = 0.05


def get_cpu_model() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    entries = (line.partition(":") for line in lines)
    fields = {key.strip(): value.strip() for key, _, value in entries}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines often report the same model name for several CPU generations.
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    return fields["model name"] + family


def describe_machine(thread_count: int) -> str:
    return f"{get_cpu_model()}, {fastlstm.info()['isa']} kernels, {thread_count} threads"


def get_candidate_thread_counts() -> list[int]:
    """Returns the thread counts to try for a peer: powers of two, half of the cores, and all."""
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    powers_of_two = {2**exponent for exponent in range(core_count.bit_length())}
    return sorted(powers_of_two | {max(core_count // 2, 1), core_count})


def measure_peak_gflops() -> float:
    """Returns the float32 GFLOP/s of all threads: the maximum, since noise only lowers it."""
    run_fma_loop = _compile_fma_loop()
    thread_count = fastlstm.get_num_threads()
    rates = []
    wait_until_idle()
    with ThreadPoolExecutor(thread_count) as pool:
        for _ in range(FMA_TRIAL_COUNT):
            start = time.perf_counter()
            flop_count = sum(pool.map(run_fma_loop, [FMA_TRIAL_SECONDS] * thread_count))
            rates.append(flop_count / (time.perf_counter() - start) / 1e9)
    return max(rates)


@cache
def _compile_fma_loop() -> Callable[[float], float]:
    """Compiles fma_peak.cpp for the vector width of the current ISA, and returns its function."""
    isa = fastlstm.info()["isa"]
    if isa.startswith("avx512"):
        flags = ["-DVECTOR_BYTES=64", "-mavx512f"]
    elif isa.startswith("avx"):
        flags = ["-DVECTOR_BYTES=32", "-mavx2", "-mfma"]
    else:
        flags = ["-DVECTOR_BYTES=16"]
    source_path = Path(__file__).with_name("fma_peak.cpp")
    command = [os.environ.get("CXX", "c++"), "-O3", "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as directory:
        library_path = Path(directory, "fma_peak.so")
        subprocess.run([*command, *flags, "-o", library_path, source_path], check=True)
        function = ctypes.CDLL(str(library_path))[FMA_FUNCTION_NAME]
    function.argtypes = [ctypes.c_double]
    function.restype = ctypes.c_double
    return function
