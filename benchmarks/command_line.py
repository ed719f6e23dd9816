"""Command-line options and environment variables that several subcommands read."""

import argparse
import os
import random
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.timing import Budget


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"the value is {text!r}, expected an integer >= 1")
    return int(text)


def add_budget_options(parser: argparse.ArgumentParser, default: Budget) -> None:
    parser.add_argument(
        "--rounds",
        type=parse_positive_integer,
        default=default.min_round_count,
        help="minimum number of A, B, B, A rounds per case (default: %(default)s)",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=default.min_seconds,
        help="minimum timing duration per case (default: %(default)s)",
    )


def get_budget(options: argparse.Namespace) -> Budget:
    return Budget(options.rounds, options.seconds)


def add_filter_option(parser: argparse.ArgumentParser, examples: str) -> None:
    parser.add_argument(
        "--cases",
        nargs="+",
        default=[""],
        metavar="SUBSTRING",
        help=f"run only the cases whose name contains one of these, such as {examples}",
    )


def matches_filter(name: str, substrings: Sequence[str]) -> bool:
    return any(substring.lower() in name.lower() for substring in substrings)


def filter_cases(cases: Sequence[Case], substrings: Sequence[str]) -> list[Case]:
    return [case for case in cases if matches_filter(f"{case.name} {case.cell}", substrings)]


def make_no_match_error(substrings: Sequence[str]) -> SystemExit:
    return SystemExit(f"--cases is {list(substrings)}, expected a substring of a case's name.")


def add_random_case_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fresh", type=int, default=4, metavar="N", help="number of random shapes (default: 4)"
    )
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10**6), help="seed of the random shapes"
    )


def get_test_data_directory() -> Path:
    directory = os.environ.get("FASTLSTM_TEST_DATA")
    if not directory:
        raise SystemExit("FASTLSTM_TEST_DATA is unset, expected the directory of the test data.")
    return Path(directory)
