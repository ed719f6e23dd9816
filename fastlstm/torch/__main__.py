"""Runs a Python program with the recurrent modules of torch.nn on fastlstm's engine."""

import argparse
import atexit
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from fastlstm.torch._dispatcher import ON_ENGINE
from fastlstm.torch._runner import processes


def _print_summary(counts_directory: str, main_process_id: int) -> None:
    if os.getpid() != main_process_id:  # A forked process has inherited the exit handler.
        return
    call_counts = processes.read_counts(counts_directory)
    shutil.rmtree(counts_directory, ignore_errors=True)
    summary = (
        f"fastlstm: {call_counts[ON_ENGINE]:,} of {call_counts.total():,} recurrent calls ran on "
        "the engine."
    )
    fallbacks = [
        f"{count:,} for {reason}"
        for reason, count in call_counts.most_common()
        if reason != ON_ENGINE
    ]
    if fallbacks:
        summary += f" PyTorch ran {', '.join(fallbacks)}."
    print(summary, file=sys.stderr)


def _run_script(path: Path) -> None:
    """Unlike runpy, keeps the script as `__main__` after it returns, for its running threads."""
    sys.path[0] = str(path.resolve().parent)
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(script))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fastlstm.torch", description=__doc__)
    parser.add_argument(
        "--precision", choices=["int16", "int8"], help="default: that of the weights"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="program is a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script, and its arguments")
    options = parser.parse_args()
    sys.argv = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not sys.argv:
        parser.error("argument program is missing, expected a script path or -m and a module name")
    program = sys.argv[0]
    if not (options.is_module or Path(program).is_file()):
        parser.error(f"program is {program!r}, expected the path of an existing script")

    counts_directory = tempfile.mkdtemp(prefix="fastlstm-")
    processes.enable_in_all_processes(options.precision, counts_directory)
    # An exit handler prints after any traceback, and after the program's threads are joined.
    atexit.register(_print_summary, counts_directory, os.getpid())
    if options.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        _run_script(Path(program).absolute())


if __name__ == "__main__":
    main()
