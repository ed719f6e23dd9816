"""Measures the throughput of several Python threads, relative to one thread.

With the GIL, only long calls run in parallel. In free-threaded Python, short calls do too.
"""

import argparse
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import fastlstm
from benchmarks.command_line import parse_positive_integer
from benchmarks.problem import Array

type CallFactory = Callable[[], Callable[[], object]]  # Called once in each thread

CALLS_PER_CLOCK_READ = 20
SAMPLE_SECONDS = 0.1


def make_workloads() -> dict[str, CallFactory]:
    small_layer = fastlstm.LSTM(8, 32, seed=0)
    large_layer = fastlstm.LSTM(128, 128, seed=0)

    def make_input(*shape: int) -> Array:
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def run_training_step(x: Array) -> None:
        y, _, tape = small_layer.forward(x)
        small_layer.backward(tape, y)

    return {
        "A stream each, 32 units": lambda: partial(small_layer.stream().step, make_input(8)),
        "A stream each, 128 units": lambda: partial(large_layer.stream().step, make_input(128)),
        "A shared layer, 20 steps of 32 units": lambda: partial(small_layer, make_input(20, 8)),
        "The same in training": lambda: partial(run_training_step, make_input(20, 8)),
    }


def measure_calls_per_second(make_call: CallFactory, thread_count: int) -> float:
    barrier = threading.Barrier(thread_count)

    def measure_thread(_: int) -> float:
        call = make_call()
        call()
        call_count = 0
        barrier.wait()
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < SAMPLE_SECONDS:
            for _ in range(CALLS_PER_CLOCK_READ):
                call()
            call_count += CALLS_PER_CLOCK_READ
        return call_count / elapsed

    with ThreadPoolExecutor(thread_count) as pool:
        return sum(pool.map(measure_thread, range(thread_count)))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=parse_positive_integer, nargs="+", default=[fastlstm.get_num_threads()]
    )
    parser.add_argument("--rounds", type=parse_positive_integer, default=7)


def run_benchmark(options: argparse.Namespace) -> None:
    fastlstm.set_num_threads(1)
    gil_state = "on" if sys._is_gil_enabled() else "off"
    print(f"Throughput relative to one thread. The GIL is {gil_state}.")
    for name, make_call in make_workloads().items():
        measure_rate = partial(measure_calls_per_second, make_call)
        results = [f"{1e6 / measure_rate(1):.1f} µs per call"]
        for thread_count in options.threads:
            ratios = [measure_rate(thread_count) / measure_rate(1) for _ in range(options.rounds)]
            results.append(f"{statistics.median(ratios):.2f}× on {thread_count}")
        print(f"{name}: {', '.join(results)}")
