"""Times fastlstm against the installed peers, and prints Markdown tables.

Unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE for this command, because they slow down NumPy.
"""

import argparse
from pathlib import Path

import fastlstm
from benchmarks import command_line, machine, markdown
from benchmarks.backends import BACKENDS, FASTLSTM, Backend
from benchmarks.cases import CASES, MODES, format_mode, generate_random_cases, get_real_data_cases
from benchmarks.peer_tables import (
    Comparison,
    compare_backends,
    format_comparisons,
    format_geometric_means,
)
from benchmarks.timing import Budget


def parse_chart_path(text: str) -> Path:
    if Path(text).suffix not in (".svg", ".png"):
        raise argparse.ArgumentTypeError(f"the path is {text!r}, expected the suffix .svg or .png")
    return Path(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    installed = [backend.name for backend in BACKENDS if backend.is_installed()]
    command_line.add_filter_option(parser, "medium, lstm or fresh")
    parser.add_argument("--mode", choices=MODES, help="default: all")
    command_line.add_random_case_options(parser)
    parser.add_argument(
        "--backends",
        nargs="+",
        choices=installed,
        default=installed,
        help="default: all",
    )
    command_line.add_budget_options(parser, Budget(min_round_count=5, min_seconds=2.0))
    parser.add_argument(
        "--chart", type=parse_chart_path, metavar="PATH", help="plot the ratios to an .svg or .png"
    )


def print_header(machine_description: str, backends: list[Backend], peak_gflops: float) -> None:
    peers = [f"{peer.title} {peer.get_version()}" for peer in backends if peer != FASTLSTM]
    print(f"- Machine: {machine_description}")
    print(f"- FMA peak: {peak_gflops:.0f} GFLOP/s in float32")
    print(f"- Peers: {', '.join(peers) or 'none'}")
    print("- Median microseconds per call, with each peer's best thread count in brackets")


def run_benchmark(options: argparse.Namespace) -> None:
    backends = [backend for backend in BACKENDS if backend.name in options.backends]
    budget = command_line.get_budget(options)
    fixed_cases = command_line.filter_cases([*CASES, *get_real_data_cases()], options.cases)
    random_cases = generate_random_cases(options.fresh, options.seed)
    random_cases = command_line.filter_cases(random_cases, options.cases)
    if not fixed_cases and not random_cases:
        raise command_line.make_no_match_error(options.cases)

    peak_gflops = machine.measure_peak_gflops()
    machine_description = machine.describe_machine(fastlstm.get_num_threads())
    print_header(machine_description, backends, peak_gflops)

    chart_rows: list[Comparison] = []
    for mode in [options.mode] if options.mode else MODES:
        mode_backends = [backend for backend in backends if mode in backend.modes]
        heading = format_mode(mode).capitalize()
        if mode_backends and fixed_cases:
            rows = [compare_backends(case, mode, mode_backends, budget) for case in fixed_cases]
            table = format_comparisons(rows, peak_gflops)
            markdown.print_section(heading, table, format_geometric_means(rows))
            chart_rows += [row for row in rows if row.case in CASES]
        if mode_backends and random_cases:
            rows = [compare_backends(case, mode, mode_backends, budget) for case in random_cases]
            rows.sort(key=lambda row: row.speedup or 0)
            title = f"{heading} on fresh shapes, worst first (seed {options.seed})"
            markdown.print_section(title, format_comparisons(rows, peak_gflops))

    if options.chart:
        from benchmarks import chart  # Only this option requires matplotlib.

        caption = f"Times faster than the peers. {machine_description}."
        chart.save_chart(chart_rows, caption, options.chart)
