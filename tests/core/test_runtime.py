"""Importing, the choice of kernels, the thread count, and the demonstration."""

import os
import re
import subprocess
import sys

import pytest

import fastlstm
from tests.support.platforms import IS_X86, run_python


def test_import_loads_only_numpy():
    result = run_python("""
        import sys, numpy.typing
        before = set(sys.modules)
        import fastlstm
        packages = {module.split(".")[0] for module in set(sys.modules) - before}
        print(sorted(packages - sys.stdlib_module_names))
    """)
    assert result.stdout.strip() == "['_fastlstm', 'fastlstm']", result.stderr


@pytest.mark.parametrize("name", fastlstm.info()["available_isas"])
def test_environment_variable_selects_isa(name):
    code = "import fastlstm; print(fastlstm.info()['isa'])"
    assert run_python(code, env=os.environ | {"FASTLSTM_ISA": name}).stdout.strip() == name


def test_unsupported_isa_raises_descriptive_error():
    result = run_python("import fastlstm", env=os.environ | {"FASTLSTM_ISA": "sve9"})
    assert "FASTLSTM_ISA is 'sve9', expected an ISA that this CPU supports" in result.stderr


def test_thread_count_is_settable_and_capped_at_core_count():
    default = fastlstm.get_num_threads()
    fastlstm.set_num_threads(1)
    assert fastlstm.get_num_threads() == 1
    fastlstm.set_num_threads(8 * os.cpu_count())
    assert 1 <= fastlstm.get_num_threads() <= os.cpu_count()
    fastlstm.set_num_threads(None)
    assert fastlstm.get_num_threads() == default
    with pytest.raises(ValueError, match="threads is 0"):
        fastlstm.set_num_threads(0)


def test_main_module_runs_demo():
    result = subprocess.run([sys.executable, "-m", "fastlstm"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for expected in (fastlstm.info()["isa"], "[328, 512]", "forward + backward", "speed-up"):
        assert expected in result.stdout
    rows = re.findall(r"(float32|int16) +(\de-\d+) +[\d.]+ ms", result.stdout)
    assert [precision for precision, _ in rows] == ["float32", "int16", "float32", "int16"]
    assert [float(error) > 1e-5 for _, error in rows] == [False, IS_X86, False, IS_X86]
