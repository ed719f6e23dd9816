"""Trains each task in float32 and in int8 with the same seeds, and prints the ranges of the scores.

The tasks are those of `epochs`, and three that are sensitive to gradient errors.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone

import fastlstm
from benchmarks import command_line, markdown
from benchmarks.epochs.tasks import TASKS, Task, load_shakespeare_task
from fastlstm import nn
from fastlstm.models import LanguageModel
from fastlstm.models._base.estimator import Estimator

type Precision = Literal["int8"] | None
type TrainAndScore = Callable[[Precision, int], float]

PRECISIONS: tuple[Precision, ...] = (None, "int8")
ADDING_STEP_COUNT = 200
ADDING_HIDDEN_SIZE = 64
ADDING_BATCH_SIZE = 32
ADDING_UPDATE_COUNT = 1200
ADDING_LEARNING_RATE = 0.01
DEEP_MODEL_CHARACTER_COUNT = 400_000


def sample_adding_batch(
    rng: np.random.Generator, batch_size: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The target is the sum of two marked values, one in each half of the sequence."""
    x = np.zeros((batch_size, ADDING_STEP_COUNT, 2), np.float32)
    x[..., 0] = rng.random(x.shape[:2])
    half = ADDING_STEP_COUNT // 2
    for start in (0, half):
        x[np.arange(batch_size), start + rng.integers(half, size=batch_size), 1] = 1
    return x, x.prod(axis=2).sum(axis=1, keepdims=True)


def train_adding_model(precision: Precision, seed: int) -> float:
    """Returns the test MSE. A constant prediction gives 0.167."""
    rng = np.random.default_rng(seed)
    size = ADDING_HIDDEN_SIZE
    lstm = fastlstm.LSTM(2, size, batch_first=True, precision=precision, seed=seed)
    # Chrono initialization (Tallec and Ollivier, 2018) spreads the time constants over all steps.
    forget_bias = np.log(rng.uniform(1, ADDING_STEP_COUNT, size))
    lstm.params["bias_ih_l0"] = np.concatenate([-forget_bias, forget_bias, np.zeros(2 * size)])
    model = nn.Sequential(nn.Last(lstm), nn.Linear(size, 1, seed=seed))
    optimizer = nn.Adam(model)
    for update_index in range(ADDING_UPDATE_COUNT):
        x, targets = sample_adding_batch(rng, ADDING_BATCH_SIZE)
        predictions, _, tape = model.forward(x)
        _, loss_gradient = nn.squared_error(predictions, targets)
        gradients = model.backward(tape, loss_gradient, input_gradient=False)
        nn.clip_grad_norm(gradients, 1.0)
        optimizer.lr = ADDING_LEARNING_RATE * min(1, 3 * (1 - update_index / ADDING_UPDATE_COUNT))
        optimizer.step(gradients)
    x, targets = sample_adding_batch(rng, 1000)
    return float(nn.squared_error(model(x)[0], targets)[0])


def load_deep_task(directory: Path, *, layer_norm: bool) -> Task[LanguageModel]:
    task = load_shakespeare_task(directory)
    model = LanguageModel(epochs=1, num_layers=3, cell_options={"layer_norm": layer_norm})
    return task._replace(model=model, data=(str(task.data[0])[:DEEP_MODEL_CHARACTER_COUNT],))


def fit_task(task: Task[Estimator], precision: Precision, seed: int) -> float:
    model = clone(task.model).set_params(precision=precision, random_state=seed)
    return task.measure(model.fit(*task.data))


def format_scores(train_and_score: TrainAndScore, precision: Precision, seed_count: int) -> str:
    scores = [train_and_score(precision, seed) for seed in range(seed_count)]
    return f"{mean(scores):.4g} ({min(scores):.4g} to {max(scores):.4g})"


def add_options(parser: argparse.ArgumentParser) -> None:
    command_line.add_filter_option(parser, "adding or shakespeare")
    parser.add_argument("--seeds", type=command_line.parse_positive_integer, default=5)


def run_benchmark(options: argparse.Namespace) -> None:
    data_directory = command_line.get_test_data_directory() / "data"
    task_loaders = TASKS | {
        "Characters, 3 layers": partial(load_deep_task, layer_norm=False),
        "Characters, 3 normalized layers": partial(load_deep_task, layer_norm=True),
    }
    trainers: dict[tuple[str, str], TrainAndScore] = {}
    if command_line.matches_filter("Adding problem", options.cases):
        trainers["Adding problem", "MSE"] = train_adding_model
    for name, load_task in task_loaders.items():
        if command_line.matches_filter(name, options.cases):
            task = load_task(data_directory)
            trainers[name, task.metric] = partial(fit_task, task)
    if not trainers:
        raise command_line.make_no_match_error(options.cases)
    rows = [
        [*titles, *(format_scores(trainer, precision, options.seeds) for precision in PRECISIONS)]
        for titles, trainer in trainers.items()
    ]
    print(f"ISA {fastlstm.info()['isa']}; mean and range of {options.seeds} seeds\n")
    print(markdown.format_table(["Task", "Metric", "float32", "int8"], rows))
