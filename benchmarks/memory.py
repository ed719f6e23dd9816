"""Measures the peak memory of one training step, in a new process. It requires Linux."""

import subprocess
import sys
from typing import Literal

from benchmarks.cases import Case

PROGRAM_TEMPLATE = """
import numpy as np
import torch
import fastlstm

def read_peak_kilobytes():
    return int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])

def train_fastlstm(x, dy):
    y, _, tape = layer.forward(x)
    return y, layer.backward(tape, dy)

def train_pytorch(x, dy):
    module(torch.from_numpy(x).requires_grad_())[0].backward(torch.from_numpy(dy))

layer = fastlstm.LSTM({case.input_size}, {case.hidden_size}, precision={precision!r})
module = torch.nn.LSTM({case.input_size}, {case.hidden_size})
x = np.ones(({case.step_count}, {case.batch_size}, {case.input_size}), np.float32)
dy = np.ones(({case.step_count}, {case.batch_size}, {case.hidden_size}), np.float32)
train_{library}(x[:2], dy[:2])
initial_peak = read_peak_kilobytes()
train_{library}(x, dy)
print((read_peak_kilobytes() - initial_peak) / 1024)
"""


def measure_peak_megabytes(
    library: Literal["fastlstm", "pytorch"], case: Case, precision: str | None = None
) -> float:
    program = PROGRAM_TEMPLATE.format(library=library, case=case, precision=precision)
    return float(subprocess.check_output([sys.executable, "-c", program]))
