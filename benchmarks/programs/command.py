"""Prints the speedup of whole PyTorch, Keras and Flax programs on fastlstm.

The suite `pytorch` requires the extra `programs` and FASTLSTM_TEST_DATA.
"""

import argparse
import os
import subprocess
import sys
from importlib import import_module
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from benchmarks import command_line, machine, markdown
from benchmarks.programs.job import BASELINE, Job
from benchmarks.timing import Budget, time_paired

SUITE_MODULES = {
    "pytorch": "torch_packages",
    "keras-tensorflow": "keras_models",
    "keras-jax": "keras_models",
    "keras-torch": "keras_models",
    "flax": "flax_models",
}
# Relative to the L2 norm of the baseline's output
TOLERANCE = 1e-2
INT8_TOLERANCE = 0.1


class JobTiming(NamedTuple):
    name: str
    baseline_seconds: float
    speedups: dict[str, float]  # By variant


def verify_results(job: Job) -> None:
    results = {variant: runner.collect_results() for variant, runner in job.runners.items()}
    for variant, actual in results.items():
        tolerance = INT8_TOLERANCE if variant == "int8" else TOLERANCE
        for name, expected in results[BASELINE].items():
            error = np.linalg.norm(actual[name] - expected)
            max_error = tolerance * np.linalg.norm(expected)
            if not error <= max_error:
                raise RuntimeError(
                    f"{job.name}, {variant}: the L2 error of {name} is {error:.3g}, "
                    f"expected at most {max_error:.3g}."
                )


def time_job(job: Job, budget: Budget) -> JobTiming:
    variants = [variant for variant in job.runners if variant != BASELINE]
    timings = time_paired([job.runners[variant] for variant in (BASELINE, *variants)], budget)
    speedups = [1 / ratio for ratio in timings.ratios[1:]]
    return JobTiming(job.name, timings.seconds[0], dict(zip(variants, speedups, strict=True)))


def format_timings(title: str, timings: list[JobTiming]) -> str:
    speedups_by_variant: dict[str, list[float]] = {}
    for timing in timings:
        for variant, speedup in timing.speedups.items():
            speedups_by_variant.setdefault(variant, []).append(speedup)
    rows = []
    for name, baseline_seconds, speedups in timings:
        cells = [markdown.format_ratio(speedups.get(variant)) for variant in speedups_by_variant]
        rows.append([name, f"{1e3 * baseline_seconds:,.1f}", *cells])
    means = map(geometric_mean, speedups_by_variant.values())
    rows.append(["Geometric mean", "", *map(markdown.format_ratio, means)])
    return markdown.format_table([title, "Baseline, ms", *speedups_by_variant], rows)


def run_suite(suite: str, substrings: list[str], budget: Budget) -> None:
    print(f"\n### {suite}, on {machine.get_cpu_model()}")
    os.environ["KERAS_BACKEND"] = suite.removeprefix("keras-")
    timings_by_mode: dict[str, list[JobTiming]] = {"training": [], "inference": []}
    for job in import_module(f"benchmarks.programs.{SUITE_MODULES[suite]}").generate_jobs():
        if command_line.matches_filter(job.name, substrings):
            verify_results(job)
            timings_by_mode[job.mode].append(time_job(job, budget))
    for mode, timings in timings_by_mode.items():
        if timings:
            print(f"\n{format_timings(f'{suite}, {mode}', timings)}", flush=True)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suites", nargs="+", choices=SUITE_MODULES, default=list(SUITE_MODULES))
    command_line.add_filter_option(parser, "gru or deepar")
    command_line.add_budget_options(parser, Budget(min_round_count=5, min_seconds=3.0))


def run_benchmark(options: argparse.Namespace) -> None:
    if len(options.suites) == 1:
        run_suite(options.suites[0], options.cases, command_line.get_budget(options))
        return
    command = [sys.executable, "-m", "benchmarks", "programs", "--cases", *options.cases]
    command += [f"--rounds={options.rounds}", f"--seconds={options.seconds}"]
    for suite in options.suites:  # A process can load only one Keras backend.
        subprocess.run([*command, "--suites", suite], check=True)
