"""The unit of timing, and the networks that the Keras and Flax suites both build."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.problem import Array
from benchmarks.timing import Results, Runner, SettingsFactory

PRECISIONS: dict[str, Literal["int16"] | None] = {"float32": None, "int16": "int16"}
BASELINE = "baseline"  # The variant without fastlstm


class Job(NamedTuple):
    name: str
    mode: Literal["training", "inference"]
    runners: dict[str, Runner]  # By variant, including BASELINE


def create_runner(
    call: Callable[[], object], apply_settings: SettingsFactory = nullcontext
) -> Runner:
    """The return value of `call` is verified against the baseline's, unless it is None."""

    def compute_results() -> Results:
        y = call()
        return {} if y is None else {"y": np.asarray(y)}

    return Runner(call, compute_results, apply_settings=apply_settings)


class Network(NamedTuple):
    """One recurrent layer, followed by a dense layer that maps its last output to a scalar."""

    cell: str
    batch_size: int
    step_count: int
    input_size: int
    hidden_size: int
    bidirectional: bool = False

    @property
    def name(self) -> str:
        cell = f"Bidirectional {self.cell}" if self.bidirectional else self.cell
        return f"{cell} {self.batch_size}, {self.step_count}, {self.input_size}, {self.hidden_size}"

    def make_batch(self) -> tuple[Array, Array]:
        """Returns the inputs and the targets."""
        shape = (self.batch_size, self.step_count, self.input_size)
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        return x, x[:, -1, :1].copy()


NETWORKS = [
    Network("LSTM", 32, 60, 8, 64),
    Network("LSTM", 32, 200, 128, 64, bidirectional=True),
    Network("LSTM", 64, 50, 128, 256),
    Network("GRU", 64, 50, 32, 128),
]
