"""Memory use is constant over many steps, with or without a backward pass."""

import gc
import tracemalloc

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastlstm.torch
from tests.support.resident_memory import assert_memory_is_flat


@pytest.mark.parametrize("calls_backward", [False, True])
def test_memory_is_constant_with_enable(calls_backward):
    lstm = nn.LSTM(8, 32)
    x = torch.randn(20, 16, 8)

    def run_step():
        y = lstm(x)[0]
        if calls_backward:
            y.sum().backward()

    with fastlstm.torch.enable():
        assert_memory_is_flat(run_step)


@pytest.mark.parametrize("input_format", ["packed under enable", "packed", "mask"])
def test_retained_losses_do_not_retain_inputs(input_format):
    lstm = nn.LSTM(4, 2)
    losses = []
    step_count = 2000
    batch_size = 64
    if input_format != "packed under enable":
        fastlstm.torch.accelerate(lstm)

    def run_iterations(iteration_count):
        for _ in range(iteration_count):
            x = torch.ones(step_count, batch_size, 4)
            mask = torch.ones(step_count, batch_size).bool()
            if input_format == "mask":
                y = lstm(x, mask=mask, reset=~mask)[0]
            else:
                y = lstm(pack_padded_sequence(x, [step_count] * batch_size))[0].data
            losses.append(y.sum())
            losses[-1].backward()

    with fastlstm.torch.enable():
        run_iterations(1)
        tracemalloc.start()  # It traces the masks, which are NumPy arrays.
        run_iterations(1)
        arrays_before = tracemalloc.get_traced_memory()[0]
        tensors_before = count_tensors()
        run_iterations(4)
        array_bytes = tracemalloc.get_traced_memory()[0] - arrays_before
        tracemalloc.stop()
    assert array_bytes < step_count * batch_size
    assert count_tensors() - tensors_before == 4  # One per retained loss


def count_tensors():
    gc.collect()
    return sum(type(item) is torch.Tensor for item in gc.get_objects())
