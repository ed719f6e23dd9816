"""Measures the slowdown from thread oversubscription and from subnormal numbers."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

import fastlstm
from benchmarks import command_line, markdown
from benchmarks.problem import Array
from benchmarks.timing import Budget, Runner, time_paired

THREADS_PER_CORE = 8


class EdgeCase(NamedTuple):
    name: str
    baseline_runner: Runner
    edge_runner: Runner


@contextmanager
def oversubscribe_threads() -> Iterator[None]:
    fastlstm.set_num_threads(THREADS_PER_CORE * (os.cpu_count() or 1))
    try:
        yield
    finally:
        fastlstm.set_num_threads(None)


def create_training_runner(layer: fastlstm.LSTM, x: Array, dy: Array) -> Runner:
    """A `dy` without a time axis is the gradient of the last step only."""

    def run_training_step() -> fastlstm.Gradients:
        _, _, tape = layer.forward(x, return_sequences=dy.ndim == 3)
        return layer.backward(tape, dy)

    return Runner(run_training_step)


def generate_edge_cases() -> Iterator[EdgeCase]:
    rng = np.random.default_rng(0)
    layer = fastlstm.LSTM(256, 256, 2, seed=0)
    for batch_size, step_count in ((8, 2000), (1, 8000), (64, 300)):
        call = partial(layer, rng.standard_normal((step_count, batch_size, 256), np.float32))
        yield EdgeCase(
            f"{THREADS_PER_CORE} threads per core, B={batch_size}",
            Runner(call),
            Runner(call, apply_settings=oversubscribe_threads),
        )

    layer = fastlstm.LSTM(256, 256)
    layer.load_state_dict(
        {name: np.full(array.shape, -0.1) for name, array in layer.params.items()}
    )
    dy = np.ones((50, 16, 256), np.float32)
    x = np.full_like(dy, 0.1)
    yield EdgeCase(
        "Weights of -0.1, input +0.1 against -0.1",
        create_training_runner(layer, -x, dy),
        create_training_runner(layer, x, dy),
    )

    layer = fastlstm.LSTM(32, 64, seed=0)
    x = rng.standard_normal((2000, 16, 32), np.float32)
    dy = np.ones((2000, 16, 64), np.float32)
    yield EdgeCase(
        "Vanishing gradients",
        create_training_runner(layer, x, dy),
        create_training_runner(layer, x, dy[0]),
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    command_line.add_filter_option(parser, "threads or vanishing")
    command_line.add_budget_options(parser, Budget(min_round_count=3, min_seconds=2.0))


def run_benchmark(options: argparse.Namespace) -> None:
    rows = []
    for name, *runners in generate_edge_cases():
        if command_line.matches_filter(name, options.cases):
            _, slowdown = time_paired(runners, command_line.get_budget(options)).ratios
            rows.append([name, markdown.format_ratio(slowdown)])
    if not rows:
        raise command_line.make_no_match_error(options.cases)
    print(markdown.format_table(["Condition", "Relative time"], rows))
