"""The resident memory of this process."""

import sys
from pathlib import Path

import pytest


def get_resident_megabytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if "VmRSS" in line).split()[1]) / 1024


def assert_memory_is_flat(step):
    """Runs 1,000 steps. Each must allocate a tape of over 0.1 MB, so a leak exceeds 100 MB."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    for _ in range(50):
        step()
    before = get_resident_megabytes()
    for _ in range(1000):
        step()
    assert get_resident_megabytes() - before < 10
