"""Times input formats, cell options and streams, and the scaling with B and T."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fastlstm
from benchmarks import command_line, markdown
from benchmarks.backends import BACKENDS, FASTLSTM, NUMPY, native, pytorch
from benchmarks.cases import INFERENCE_MODES, STREAM_CASES, Case
from benchmarks.machine import get_candidate_thread_counts
from benchmarks.memory import measure_peak_megabytes
from benchmarks.problem import Array, make_problem
from benchmarks.timing import Budget, Runner, select_fastest, time_paired

SMALL_CASE = Case("small", "LSTM", 3, 40, 20, 50)
LARGE_CASE = Case("large", "LSTM", 48, 100, 100, 200)
SCALING_BASE_CASE = Case("scaling", "LSTM", 32, 200, 64, 128)
INPUT_FORMATS = ("plain", "float64", "batch_first", "strided features", "lengths", "mask", "reset")
CELL_OPTIONS: list[dict[str, Any]] = [
    {"peephole": "diagonal"},
    {"peephole": "full"},
    {"gates": "io"},
    {"coupled": True},
    {"cell_clip": 3.0},
    {"gate_clip": 3.0},
    {"activations": ["hard_sigmoid", "tanh", "tanh"]},
    {"layer_norm": True},
    {"recurrent_dropout": 0.2},
    {"zoneout": 0.1},
    {"reverse": True},
    {"proj_size": 32},
]

type Rows = Iterator[list[str]]  # The first row is the header.


class ModeRunners(NamedTuple):
    inference: Runner
    training: Runner


COLUMN_TITLES = [
    f"{case.name}, {mode}" for case in (SMALL_CASE, LARGE_CASE) for mode in ModeRunners._fields
]


def _create_fastlstm_runners(layer: fastlstm.Recurrent, x: Array, **keywords: Any) -> ModeRunners:
    dy = layer(x, **keywords)[0]

    def run_training_step() -> fastlstm.Gradients:
        native.discard_packed_weights(layer)
        return layer.backward(layer.forward(x, **keywords)[2], dy)

    thread_count = fastlstm.get_num_threads()
    return ModeRunners(
        Runner(partial(layer, x, **keywords), thread_count=thread_count),
        Runner(run_training_step, thread_count=thread_count),
    )


def _create_pytorch_runners(module: torch.nn.LSTM, x: torch.Tensor | PackedSequence) -> ModeRunners:
    is_packed = isinstance(x, PackedSequence)
    leaves = [x.data if isinstance(x, PackedSequence) else x, *module.parameters()]

    def run_training_step() -> tuple[torch.Tensor, ...]:
        output = module(x)[0]
        y = output.data if is_packed else output
        return torch.autograd.grad(y, leaves, y.detach())

    def select_thread_count(call: Callable[[], object], *, training: bool) -> Runner:
        runners = []
        for thread_count in get_candidate_thread_counts():
            settings = partial(pytorch.apply_settings, thread_count, training=training)
            runners.append(Runner(call, thread_count=thread_count, apply_settings=settings))
        return select_fastest(runners)

    return ModeRunners(
        select_thread_count(partial(module, x), training=False),
        select_thread_count(run_training_step, training=True),
    )


def _measure_format_speedups(input_format: str, case: Case, budget: Budget) -> list[float]:
    """Returns the speedups over PyTorch in inference and in training."""
    dtype = "float64" if input_format == "float64" else "float32"
    batch_first = input_format == "batch_first"
    sizes = (case.input_size, case.hidden_size)
    layer = fastlstm.LSTM(*sizes, batch_first=batch_first, dtype=dtype)
    module = torch.nn.LSTM(*sizes, batch_first=batch_first, dtype=getattr(torch, dtype))
    x = make_problem(case).x.astype(dtype)
    if batch_first:
        x = x.swapaxes(0, 1).copy()
    if input_format == "strided features":
        x = x.repeat(2, axis=2)[:, :, ::2]
    rng = np.random.default_rng(0)
    step_arguments = {
        "lengths": rng.integers(1, case.step_count + 1, case.batch_size),
        "mask": rng.random(x.shape[:2]) < 0.8,
        "reset": rng.random(x.shape[:2]) < 0.05,
    }
    keywords = {name: value for name, value in step_arguments.items() if name == input_format}
    # PyTorch has no mask or reset. It runs the unmasked batch, which is a lower bound on its time.
    tensor = torch.from_numpy(x).requires_grad_()
    torch_input: torch.Tensor | PackedSequence = tensor
    if input_format == "lengths":
        torch_input = pack_padded_sequence(
            tensor, keywords["lengths"].tolist(), enforce_sorted=False
        )
    fastlstm_runners = _create_fastlstm_runners(layer, x, **keywords)
    pytorch_runners = _create_pytorch_runners(module, torch_input)
    pairs = zip(fastlstm_runners, pytorch_runners, strict=True)
    return [time_paired(pair, budget).ratios[1] for pair in pairs]


def generate_format_rows(budget: Budget) -> Rows:
    """Speedup over PyTorch."""
    yield ["Input", *COLUMN_TITLES]
    for input_format in INPUT_FORMATS:
        speedups = _measure_format_speedups(input_format, SMALL_CASE, budget)
        speedups += _measure_format_speedups(input_format, LARGE_CASE, budget)
        yield [input_format, *map(markdown.format_ratio, speedups)]


def _count_matrix_weights(layer: fastlstm.Recurrent) -> int:
    return sum(weight.size for weight in layer.params.values() if weight.ndim == 2)


def generate_cell_option_rows(budget: Budget) -> Rows:
    """Time per multiply-add, relative to an LSTM with the default options."""
    yield ["Option", *COLUMN_TITLES]
    problems = [make_problem(SMALL_CASE), make_problem(LARGE_CASE)]
    for option in CELL_OPTIONS:
        ((name, value),) = option.items()
        row = [f"`{name}={value!r}`"]
        for problem in problems:
            layer = fastlstm.LSTM(problem.case.input_size, problem.case.hidden_size, **option)
            flop_ratio = _count_matrix_weights(layer) / _count_matrix_weights(problem.layer)
            default_runners = _create_fastlstm_runners(problem.layer, problem.x)
            option_runners = _create_fastlstm_runners(layer, problem.x)
            for pair in zip(default_runners, option_runners, strict=True):
                _, time_ratio = time_paired(pair, budget).ratios
                row.append(markdown.format_ratio(time_ratio / flop_ratio))
        yield row


def generate_stream_rows(budget: Budget) -> Rows:
    """Microseconds for one step at I = H = 128."""
    peers = [peer for peer in BACKENDS if peer not in (FASTLSTM, NUMPY) and peer.is_installed()]
    yield ["Rows", "float32", "int16", "int8", *(peer.title for peer in peers), "Against best peer"]
    for case in STREAM_CASES:
        problem = make_problem(case)
        stream_runners = [native.create_stream_runner(problem, mode) for mode in INFERENCE_MODES]
        peer_runners = [peer.create_fastest_runner(problem, "inference") for peer in peers]
        timings = time_paired([*stream_runners, *peer_runners], budget)
        speedup = min(timings.ratios[len(stream_runners) :])
        yield [
            case.name,
            *map(markdown.format_microseconds, timings.seconds),
            markdown.format_ratio(speedup),
        ]


def generate_scaling_rows(budget: Budget) -> Rows:
    """Milliseconds, and the peak megabytes of a training step, at I = 64 and H = 128."""
    yield ["B, T", "Inference", "Training", "Memory", "In int16", "PyTorch's memory"]
    base = SCALING_BASE_CASE
    for case in (base, replace(base, step_count=2000), replace(base, batch_size=320)):
        problem = make_problem(case)
        timings = time_paired(_create_fastlstm_runners(problem.layer, problem.x), budget)
        values = [
            *(1e3 * seconds for seconds in timings.seconds),
            measure_peak_megabytes("fastlstm", case),
            measure_peak_megabytes("fastlstm", case, "int16"),
            measure_peak_megabytes("pytorch", case),
        ]
        yield [f"{case.batch_size}, {case.step_count}", *(f"{value:.1f}" for value in values)]


# The docstring of each generator is printed as its table's caption.
TABLES: dict[str, Callable[[Budget], Rows]] = {
    "formats": generate_format_rows,
    "options": generate_cell_option_rows,
    "streams": generate_stream_rows,
    "scaling": generate_scaling_rows,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    command_line.add_budget_options(parser, Budget(min_round_count=3, min_seconds=1.0))


def run_benchmark(options: argparse.Namespace) -> None:
    print(f"B, T, I, H: small is {SMALL_CASE.shape}; large is {LARGE_CASE.shape}")
    for name in options.tables:
        generate_rows = TABLES[name]
        header, *rows = generate_rows(command_line.get_budget(options))
        print(f"\n{generate_rows.__doc__}\n\n{markdown.format_table(header, rows)}", flush=True)
