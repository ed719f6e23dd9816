"""The compiler launcher of `pip install` reuses an object file only for identical inputs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCHER = Path(__file__).parents[1] / "cmake" / "object_cache.py"
HEADER = "constexpr int kValue = VALUE;\n"
SOURCE = '#include "value.h"\nint scale(int x) { return kValue * x; }\n'

pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("c++"), reason="needs the compiler c++"
)


@pytest.fixture
def launcher(tmp_path):
    """A copy of the launcher, whose cache is under `tmp_path`."""
    (tmp_path / "cmake").mkdir()
    return Path(shutil.copy(LAUNCHER, tmp_path / "cmake"))


def compile_object(directory, launcher=None, header=HEADER, source=SOURCE, options=("-DVALUE=1",)):
    (directory / "include").mkdir(parents=True)
    (directory / "include" / "value.h").write_text(header)
    (directory / "scale.cpp").write_text(source)
    command = [sys.executable, launcher] if launcher else []
    command += ["c++", *options, f"-I{directory / 'include'}", "-MD", "-MF", directory / "scale.d"]
    command += ["-o", directory / "scale.o", "-c", directory / "scale.cpp"]
    subprocess.run(command, check=True, capture_output=True)
    return (directory / "scale.o").read_bytes()


def test_object_is_reused_in_another_directory(tmp_path, launcher):
    compile_object(tmp_path / "first", launcher)
    (entry,) = (tmp_path / "build" / "object-cache").iterdir()
    entry.write_bytes(b"from the cache")
    assert compile_object(tmp_path / "second", launcher) == b"from the cache"
    assert "value.h" in (tmp_path / "second" / "scale.d").read_text()


@pytest.mark.parametrize(
    "change",
    [
        {"header": HEADER.replace("VALUE", "3")},
        {"source": SOURCE.replace("*", "+")},
        {"options": ["-DVALUE=2"]},
        {"options": ["-DVALUE=1", "-ffunction-sections", "-fomit-frame-pointer"]},
    ],
    ids=["header", "source", "macro", "option"],
)
def test_changed_input_is_compiled_again(tmp_path, launcher, change):
    original = compile_object(tmp_path / "first", launcher)
    expected = compile_object(tmp_path / "uncached", **change)
    assert expected != original
    assert compile_object(tmp_path / "second", launcher, **change) == expected


@pytest.mark.parametrize("source", ['#include "missing.h"\n', "int x = missing;\n"])
def test_compiler_error_is_reported_and_not_cached(tmp_path, launcher, source):
    with pytest.raises(subprocess.CalledProcessError) as error:
        compile_object(tmp_path / "first", launcher, source=source)
    assert b"missing" in error.value.stderr
    assert not (tmp_path / "build").exists()


def test_build_succeeds_if_the_cache_cannot_be_written(tmp_path, launcher):
    (tmp_path / "build").touch()
    assert compile_object(tmp_path / "first", launcher) == compile_object(tmp_path / "uncached")
