"""Starts a worker process for one build, and sends it requests over a pipe."""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.compare.workloads import Workload
from benchmarks.timing import Results

REPOSITORY_ROOT = Path(__file__).parents[2]
# A checkout contains both `benchmarks` and `fastlstm`. This one is first on sys.path only while
# `benchmarks` is imported, so the worker gets these benchmarks and the fastlstm of PYTHONPATH.
BOOTSTRAP_CODE = """
import sys
sys.path.insert(0, sys.argv[1])
import benchmarks
del sys.path[0]
from benchmarks.compare.worker import serve_requests
serve_requests()
"""


class WorkerProcess:
    """A proxy for a `Worker`. It implements the Timer protocol."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin
        assert process.stdout
        self._process = process
        self._requests = process.stdin
        self._responses = process.stdout

    def get_module_paths(self) -> dict[str, Path]:
        paths = self._call_method("get_module_paths")
        return {name: Path(path) for name, path in paths.items()}

    def describe_machine(self) -> str:
        return str(self._call_method("describe_machine"))

    def load_workload(self, workload: Workload) -> Results:
        return dict(self._call_method("load_workload", workload))

    def time_samples(self, call_count: int, warmup_seconds: float) -> tuple[float, float]:
        return tuple(self._call_method("time_samples", call_count, warmup_seconds))

    def _call_method(self, name: str, *arguments: object) -> Any:
        try:
            self._requests.write(pickle.dumps((name, arguments)))
            self._requests.flush()
            return pickle.load(self._responses)
        except EOFError, BrokenPipeError:
            status = self._process.wait()
            raise SystemExit(f"A worker exited with status {status} during {name}.") from None


@contextmanager
def start_worker(import_path: Sequence[Path], cpu: int | None) -> Iterator[WorkerProcess]:
    """Unless `cpu` is None, the worker has one thread, which is pinned to that CPU."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, import_path))}
    if cpu is not None:
        environment |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-c", BOOTSTRAP_CODE, str(REPOSITORY_ROOT)]
    pipe = subprocess.PIPE
    # On exit, Popen closes stdin, which ends the worker's request loop.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:
        if cpu is not None and sys.platform == "linux":
            os.sched_setaffinity(process.pid, {cpu})
        yield WorkerProcess(process)
