"""The engine shares PyTorch's thread count and OpenMP thread pool."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fastlstm.torch
from tests.support.platforms import get_python_output
from tests.support.torch_modules import assert_tensors_equal, compute_results


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's /proc")
@pytest.mark.parametrize("imports", ["torch, fastlstm.torch", "fastlstm, fastlstm.torch, torch"])
def test_engine_uses_pytorch_thread_count_and_pool(imports):
    output = get_python_output(f"""
        import {imports}
        import _fastlstm, os, threading

        _fastlstm.set_core_count_override(8)
        lstm = fastlstm.torch.LSTM(16, 16)
        x = torch.zeros(3, 64, 16)

        def print_thread_count():
            lstm(x)
            print(fastlstm.get_num_threads())

        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            print_thread_count()
            thread = threading.Thread(target=print_thread_count)
            thread.start()
            thread.join()

        torch.ones(1 << 22, requires_grad=True).exp().sum().backward()
        before = set(os.listdir("/proc/self/task"))
        lstm(x)[0].sum().backward()
        print(len(set(os.listdir("/proc/self/task")) - before), torch.get_num_threads())
        libraries = {{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}}
        print(len(libraries) <= 1, bool((torch.full((1 << 20,), 1e-40) * 2).all()))
    """)
    assert output.split() == ["1", "1", "3", "3", "0", "3", "True", "True"]


def test_engine_follows_pytorch_thread_count_and_restores_denormal_mode():
    output = get_python_output("""
        import torch, _fastlstm, fastlstm.torch

        _fastlstm.set_core_count_override(8)
        lstm = fastlstm.torch.LSTM(16, 16)
        for thread_count in (1, 2, 1):
            torch.set_num_threads(thread_count)
            lstm(torch.zeros(3, 64, 16))
            print(fastlstm.info()["last_call"]["threads"])

        torch.set_num_threads(2)
        lstm(torch.ones(3, 64, 16))[0].sum().backward()
        print(bool((torch.full((1 << 20,), 2.0**-126) / 4).view(torch.int32).all()))
    """)
    *thread_counts, keeps_denormals = output.split()
    assert thread_counts == ["1", "2", "1"]
    assert keeps_denormals == "True"


def test_python_threads_can_share_module():
    lstm = fastlstm.torch.LSTM(16, 40)
    inputs = [torch.randn(step_count, 3, 16) for step_count in range(1, 40, 3)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: compute_results(lstm, x), inputs))
    assert_tensors_equal(actual, [compute_results(lstm, x) for x in inputs])


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's /proc")
@pytest.mark.parametrize("quota", [2, 16])
def test_call_with_fewer_threads_does_not_shrink_pytorch_pool(quota):
    output = get_python_output(f"""
        import os, torch, _fastlstm, fastlstm.torch

        _fastlstm.set_core_count_override(16)
        _fastlstm.set_core_quota({quota})
        torch.set_num_threads(16)
        lstm = fastlstm.torch.LSTM(16, 16)
        thread_ids = []
        for _ in range(5):
            torch.ones(1 << 20).exp()
            thread_ids.append(set(os.listdir("/proc/self/task")))
            lstm(torch.zeros(3, 2, 16))
        print(len(thread_ids[-1] - thread_ids[0]))
    """)
    assert output.strip() == "0"
