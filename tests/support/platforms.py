"""Platform conditions, thread counts and subprocesses."""

import platform
import subprocess
import sys
import textwrap

import pytest

import _fastlstm
import fastlstm

IS_X86 = sys.platform == "win32" or platform.machine() == "x86_64"


requires_int16_kernels = pytest.mark.skipif(
    not IS_X86, reason="int16 runs on the float32 kernels here"
)


def has_integer_kernels(isa, precision):
    return IS_X86 or (isa, precision) == ("sdot", "int8")


def require_posix(feature):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows has no {feature}")


def force_thread_count(count):
    """Forces `count` threads, regardless of the problem size and the core count."""
    _fastlstm.set_core_count_override(count)
    fastlstm.set_num_threads(count)


def run_python(code, timeout=120, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def get_python_output(code, **options):
    """Runs `code` in a subprocess, asserts that it exits with status 0, and returns its stdout."""
    result = run_python(code, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
