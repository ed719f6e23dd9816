"""`python -m fastlstm.torch` runs a program and its child processes on the engine."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.platforms import requires_int16_kernels

RUNNER = [sys.executable, "-m", "fastlstm.torch"]
START_METHODS = ["spawn"] if sys.platform == "win32" else ["spawn", "fork", "forkserver"]
WORKER_SOURCE = """
def uses_engine(_):
    import torch
    return "Recurrent" in torch.nn.GRU(2, 3)(torch.ones(4, 1, 2))[0].grad_fn.name()
"""


def run_script(directory, source, *options, **variables):
    (directory / "train.py").write_text(source)
    result = subprocess.run(
        [*RUNNER, *(options or ["train.py"])],
        capture_output=True,
        text=True,
        cwd=directory,
        env=os.environ | variables,
        timeout=300,
    )
    summaries = [line for line in result.stderr.splitlines() if line.startswith("fastlstm: ")]
    assert len(summaries) == 1, result.stderr
    return result, summaries[0]


@requires_int16_kernels
def test_script_receives_arguments_and_calls_are_counted(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 64")
    source = """
import os, sys, torch, sizes
assert os.path.isabs(__file__) and vars(sys.modules['__main__']) is globals()
assert __name__ == "__main__" and sys.argv[1:] == ["--precision", "own", "-m"]
lstm, x = torch.nn.LSTM(sizes.WIDTH, 64), torch.randn(20, 8, 64)
y = lstm(x)[0]
assert 1e-6 < (y - lstm.double()(x.double())[0]).abs().max() < 1e-3
lstm.bfloat16()(x.bfloat16())
sys.exit(3)
"""
    options = ["--precision", "int16", "--", "train.py", "--precision", "own", "-m"]
    result, summary = run_script(tmp_path, source, *options)
    assert result.returncode == 3, result.stderr
    assert re.fullmatch(r"fastlstm: 2 of 3 .* engine\. PyTorch ran 1 for .*bfloat16\.", summary)


@pytest.mark.parametrize("start_method", START_METHODS)
def test_pool_workers_run_on_engine_and_are_counted(tmp_path, start_method):
    source = f"""{WORKER_SOURCE}
if __name__ == "__main__":
    import multiprocessing
    with multiprocessing.get_context({start_method!r}).Pool(2) as pool:
        print(uses_engine(0), all(pool.map(uses_engine, range(6))))
"""
    result, summary = run_script(tmp_path, source)
    assert result.stdout.split() == ["True", "True"], result.stderr
    assert summary == "fastlstm: 7 of 7 recurrent calls ran on the engine."


@requires_int16_kernels
def test_subprocesses_inherit_precision_and_keep_user_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARKER = 'own'")
    (tmp_path / "child.py").write_text("""
import sys, sitecustomize
print(sitecustomize.MARKER, "numpy" in sys.modules)
import fastlstm.torch, torch
lstm, x = torch.nn.LSTM(64, 64), torch.randn(20, 8, 64)
print(bool(1e-6 < (lstm(x)[0] - lstm.double()(x.double())[0]).abs().max() < 1e-3))
""")
    source = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'], check=True)"
    search_path = filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])
    options = ["--precision", "int16", "train.py"]
    result, summary = run_script(
        tmp_path, source, *options, PYTHONPATH=os.pathsep.join(search_path)
    )
    assert result.stdout.split() == ["own", "False", "True"], result.stderr
    assert summary == "fastlstm: 2 of 2 recurrent calls ran on the engine."
