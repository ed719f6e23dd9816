"""Times the default thread count against one thread while other processes use the cores."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

import fastlstm
from benchmarks import command_line, markdown
from benchmarks.backends import native
from benchmarks.cases import CASES, Case, Mode
from benchmarks.problem import make_problem

# Each program prints one line when it is ready.
BUSY_LOOP_PROGRAM = "print()\nwhile True: pass"
TRAINING_PROGRAM = """
import numpy as np
import fastlstm
lstm = fastlstm.LSTM(200, 128)
x = np.ones((20, 64, 200), np.float32)
print()
while True:
    y, _, tape = lstm.forward(x)
    lstm.backward(tape, y)
"""
BACKGROUND_LOADS = {
    "One busy": [BUSY_LOOP_PROGRAM],
    "Six busy": [BUSY_LOOP_PROGRAM] * 6,
    "Second fastlstm": [TRAINING_PROGRAM],
}
MODES: tuple[Mode, ...] = ("inference", "training")
SMALL_STEP_CASE = Case("Small step", "LSTM", 32, 24, 2, 64)


@contextmanager
def run_in_background(programs: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for program in programs:
            command = [sys.executable, "-uc", program]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            assert process.stdout
            process.stdout.readline()
        yield


def measure_mean_seconds(
    call: Callable[[], object], thread_count: int | None, duration: float
) -> float:
    """Returns the mean of consecutive calls, because a median would exclude the stalls."""
    fastlstm.set_num_threads(thread_count)
    call_count = 0
    start = time.perf_counter()
    while True:
        call()
        call_count += 1
        if (elapsed := time.perf_counter() - start) >= duration:
            return elapsed / call_count


def measure_slowdown(call: Callable[[], object], round_count: int, duration: float) -> float:
    call()
    default_seconds = 0.0
    single_thread_seconds = 0.0
    for _ in range(round_count):
        default_seconds += measure_mean_seconds(call, None, duration)
        single_thread_seconds += measure_mean_seconds(call, 1, duration)
    return default_seconds / single_thread_seconds


def add_options(parser: argparse.ArgumentParser) -> None:
    command_line.add_filter_option(parser, "medium or gru")
    parser.add_argument("--rounds", type=command_line.parse_positive_integer, default=2)
    parser.add_argument("--seconds", type=float, default=0.5, help="per thread count and round")
    parser.add_argument("--torch", action="store_true", help="run on PyTorch's thread pool")


def run_benchmark(options: argparse.Namespace) -> None:
    if options.torch:
        import_module("torch")
    cases = command_line.filter_cases([*CASES, SMALL_STEP_CASE], options.cases)
    if not cases:
        raise command_line.make_no_match_error(options.cases)
    problems = [make_problem(case) for case in cases]
    header = ["Case"]
    rows = [[case.name] for case in cases]
    for load_name, programs in BACKGROUND_LOADS.items():
        with run_in_background(programs):
            for mode in MODES:
                header.append(f"{load_name}, {mode}")
                for row, problem in zip(rows, problems, strict=True):
                    call = native.create_runner(problem, mode).call
                    slowdown = measure_slowdown(call, options.rounds, options.seconds)
                    row.append(markdown.format_ratio(slowdown))
    print("Mean time with the default thread count, relative to one thread:\n")
    print(markdown.format_table(header, rows))
