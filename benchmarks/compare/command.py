"""Times this build of fastlstm against a baseline build, in pairs.

Each build runs in its own process, and the two alternate in the order A, B, B, A. A ratio is this
build's time divided by the baseline's, so 1.030 means 3% slower.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks import command_line, markdown
from benchmarks.cases import format_mode
from benchmarks.compare.worker_process import WorkerProcess, start_worker
from benchmarks.compare.workloads import Workload, list_workloads
from benchmarks.timing import Budget, time_paired
from benchmarks.verification import TOLERANCES, assert_results_close


class Workers(NamedTuple):
    baseline: WorkerProcess
    current: WorkerProcess


def parse_import_path(text: str) -> list[Path]:
    return [Path(directory).resolve() for directory in text.split(os.pathsep)]


def parse_cpu(text: str) -> int:
    if sys.platform != "linux":
        raise argparse.ArgumentTypeError(f"the platform is {sys.platform}, expected linux")
    cpus = sorted(os.sched_getaffinity(0))
    if not text.isdecimal() or int(text) not in cpus:
        raise argparse.ArgumentTypeError(f"the CPU is {text!r}, expected one of {cpus}")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "baseline",
        type=parse_import_path,
        help="the directories that contain the baseline's fastlstm and _fastlstm, as in PYTHONPATH",
    )
    command_line.add_filter_option(parser, "medium, 'stream int8' or 'enable training'")
    command_line.add_budget_options(parser, Budget(min_round_count=3, min_seconds=1.0))
    parser.add_argument(
        "--torch", action="store_true", help="also time the layers and cells of fastlstm.torch"
    )
    parser.add_argument(
        "--pin", type=parse_cpu, metavar="CPU", help="use one thread, pinned to this CPU"
    )
    parser.add_argument(
        "--max-ratio",
        type=float,
        default=1.03,
        help="list the cases whose ratio exceeds this (default: %(default)s)",
    )
    parser.add_argument(
        "--retries",
        type=int,
        default=0,
        help="time those cases this many more times in new processes, and take the median",
    )
    parser.add_argument("--list", action="store_true", help="print the cases' names and exit")


@contextmanager
def start_workers(baseline_path: Sequence[Path], cpu: int | None) -> Iterator[Workers]:
    current_path = [Path(directory).resolve() for directory in sys.path]
    with start_worker(baseline_path, cpu) as baseline, start_worker(current_path, cpu) as current:
        # Without this check, an incomplete path would silently select an installed fastlstm.
        for name, path in baseline.get_module_paths().items():
            import_directory = path.parents[1] if path.stem == "__init__" else path.parent
            if import_directory not in baseline_path:
                raise SystemExit(
                    f"The baseline's {name} is {path}, "
                    f"expected it in one of {list(map(str, baseline_path))}."
                )
        yield Workers(baseline, current)


def print_header(workers: Workers) -> None:
    for title, worker in (("Baseline", workers.baseline), ("This build", workers.current)):
        paths = ", ".join(map(str, worker.get_module_paths().values()))
        print(f"- {title}: {paths}; {worker.describe_machine()}")


def time_workloads(
    workers: Workers, workloads: Sequence[Workload], budget: Budget
) -> dict[Workload, float]:
    """Returns each workload's ratio, and prints it as soon as it is measured."""
    print(f"\n{'Ratio':>6}{'Baseline, µs':>14}{'This build, µs':>16}  Case")
    ratios = {}
    for workload in workloads:
        expected = workers.baseline.load_workload(workload)
        actual = workers.current.load_workload(workload)
        assert_results_close(actual, expected, TOLERANCES[workload.mode], workload.name)
        timings = time_paired(workers, budget)
        ratio = timings.ratios[1]
        baseline_time, current_time = map(markdown.format_microseconds, timings.seconds)
        print(f"{ratio:6.3f}{baseline_time:>14}{current_time:>16}  {workload.name}", flush=True)
        ratios[workload] = ratio
    return ratios


def format_summary(ratios: dict[Workload, float]) -> str:
    groups: dict[str, list[Workload]] = {}
    for workload in ratios:
        groups.setdefault(f"{workload.interface} {format_mode(workload.mode)}", []).append(workload)
    groups["All"] = list(ratios)
    rows = []
    for title, workloads in groups.items():
        mean = geometric_mean(ratios[workload] for workload in workloads)
        worst = max(workloads, key=ratios.__getitem__)
        case_name = worst.name if title == "All" else f"{worst.case.name} ({worst.case.shape})"
        rows.append([title, str(len(workloads)), f"{mean:.3f}", f"{ratios[worst]:.3f}", case_name])
    return markdown.format_table(["Group", "Cases", "Geometric mean", "Worst", "Worst case"], rows)


def format_regressions(ratios: dict[Workload, float], max_ratio: float) -> str:
    worst_first = sorted(ratios.items(), key=lambda item: item[1], reverse=True)
    lines = [
        f"- {ratio:.3f} {workload.name}" for workload, ratio in worst_first if ratio > max_ratio
    ]
    return "\n".join([f"{len(lines)} of {len(ratios)} ratios exceed {max_ratio}.", *lines])


def run_benchmark(options: argparse.Namespace) -> None:
    workloads = [
        workload
        for workload in list_workloads(include_torch=options.torch)
        if command_line.matches_filter(workload.name, options.cases)
    ]
    if not workloads:
        raise command_line.make_no_match_error(options.cases)
    if options.list:
        print(*(workload.name for workload in workloads), sep="\n")
        return

    budget = command_line.get_budget(options)
    with start_workers(options.baseline, options.pin) as workers:
        print_header(workers)
        ratios = time_workloads(workers, workloads, budget)

    # A process's memory layout can bias all of its samples, so each retry starts new processes.
    attempts = {
        workload: [ratio] for workload, ratio in ratios.items() if ratio > options.max_ratio
    }
    for _ in range(options.retries if attempts else 0):
        with start_workers(options.baseline, options.pin) as workers:
            for workload, ratio in time_workloads(workers, list(attempts), budget).items():
                attempts[workload].append(ratio)
    ratios |= {workload: median(values) for workload, values in attempts.items()}
    markdown.print_section(
        "Summary", format_summary(ratios), format_regressions(ratios, options.max_ratio)
    )
