"""Runs a statement under a series of address-space limits."""

import os
import sys

import pytest

from tests.support.platforms import get_python_output

_SCRIPT = """
import os, resource
{setup}
for headroom in [0, 2**19, 2**20, *range(2**21, 2**26, 2**22), 2**28]:
    if process_id := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        if exit_code:
            print("exit code", exit_code, flush=True)
        continue
    with open("/proc/self/statm") as file:
        size = int(file.read().split()[0]) * resource.getpagesize()
    _, hard_limit = limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (size + headroom, hard_limit))
    try:
        try:
            {statement}
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        print("success", flush=True)
    except BaseException as error:
        print("MemoryError" if isinstance(error, MemoryError) else repr(error), flush=True)
    os._exit(0)
"""


def get_outcomes_near_limit(setup, statement):
    """Returns the distinct outcomes with 0 to 256 MiB of headroom.

    Each is "success", "MemoryError" or the description of another failure.
    """
    if sys.platform != "linux":
        pytest.skip("reads /proc, and needs RLIMIT_AS")
    # With these settings, glibc cannot serve large requests from memory that it reserved earlier.
    settings = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}
    script = _SCRIPT.format(setup=setup, statement=statement)
    return set(get_python_output(script, env=os.environ | settings).splitlines())
