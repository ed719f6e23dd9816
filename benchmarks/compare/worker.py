"""The worker process, which runs the workloads on one build.

It uses only fastlstm's public API, so that it also runs on older builds.
"""

import os
import pickle
import sys
from functools import lru_cache

import numpy as np

import fastlstm
from benchmarks import machine
from benchmarks.backends import native
from benchmarks.cases import CELL_CASES
from benchmarks.compare.workloads import Workload
from benchmarks.problem import Array, Problem, make_problem
from benchmarks.timing import Results, Runner, wait_until_idle

MAX_VERIFIED_VALUES = 4096  # Per array, to bound the data that crosses the pipe

_make_cached_problem = lru_cache(maxsize=1)(make_problem)  # Consecutive workloads share a case.


class Worker:
    """Each method handles the request of the same name."""

    _runner: Runner

    def get_module_paths(self) -> dict[str, str | None]:
        return {name: sys.modules[name].__file__ for name in ("fastlstm", "_fastlstm")}

    def describe_machine(self) -> str:
        return machine.describe_machine(fastlstm.get_num_threads())

    def load_workload(self, workload: Workload) -> Results:
        """Returns a subsample of the results of the workload's first call."""
        self._runner = _create_runner(workload)
        results = self._runner.collect_results()
        wait_until_idle()
        return {name: _subsample_array(array) for name, array in results.items()}

    def time_samples(self, call_count: int, warmup_seconds: float) -> tuple[float, float]:
        return self._runner.time_samples(call_count, warmup_seconds)


def _create_runner(workload: Workload) -> Runner:
    problem = _make_cached_problem(workload.case)
    if workload.interface == "numpy":
        return native.create_runner(problem, workload.mode)
    if workload.interface == "stream":
        return native.create_stream_runner(problem, workload.mode)
    return _create_torch_runner(workload, problem)


def _create_torch_runner(workload: Workload, problem: Problem) -> Runner:
    # Importing torch changes fastlstm's thread pool, so it must follow the other workloads.
    import torch

    import fastlstm.torch
    from benchmarks.backends import pytorch

    fastlstm.torch.disable()
    if workload.interface == "enable":
        fastlstm.torch.enable()
    package = torch.nn if workload.interface == "enable" else fastlstm.torch
    is_cell = workload.case in CELL_CASES
    build_model = pytorch.build_cell_model if is_cell else pytorch.build_layer_model
    return pytorch.create_runner(
        problem,
        build_model(problem, package),
        torch.get_num_threads(),
        training=workload.mode == "training",
    )


def _subsample_array(array: Array) -> Array:
    indices = np.linspace(0, array.size - 1, min(array.size, MAX_VERIFIED_VALUES), dtype=int)
    return array.take(indices)


def serve_requests() -> None:
    """Reads pickled (method name, arguments) from stdin, and writes each result to stdout."""
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(
        sys.stderr.fileno(), sys.stdout.fileno()
    )  # A library's output would corrupt a response.
    worker = Worker()
    while True:
        try:
            method_name, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        pickle.dump(getattr(worker, method_name)(*arguments), responses)
        responses.flush()
