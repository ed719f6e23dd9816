"""The benchmark shapes and their FLOP counts."""

import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Cell = Literal["LSTM", "GRU", "RNN"]
type Mode = Literal["inference", "training", "int16_training", "int8_training", "int16", "int8"]

TRAINING_PRECISIONS: dict[Mode, Literal["int16", "int8"] | None] = {
    "training": None,
    "int16_training": "int16",
    "int8_training": "int8",
}
TRAINING_MODES = tuple(TRAINING_PRECISIONS)
MODES: tuple[Mode, ...] = ("inference", *TRAINING_MODES, "int16", "int8")
INFERENCE_MODES: tuple[Mode, ...] = ("inference", "int16", "int8")
GATE_COUNTS: dict[Cell, int] = {"LSTM": 4, "GRU": 3, "RNN": 1}
# A training step of 20 ms at 100 GFLOP/s, which bounds the run time of many random cases.
MAX_RANDOM_CASE_FLOP = 2e9


def format_mode(mode: Mode) -> str:
    return mode.replace("_", " ")


@dataclass(frozen=True)
class Case:
    """One shape. With `step_count` 1, the call takes an initial state and returns the final one."""

    name: str
    cell: Cell
    batch_size: int
    step_count: int
    input_size: int
    hidden_size: int
    layer_count: int = 1
    bidirectional: bool = False
    length_range: tuple[int, int] | None = None
    data_path: Path | None = None  # An .npz file of weights and x. If None, both are random.
    stream_batch_size: int | None = None  # A stream's rows, of which `batch_size` are active

    @property
    def direction_count(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def shape(self) -> str:
        return f"{self.batch_size}, {self.step_count}, {self.input_size}, {self.hidden_size}"

    def make_lengths(self) -> NDArray[np.int64] | None:
        """Returns shuffled sequence lengths that are evenly spaced over `length_range`, if set."""
        if self.length_range is None:
            return None
        lengths = np.linspace(*self.length_range, self.batch_size).round().astype(np.int64)
        return np.random.default_rng(0).permutation(lengths)

    def count_flop(self, mode: Mode) -> int:
        """Returns 2·G·H·(I+H) per token, layer and direction, or three times that in training."""
        lengths = self.make_lengths()
        token_count = self.batch_size * self.step_count if lengths is None else int(lengths.sum())
        output_size = self.direction_count * self.hidden_size
        input_sizes = [self.input_size] + [output_size] * (self.layer_count - 1)
        gate_size = GATE_COUNTS[self.cell] * self.hidden_size
        flop_per_token = sum(2 * gate_size * (size + self.hidden_size) for size in input_sizes)
        forward_flop = token_count * self.direction_count * flop_per_token
        return 3 * forward_flop if mode in TRAINING_MODES else forward_flop


# One LSTM layer, one direction, no padding.
SINGLE_LAYER_CASES = (
    Case("Worked example", "LSTM", 64, 20, 200, 128),
    Case("Voice activity, one step", "LSTM", 1, 1, 128, 128),
    Case("Keyword spotting", "LSTM", 1, 100, 40, 64),
    Case("Audio effect", "LSTM", 1, 2048, 1, 32),
    Case("Speaker encoder, one layer", "LSTM", 1, 160, 40, 256),
    Case("Small batch", "LSTM", 8, 100, 64, 64),
    Case("Sensor classifier", "LSTM", 32, 100, 8, 32),
    Case("Medium", "LSTM", 32, 50, 256, 256),
    Case("Hydrology", "LSTM", 256, 365, 32, 128),
    Case("Word model", "LSTM", 20, 35, 650, 650),
    Case("Large, one sequence", "LSTM", 1, 50, 1024, 1024),
)
CASES = (
    *SINGLE_LAYER_CASES,
    Case("Speaker encoder, 3 layers", "LSTM", 1, 160, 40, 256, layer_count=3),
    Case(
        "Tagger, bidirectional, lengths 4 to 60",
        "LSTM",
        32,
        60,
        128,
        128,
        bidirectional=True,
        length_range=(4, 60),
    ),
    Case(
        "Text line, bidirectional, 2 layers",
        "LSTM",
        1,
        80,
        512,
        256,
        layer_count=2,
        bidirectional=True,
    ),
    Case("GRU", "GRU", 32, 100, 64, 128),
    Case("GRU, one step", "GRU", 1, 1, 256, 256),
    Case("RNN", "RNN", 32, 100, 64, 128),
)
STREAM_CASES = tuple(
    Case(
        f"{active_count} of {row_count}",
        "LSTM",
        active_count,
        1,
        128,
        128,
        stream_batch_size=row_count,
    )
    for active_count, row_count in [(1, 1), (20, 200), (200, 200)]
)
CELL_CASES = tuple(
    Case(f"{cell}Cell", cell, batch_size, 1, input_size, hidden_size)
    for cell in GATE_COUNTS
    for batch_size, input_size, hidden_size in [
        (1, 8, 16),
        (1, 128, 128),
        (16, 64, 64),
        (64, 200, 128),
        (256, 256, 256),
        (20, 650, 650),
        (1, 1024, 1024),
    ]
)


def get_real_data_cases() -> list[Case]:
    """Returns the cases with trained weights and real input, or none without FASTLSTM_TEST_DATA."""
    directory = os.environ.get("FASTLSTM_TEST_DATA")
    if not directory:
        return []
    data_path = Path(directory, "data", "silero_vad_case.npz")
    return [Case("Silero VAD, real weights", "LSTM", 1, 1875, 128, 128, data_path=data_path)]


def generate_random_cases(count: int, seed: int) -> list[Case]:
    """Returns unaligned shapes, which detect slow paths that the fixed cases do not reach."""
    rng = random.Random(seed)
    cells: list[Cell] = ["LSTM", "LSTM", "LSTM", "GRU", "RNN"]
    cases: list[Case] = []
    while len(cases) < count:
        cell = rng.choice(cells)
        case = Case(
            f"Fresh {cell} {len(cases) + 1}",
            cell,
            batch_size=rng.choice([1, 3, 5, 7, 9, 13, 17, 25, 33, 47, 65, 99]),
            step_count=rng.randint(5, 150),
            input_size=rng.randint(1, 300),
            hidden_size=rng.choice([20, 50, 75, 100, 150, 200, 300, 500]),
        )
        if case.count_flop("training") <= MAX_RANDOM_CASE_FLOP:
            cases.append(case)
    return cases
