"""The calls that `compare` times."""

from typing import Literal, NamedTuple

from benchmarks.cases import (
    CASES,
    CELL_CASES,
    INFERENCE_MODES,
    MODES,
    STREAM_CASES,
    Case,
    Mode,
    format_mode,
    get_real_data_cases,
)

# "modules" is the classes of fastlstm.torch, and "enable" is torch.nn under enable().
type Interface = Literal["numpy", "stream", "modules", "enable"]

TORCH_INTERFACES: tuple[Interface, ...] = ("modules", "enable")
TORCH_MODES: tuple[Mode, ...] = ("inference", "training")
# The call overhead dominates a step of this size.
SMALL_STREAM_CASE = Case("1 of 1", "LSTM", 1, 1, 8, 32, stream_batch_size=1)


class Workload(NamedTuple):
    interface: Interface
    mode: Mode
    case: Case

    @property
    def name(self) -> str:
        return f"{self.interface} {format_mode(self.mode)}: {self.case.name} ({self.case.shape})"


def list_workloads(*, include_torch: bool) -> list[Workload]:
    """The PyTorch workloads are last, because importing torch changes fastlstm's thread pool."""
    workloads = [
        Workload("numpy", mode, case) for case in (*CASES, *get_real_data_cases()) for mode in MODES
    ]
    workloads += [
        Workload("stream", mode, case)
        for case in (SMALL_STREAM_CASE, *STREAM_CASES)
        for mode in INFERENCE_MODES
    ]
    if include_torch:
        workloads += [
            Workload(interface, mode, case)
            for case in (*CASES, *CELL_CASES)
            for interface in TORCH_INTERFACES
            for mode in TORCH_MODES
        ]
    return workloads
