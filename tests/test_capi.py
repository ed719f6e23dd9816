"""The C and Cython interface of streams."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.assertions import assert_array_equal
from tests.support.frameworks import import_or_skip
from tests.support.platforms import get_python_output
from tests.support.problems import create_random_layer

EXAMPLE = Path(__file__).parents[1] / "examples" / "cython_stream"


def test_cython_example_builds_against_installed_package_and_runs(tmp_path):
    import_or_skip("Cython")
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    unoptimized = os.environ | {"CFLAGS": "-O0"}  # -O0 compiles several times faster.
    build = subprocess.run(command, cwd=tmp_path, env=unoptimized, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    code = """
        import fastlstm, feedback, numpy as np, pytest
        lstm = fastlstm.LSTM(6, 6, 2, seed=0)
        stream = lstm.stream()
        path = feedback.simulate(stream, np.ones(6), 20)
        y, (h, c) = lstm(path[:-1])
        assert y.all() and np.array_equal(path[1:], y)
        assert np.array_equal(stream.state[1][:, 0], c)
        with pytest.raises(RuntimeError):
            feedback.simulate(fastlstm.GRU(6, 6, dtype="float64").stream(), np.ones(6), 1)
    """
    get_python_output(code, cwd=tmp_path)


class Handle(ctypes.Structure):
    _pointer = ctypes.c_void_p
    _size = ctypes.c_ssize_t
    _fields_ = (
        ("version", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("sizes", _size * 3),
        ("owner", _pointer),
        ("advance", ctypes.CFUNCTYPE(ctypes.c_int, *[_pointer] * 3, _size, _pointer, _size)),
        ("reset", ctypes.CFUNCTYPE(ctypes.c_int, _pointer, _pointer, _size)),
    )


def test_c_handle_advances_and_resets_selected_rows():
    layer = create_random_layer("GRU", 3, 5, dtype="float64")
    stream = layer.stream(4)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(
        stream.capsule(), b"fastlstm.stream"
    )
    handle = Handle.from_address(address)
    assert (handle.version, handle.item_size, list(handle.sizes)) == (1, 8, [4, 3, 5])
    assert not stream.state.any()

    x = np.arange(36.0).reshape(6, 2, 3) / 9
    y = np.empty((6, 2, 5))
    rows = np.array([3, 1])
    assert handle.advance(address, x.ctypes.data, y.ctypes.data, 6, rows.ctypes.data, 2) == 0
    assert_array_equal(y, layer(x)[0])
    assert handle.reset(address, rows.ctypes.data, 1) == 0
    rows[0] = 4
    assert handle.advance(address, x.ctypes.data, y.ctypes.data, 6, rows.ctypes.data, 2) == -1
    assert handle.reset(address, None, 2) == -1
    assert_array_equal(stream.state[0], np.outer([0, 1, 0, 0], y[-1, 1]))
