"""The comparison of fastlstm with its peers on one case, and the table of such comparisons."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks import markdown
from benchmarks.backends import FASTLSTM, PYTORCH, Backend, create_verified_runners
from benchmarks.cases import CASES, SINGLE_LAYER_CASES, TRAINING_MODES, Case, Mode
from benchmarks.problem import make_problem
from benchmarks.timing import Budget, time_paired

BASELINE_TITLES: dict[Mode, str] = {
    "inference": "best peer",
    "training": PYTORCH.title,
    "int16_training": PYTORCH.title,
    "int8_training": PYTORCH.title,
    "int16": "16 or 32 bits",
    "int8": "any precision",
}


@dataclass(frozen=True)
class Comparison:
    case: Case
    mode: Mode
    seconds: dict[Backend, float]
    thread_counts: dict[Backend, int | None]
    speedup: float | None  # Of fastlstm over the mode's baseline; None unless both were timed


def compare_backends(
    case: Case, mode: Mode, backends: Sequence[Backend], budget: Budget
) -> Comparison:
    """If `backends` contains FASTLSTM, it must be first, as the reference of the paired ratios."""
    runners = create_verified_runners(backends, make_problem(case), mode)
    timings = time_paired(runners, budget)
    baseline_ratios = [
        ratio
        for backend, ratio in zip(backends[1:], timings.ratios[1:], strict=True)
        if backend == PYTORCH or mode not in TRAINING_MODES
    ]
    return Comparison(
        case,
        mode,
        dict(zip(backends, timings.seconds, strict=True)),
        dict(zip(backends, (runner.thread_count for runner in runners), strict=True)),
        min(baseline_ratios, default=None) if backends[0] == FASTLSTM else None,
    )


def format_comparisons(comparisons: Sequence[Comparison], peak_gflops: float) -> str:
    """Returns a table with one row per comparison. All comparisons must have the same mode."""
    first = comparisons[0]
    titles = [backend.title for backend in first.seconds]
    header = ["Case", "B, T, I, H", *titles, f"Against {BASELINE_TITLES[first.mode]}", "Of peak"]
    rows = [_format_row(comparison, peak_gflops) for comparison in comparisons]
    return markdown.format_table(header, rows)


def format_geometric_means(comparisons: Sequence[Comparison]) -> str:
    """Returns one line per set of fixed cases, with the number of its cases that were timed."""
    speedups = {row.case: row.speedup for row in comparisons if row.speedup is not None}
    lines = []
    for title, cases in (("all cases", CASES), ("the plain one-layer LSTMs", SINGLE_LAYER_CASES)):
        if values := [speedups[case] for case in cases if case in speedups]:
            mean = markdown.format_ratio(geometric_mean(values))
            lines.append(f"- Geometric mean, {title} ({len(values)} of {len(cases)}): **{mean}**")
    return "\n".join(lines)


def _format_row(comparison: Comparison, peak_gflops: float) -> list[str]:
    case = comparison.case
    row = [case.name, case.shape]
    for backend, seconds in comparison.seconds.items():
        thread_count = None if backend == FASTLSTM else comparison.thread_counts[backend]
        row.append(markdown.format_microseconds(seconds, thread_count))
    peak_fraction = ""
    if FASTLSTM in comparison.seconds:
        gflops = case.count_flop(comparison.mode) / comparison.seconds[FASTLSTM] / 1e9
        peak_fraction = f"{gflops / peak_gflops:.0%}"
    return [*row, markdown.format_ratio(comparison.speedup), peak_fraction]
