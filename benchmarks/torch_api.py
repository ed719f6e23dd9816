"""Times the modules of fastlstm.torch against those of torch.nn, and prints Markdown tables."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean

import torch

import fastlstm.torch
from benchmarks import command_line, machine, markdown
from benchmarks.backends import Backend, create_verified_runners, pytorch
from benchmarks.cases import (
    CASES,
    CELL_CASES,
    TRAINING_MODES,
    TRAINING_PRECISIONS,
    Case,
    Mode,
    format_mode,
    generate_random_cases,
)
from benchmarks.problem import Problem, make_problem
from benchmarks.timing import Budget, Runner, select_fastest, time_paired

MODES: tuple[Mode, ...] = ("inference", *TRAINING_MODES)
TABLE_NAMES = ("layers", "fresh", "cells", "packed")
PACKED_CASES = [
    Case(f"Lengths 1 to {step_count}", "LSTM", 32, step_count, 64, 64, length_range=(1, step_count))
    for step_count in (100, 1000, 4000)
]
# With more steps, one training step of torch.nn on packed input takes many seconds.
MAX_TORCH_PACKED_STEP_COUNT = 1000


@dataclass(frozen=True)
class ModuleBackend(Backend):
    """The modules of one package. torch.nn uses its best thread count, and fastlstm the default."""

    uses_cells: bool = False
    uses_autocast: bool = False

    def create_fastest_runner(self, problem: Problem, mode: Mode) -> Runner:
        build_model = pytorch.build_cell_model if self.uses_cells else pytorch.build_layer_model
        if self.name == "fastlstm":
            precision = TRAINING_PRECISIONS.get(mode)
            set_precision = partial(fastlstm.torch.accelerate, precision=precision)
            model = build_model(problem, fastlstm.torch, set_precision if precision else None)
            thread_counts = [torch.get_num_threads()]
        else:
            model = build_model(problem, torch.nn)
            thread_counts = machine.get_candidate_thread_counts()
        create_runner = (
            pytorch.create_autocast_runner if self.uses_autocast else pytorch.create_runner
        )
        training = mode in TRAINING_MODES
        return select_fastest(
            [create_runner(problem, model, count, training=training) for count in thread_counts]
        )


FASTLSTM_TORCH = ModuleBackend("fastlstm", "fastlstm.torch", "pytorch", ("fastlstm", "torch"))
TORCH_NN = ModuleBackend("torch", "torch.nn", "pytorch", ("torch",))
TORCH_NN_AUTOCAST = replace(
    TORCH_NN, title="torch.nn under autocast", tolerance=0.1, uses_autocast=True
)


def build_speedup_table(
    cases: Sequence[Case], mode: Mode, budget: Budget, *, uses_cells: bool
) -> str:
    peers = [TORCH_NN]
    if TRAINING_PRECISIONS.get(mode) and pytorch.supports_bfloat16():
        peers.append(TORCH_NN_AUTOCAST)
    backends = [replace(backend, uses_cells=uses_cells) for backend in (FASTLSTM_TORCH, *peers)]
    rows = []
    speedups: dict[str, list[float]] = {peer.title: [] for peer in peers}
    for case in cases:
        runners = create_verified_runners(backends, make_problem(case), mode)
        seconds, ratios = time_paired(runners, budget)
        row = [case.name, case.shape, markdown.format_microseconds(seconds[0])]
        for index, peer in enumerate(peers, 1):
            speedups[peer.title].append(ratios[index])
            row.append(markdown.format_microseconds(seconds[index], runners[index].thread_count))
            row.append(markdown.format_ratio(ratios[index]))
        rows.append(row)
    peer_titles = [title for peer in peers for title in (peer.title, "Ratio")]
    table = markdown.format_table(["Case", "B, T, I, H", FASTLSTM_TORCH.title, *peer_titles], rows)
    summaries = [_format_summary(title, values) for title, values in speedups.items()]
    return "\n".join([table, "", *summaries])


def _format_summary(peer_title: str, speedups: list[float]) -> str:
    mean = markdown.format_ratio(geometric_mean(speedups))
    worst = markdown.format_ratio(min(speedups))
    return (
        f"- Geometric mean of these {len(speedups)} against {peer_title}: **{mean}**; "
        f"the worst is {worst}"
    )


def build_packed_table(cases: Sequence[Case], mode: Mode, budget: Budget) -> str:
    """Times a PackedSequence and the padded batch, which has twice as many tokens."""
    backends = [FASTLSTM_TORCH, TORCH_NN]
    titles = [f"{backend.title}, {form}" for form in ("padded", "packed") for backend in backends]
    rows = []
    for case in cases:
        packed_backends = backends
        if case.step_count > MAX_TORCH_PACKED_STEP_COUNT:
            packed_backends = [FASTLSTM_TORCH]
        padded_problem = make_problem(replace(case, length_range=None))
        runners = create_verified_runners(backends, padded_problem, mode)
        runners += create_verified_runners(packed_backends, make_problem(case), mode)
        cells = [
            markdown.format_microseconds(seconds, runner.thread_count)
            for seconds, runner in zip(time_paired(runners, budget).seconds, runners, strict=True)
        ]
        empty_cells = [""] * (len(titles) - len(cells))
        rows.append([case.name, case.shape, *cells, *empty_cells])
    return markdown.format_table(["Case", "B, T, I, H", *titles], rows)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tables", nargs="+", choices=TABLE_NAMES, default=TABLE_NAMES, help="default: all"
    )
    command_line.add_filter_option(parser, "medium or gru")
    parser.add_argument("--mode", choices=MODES, help="default: all")
    command_line.add_random_case_options(parser)
    command_line.add_budget_options(parser, Budget(min_round_count=5, min_seconds=1.0))


def run_benchmark(options: argparse.Namespace) -> None:
    all_cases: dict[str, Sequence[Case]] = {
        "layers": CASES,
        "fresh": generate_random_cases(options.fresh, options.seed),
        "cells": CELL_CASES,
        "packed": PACKED_CASES,
    }
    selected_cases = {
        name: cases
        for name in options.tables
        if (cases := command_line.filter_cases(all_cases[name], options.cases))
    }
    if not selected_cases:
        raise command_line.make_no_match_error(options.cases)
    budget = command_line.get_budget(options)
    print(f"- Machine: {machine.describe_machine(torch.get_num_threads())}")
    print(f"- PyTorch {torch.__version__}; fresh shapes from seed {options.seed}")
    print("- Median microseconds per call, with thread counts in brackets")
    for mode in [options.mode] if options.mode else MODES:
        for name, cases in selected_cases.items():
            if name == "packed":
                table = build_packed_table(cases, mode, budget)
            else:
                table = build_speedup_table(cases, mode, budget, uses_cells=name == "cells")
            markdown.print_section(f"{format_mode(mode).capitalize()}: {name}", table)
