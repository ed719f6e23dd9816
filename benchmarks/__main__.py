"""Dispatches `python -m benchmarks [SUBCOMMAND] [options]`.

A subcommand is a module with `add_options(parser)` and `run_benchmark(options)`. Only the selected
module is imported, so each subcommand requires only its own packages.
"""

import argparse
import sys
from importlib import import_module
from typing import NamedTuple


class Subcommand(NamedTuple):
    module_name: str
    summary: str


DEFAULT_SUBCOMMAND = "peers"
SUBCOMMANDS = {
    "peers": Subcommand("peers", "layers against the installed peers (the default)"),
    "compare": Subcommand("compare.command", "this build against another build"),
    "torch": Subcommand("torch_api", "fastlstm.torch against torch.nn"),
    "programs": Subcommand("programs.command", "whole PyTorch, Keras and Flax programs"),
    "options": Subcommand("options", "input formats, cell options, streams and scaling"),
    "accuracy": Subcommand("accuracy", "the error of each precision on real models"),
    "epochs": Subcommand("epochs.command", "quality and speed of the models on real data"),
    "learning": Subcommand("learning", "scores after training in float32 and in int8"),
    "short-series": Subcommand("short_series", "Forecaster against Holt-Winters"),
    "python-threads": Subcommand("python_threads", "throughput of concurrent Python threads"),
    "contention": Subcommand("contention", "default threads while other processes use the cores"),
    "edge-cases": Subcommand("edge_cases", "thread oversubscription and subnormal numbers"),
    "arm-tiles": Subcommand("arm_tiles", "static analysis of the microkernels of an Arm build"),
}


def format_subcommands() -> str:
    lines = [f"  {name:16}{subcommand.summary}" for name, subcommand in SUBCOMMANDS.items()]
    return "\n".join(["subcommands:", *lines])


def main() -> None:
    arguments = sys.argv[1:]
    has_subcommand = bool(arguments) and not arguments[0].startswith("-")
    name = arguments.pop(0) if has_subcommand else DEFAULT_SUBCOMMAND
    if name not in SUBCOMMANDS:
        raise SystemExit(
            f"The subcommand is {name!r}, expected one of these {format_subcommands()}"
        )
    module = import_module(f"benchmarks.{SUBCOMMANDS[name].module_name}")
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks {name if has_subcommand else '[SUBCOMMAND]'}",
        description=module.__doc__,
        epilog=None if has_subcommand else format_subcommands(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.add_options(parser)
    module.run_benchmark(parser.parse_args(arguments))


if __name__ == "__main__":
    main()
