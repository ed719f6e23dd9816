"""A compiler launcher that reuses object files: `python object_cache.py COMPILER ARGUMENT...`.

The cache key is a hash of the compiler, its options and the preprocessed source, and contains no
directory or timestamp. So pip's temporary directories do not cause a miss, while any change to a
source file, a header (including Python's), a macro or an option does.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

CACHE_DIRECTORY = Path(__file__).resolve().parents[1] / "build" / "object-cache"
# These options name paths, which affect the object only through the preprocessed source.
SEPARATE_PATH_OPTIONS = ("-c", "-o", "-isystem", "-MF", "-MT")
JOINED_PATH_OPTIONS = ("-I", "-fmacro-prefix-map=")
LINE_MARKER_PATH = re.compile(rb'^(# \d+) ".*"', re.MULTILINE)


def preprocess_source(command: list[str]) -> bytes:
    """Returns the source with its macro definitions, or b"" on failure. Writes the depfile too."""
    output_index = command.index("-o")
    without_output = command[:output_index] + command[output_index + 2 :]
    arguments = [argument for argument in without_output if argument != "-c"]
    # -dD adds the predefined macros: the compiler's version, and what -march=native expands to.
    result = subprocess.run([*arguments, "-E", "-dD"], capture_output=True)
    return LINE_MARKER_PATH.sub(rb"\1", result.stdout) if result.returncode == 0 else b""


def compute_cache_key(command: list[str], source: bytes) -> str:
    compiler = Path(shutil.which(command[0]) or command[0]).resolve()
    options = [
        argument
        for previous, argument in pairwise(command)
        if previous not in SEPARATE_PATH_OPTIONS and not argument.startswith(JOINED_PATH_OPTIONS)
    ]
    settings = repr((compiler.name, compiler.stat().st_size, options))
    return hashlib.sha256(settings.encode() + source).hexdigest()


def store_object(object_path: Path, cached_path: Path) -> None:
    """The rename is atomic, so a concurrent or interrupted build leaves no partial entry."""
    temporary_path = cached_path.with_suffix(f".{os.getpid()}.tmp")
    with suppress(OSError):  # A read-only source tree builds without the cache.
        cached_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(object_path, temporary_path)
        temporary_path.replace(cached_path)


def compile_with_cache(command: list[str]) -> int:
    """Returns the compiler's exit status."""
    has_response_file = any(argument.startswith("@") for argument in command)
    source = b"" if has_response_file else preprocess_source(command)
    if not source:
        return subprocess.call(command)
    object_path = Path(command[command.index("-o") + 1])
    cached_path = CACHE_DIRECTORY / f"{compute_cache_key(command, source)}.o"
    with suppress(OSError):  # A miss
        shutil.copyfile(cached_path, object_path)
        return 0
    exit_status = subprocess.call(command)
    # If a file was edited during the compilation, the object does not belong to this key.
    if exit_status == 0 and preprocess_source(command) == source:
        store_object(object_path, cached_path)
    return exit_status


if __name__ == "__main__":
    sys.exit(compile_with_cache(sys.argv[1:]))
