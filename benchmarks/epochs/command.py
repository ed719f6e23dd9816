"""Fits each task with default settings, or times one epoch against the same network in PyTorch.

fastlstm's time per epoch is measured over its training loop, so it includes building the batches.
PyTorch uses prebuilt batches, fused AdamW and its best thread count.
"""

import argparse
import operator
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from unittest.mock import patch

from sklearn.base import clone

import fastlstm
from benchmarks import command_line, markdown
from benchmarks.backends.pytorch import use_thread_count
from benchmarks.epochs.pytorch import create_epoch_function
from benchmarks.epochs.tasks import TASKS, Task
from benchmarks.timing import wait_until_idle
from fastlstm.models._base.estimator import Estimator
from fastlstm.models._base.training import Trainer

# If a fit of one epoch is shorter than this, each sample has many epochs, as a real fit does.
SHORT_FIT_SECONDS = 0.3
SHORT_FIT_EPOCH_COUNT = 50
HEADERS = {
    "quality": ["Task", "Target", "Result", "Seeds that reach it", "Fit (s)"],
    "speed": ["Task", "fastlstm (ms)", "PyTorch (ms)", "Speedup"],
}


def time_call(call: Callable[[], object]) -> float:
    wait_until_idle()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_quality(task: Task[Estimator], seed_count: int) -> list[str]:
    models = [clone(task.model).set_params(random_state=seed) for seed in range(seed_count)]
    fit_seconds = [time_call(partial(model.fit, *task.data)) for model in models]
    scores = [task.measure(model) for model in models]
    distinct_bounds = dict.fromkeys([f"{min(scores):.4g}", f"{max(scores):.4g}"])
    return [
        f"{task.metric} {task.target:g}",
        " to ".join(distinct_bounds),
        f"{sum(map(task.reaches_target, scores))} of {seed_count}",
        f"{median(fit_seconds):.1f}",
    ]


def time_training_loop(fit_model: Callable[[], object]) -> float:
    """Returns the time of the first `Trainer.run` in a fit, which excludes preprocessing."""
    original_run = Trainer.run
    durations = []

    def run_timed(trainer: Trainer) -> object:
        start = time.perf_counter()
        weights = original_run(trainer)
        durations.append(time.perf_counter() - start)
        return weights

    wait_until_idle()
    with patch.object(Trainer, "run", run_timed):
        fit_model()
    return durations[0]


def measure_speed(task: Task[Estimator], round_count: int) -> list[str]:
    model = clone(task.model).set_params(
        random_state=0, early_stopping=False, validation_fraction=0, epochs=1
    )
    fit_model = partial(model.fit, *task.data)
    train_pytorch_epoch = create_epoch_function(model, task.data)
    epoch_count = SHORT_FIT_EPOCH_COUNT if time_call(fit_model) < SHORT_FIT_SECONDS else 1
    model.set_params(epochs=epoch_count)

    def time_pytorch(thread_count: int) -> float:
        with use_thread_count(thread_count):
            return time_call(lambda: [train_pytorch_epoch() for _ in range(epoch_count)])

    thread_count = min({1, fastlstm.get_num_threads()}, key=time_pytorch)
    fastlstm_seconds = []
    pytorch_seconds = []
    for round_index in range(round_count):  # The samples have the order A, B, B, A.
        if round_index % 2 == 0:
            fastlstm_seconds.append(time_training_loop(fit_model))
            pytorch_seconds.append(time_pytorch(thread_count))
        else:
            pytorch_seconds.append(time_pytorch(thread_count))
            fastlstm_seconds.append(time_training_loop(fit_model))
    speedups = map(operator.truediv, pytorch_seconds, fastlstm_seconds, strict=True)
    return [
        f"{1000 * median(fastlstm_seconds) / epoch_count:,.1f}",
        f"{1000 * median(pytorch_seconds) / epoch_count:,.1f}",
        markdown.format_ratio(median(speedups)),
    ]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", choices=HEADERS)
    parser.add_argument("-k", default="", help="run only the tasks whose name contains this")
    parser.add_argument(
        "--repeats",
        type=command_line.parse_positive_integer,
        default=3,
        help="number of seeds for quality, or of paired samples for speed",
    )
    parser.add_argument(
        "--precision", choices=["int8", "int16", "float32"], help="default: the model's"
    )


def run_benchmark(options: argparse.Namespace) -> None:
    data_directory = command_line.get_test_data_directory() / "data"
    measure_task = measure_quality if options.table == "quality" else measure_speed
    rows = []
    for name, load_task in TASKS.items():
        if command_line.matches_filter(name, [options.k]):
            task = load_task(data_directory)
            if options.precision:
                is_float32 = options.precision == "float32"
                task.model.set_params(precision=None if is_float32 else options.precision)
            rows.append([name, *measure_task(task, options.repeats)])
    precision = options.precision or "default precision"
    print(f"ISA {fastlstm.info()['isa']}, {fastlstm.get_num_threads()} threads, {precision}\n")
    print(markdown.format_table(HEADERS[options.table], rows))
