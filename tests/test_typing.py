"""The types that a user's type checker infers for the layers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_DIRECTORY = Path(__file__).parents[1]
# With --strict, an unused `type: ignore` is an error, so those lines must be rejected.
USER_PROGRAM = """
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import fastlstm

type Array = NDArray[Any]
type Pair = tuple[Array, Array]

x = np.zeros((5, 2, 3))

lstm = fastlstm.LSTM(3, 4)
assert_type(lstm(x), tuple[Array, Pair])
assert_type(lstm.forward(x), tuple[Array, Pair, fastlstm.Tape])
assert_type(lstm.backward(lstm.forward(x)[2], None).state, Pair)
assert_type(lstm.stream().state, Pair)
assert_type(lstm.quantize("int8")(x), tuple[Array, Pair])
assert_type(lstm.quantize("int8").stream().state, Pair)
lstm(x)[1].shape  # type: ignore[attr-defined]
lstm.stream().state = None

gru = fastlstm.GRU(3, 4)
assert_type(gru(x), tuple[Array, Array])
assert_type(gru.forward(x), tuple[Array, Array, fastlstm.Tape])
assert_type(gru.backward(gru.forward(x)[2], None).state, Array)
assert_type(gru.stream().state, Array)
assert_type(gru.quantize("int16")(x), tuple[Array, Array])
assert_type(fastlstm.RNN(3, 4)(x), tuple[Array, Array])

layers: list[fastlstm.Recurrent] = [lstm, gru]
assert_type(layers[0](x), tuple[Array, Array | Pair])
streams: list[fastlstm.Stream] = [lstm.stream(), gru.stream()]
quantized_layers: list[fastlstm.Quantized] = [lstm.quantize("int8"), gru.quantize("int8")]
gradients: fastlstm.Gradients = lstm.backward(lstm.forward(x)[2], None)
assert_type(lstm.config.hidden_size, int)
"""


@pytest.mark.slow
def test_type_checker_infers_state_type_of_each_cell(tmp_path):
    pytest.importorskip("mypy", reason='mypy needs the extra lint: pip install ".[lint]"')
    program_path = tmp_path / "program.py"
    program_path.write_text(USER_PROGRAM)
    # Skipping the optional frameworks, which `fastlstm` imports only lazily, saves time.
    config_path = tmp_path / "mypy.ini"
    config_path.write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n"
        "[mypy-torch.*,fastlstm.torch.*,fastlstm._migration.*]\nfollow_imports = skip\n"
    )
    search_path = [REPOSITORY_DIRECTORY, REPOSITORY_DIRECTORY / "csrc" / "python"]
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--config-file", config_path, program_path],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": os.pathsep.join(map(str, search_path))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
