"""A streaming step allocates no memory, in Python or in C++."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

from tests.support.platforms import get_python_output

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="wraps glibc's malloc")

COUNT_ALLOCATIONS_SCRIPT = """
import ctypes, numpy as np, fastlstm
fastlstm.set_num_threads(1)
counter = ctypes.c_long.in_dll(ctypes.CDLL(None), "allocation_count")

def count_allocations(call):
    call()
    call()
    fastlstm.release_memory()  # Otherwise the memory pool could serve requests without malloc.
    before = counter.value
    for _ in range(20):
        call()
    return counter.value - before

for layer in (lstm := fastlstm.LSTM(128, 512, 2), lstm.quantize("int8"), fastlstm.GRU(128, 512)):
    stream = layer.stream(4)
    rows = np.array([3, 0, 2, 1])
    x = np.ones((4, 128), np.float32)
    out = np.empty((4, 512), np.float32)
    print(count_allocations(lambda: stream.step(x, out=out)))
    print(count_allocations(lambda: stream.step(x, rows=rows, out=out)))
print(count_allocations(lambda: lstm.stream(4)))
"""


def test_step_with_out_argument_does_not_allocate(tmp_path):
    library = tmp_path / "count.so"
    source = Path(__file__).with_name("count_allocations.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    output = get_python_output(
        COUNT_ALLOCATIONS_SCRIPT, env=os.environ | {"LD_PRELOAD": str(library)}
    )
    *step_allocation_counts, constructor_allocation_count = map(int, output.split())
    assert step_allocation_counts == [0] * 6
    assert constructor_allocation_count >= 20  # Verifies that the engine's calls are counted.
