"""Checks the microkernels of an Arm build for register spills, and estimates their throughput.

The estimates are from llvm-mca and assume that all data is in L1. They are not measurements.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import markdown

MICROKERNEL_NAME = "gemm_microkernel"
# The groups are the template arguments: the Math policy, the row count and the vector count.
MICROKERNEL_PATTERN = re.compile(
    MICROKERNEL_NAME + r"<fastlstm::\w+::([\w<>]+), (\d), (\d), false>"
)
PRECISION_BY_POLICY = {
    "FloatingPoint<float>": "float32",
    "FloatingPoint<double>": "float64",
    "Int8": "int8",
}
STACK_ACCESS_PATTERN = re.compile(r"\[(sp|x29)\b")
# Vector multiplications issued per cycle, according to Arm's software optimization guides
MULTIPLICATIONS_PER_CYCLE = {"neoverse-n1": 2, "neoverse-v1": 4, "neoverse-v2": 4}
REPORTED_TILE_SHAPES = [(6, 4), (4, 4), (1, 8)]
MCA_ITERATION_COUNT = 1000


class Microkernel(NamedTuple):
    precision: str
    tile_shape: tuple[int, int]  # The row count and the vector count
    inner_loop: list[str]


def _run_command(*command: str, stdin: str = "") -> str:
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True).stdout


def _count_multiplications(loop: list[str]) -> int:
    return sum(instruction.startswith(("fmla", "sdot")) for instruction in loop)


def _find_inner_loop(disassembly: str) -> list[str]:
    """Returns the shortest loop that multiplies, without its branch, whose target is an address."""
    lines = re.findall(r"^ *([0-9a-f]+):\s+(.*)", disassembly, re.M)
    addresses = [int(address, 16) for address, _ in lines]
    instructions = [instruction for _, instruction in lines]
    loops = []
    for end, instruction in enumerate(instructions):
        branch = re.match(r"(?:b\.\w+|cbn?z)\s.*?0x([0-9a-f]+)", instruction)
        if branch and (target := int(branch[1], 16)) in addresses[:end]:
            loops.append(instructions[addresses.index(target) : end])
    return min(filter(_count_multiplications, loops), key=len)


def read_microkernels(build_directory: Path, objdump: str) -> Iterator[Microkernel]:
    flags = ["--disassemble", "--demangle", "--no-show-raw-insn", "--mattr=+dotprod"]
    for path in sorted(build_directory.glob("CMakeFiles/kernels_*.dir/**/*.o")):
        for disassembly in _run_command(objdump, *flags, str(path)).split("\n\n"):
            if match := MICROKERNEL_PATTERN.search(disassembly.partition("\n")[0]):
                precision = PRECISION_BY_POLICY[match[1]]
                tile_shape = (int(match[2]), int(match[3]))
                yield Microkernel(precision, tile_shape, _find_inner_loop(disassembly))


def estimate_peak_fraction(loop: list[str], cpu: str, mca: str) -> float:
    flags = [
        "-mtriple=aarch64",
        f"-mcpu={cpu}",
        f"-iterations={MCA_ITERATION_COUNT}",
        "-instruction-info=false",
    ]
    report = _run_command(mca, *flags, stdin="\n".join(loop))
    cycles_per_iteration = int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / MCA_ITERATION_COUNT
    return _count_multiplications(loop) / MULTIPLICATIONS_PER_CYCLE[cpu] / cycles_per_iteration


def format_estimates(microkernels: list[Microkernel], mca: str) -> str:
    cpus = list(MULTIPLICATIONS_PER_CYCLE)
    rows = []
    for precision, (row_count, vector_count), loop in sorted(microkernels):
        if (row_count, vector_count) in REPORTED_TILE_SHAPES and precision != "float64":
            fractions = [f"{estimate_peak_fraction(loop, cpu, mca):.0%}" for cpu in cpus]
            rows.append([f"{precision}, {row_count} × {vector_count}", *fractions])
    return markdown.format_table(["Estimated fraction of the peak", *cpus], rows)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("build_directory", type=Path, help="CMake's build directory")
    parser.add_argument("--objdump", default="llvm-objdump")
    parser.add_argument("--mca", default="llvm-mca")


def run_benchmark(options: argparse.Namespace) -> None:
    microkernels = list(read_microkernels(options.build_directory, options.objdump))
    precisions = sorted({microkernel.precision for microkernel in microkernels})
    expected_precisions = sorted(PRECISION_BY_POLICY.values())
    if precisions != expected_precisions:
        raise SystemExit(
            f"{options.build_directory} has {MICROKERNEL_NAME} for {precisions}, "
            f"expected {expected_precisions}."
        )
    print(format_estimates(microkernels, options.mca))
    spilling = [
        (precision, tile_shape)
        for precision, tile_shape, loop in microkernels
        if STACK_ACCESS_PATTERN.search(" ".join(loop))
    ]
    if spilling:
        raise SystemExit(f"These microkernels access the stack in their inner loop: {spilling}")
    print(f"None of the {len(microkernels)} microkernels spills registers.")
