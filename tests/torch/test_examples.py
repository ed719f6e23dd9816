"""The PyTorch examples, with reduced step counts."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.platforms import require_posix
from tests.support.torch_modules import assert_tensors_close

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_cnn_lstm_learns_direction_of_motion(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["torch_cnn_lstm.py", "--steps", "150"])
    runpy.run_path(str(EXAMPLES / "torch_cnn_lstm.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.9  # Chance accuracy is 0.25.


def train_on_loopback(process_count, path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={process_count}"]
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    script = [str(EXAMPLES / "torch_distributed.py"), "--steps=10", f"--save={path}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [*launcher, *address, *script], check=True, timeout=120, env=os.environ | loopback
    )
    return torch.load(path)


@require_posix("libuv in PyTorch, which torchrun needs")
def test_two_process_training_matches_single_process(tmp_path):
    single_process_weights, distributed_weights = (
        train_on_loopback(count, tmp_path / f"{count}.pt") for count in (1, 2)
    )
    assert_tensors_close(distributed_weights, single_process_weights, 1e-5)
    torch.manual_seed(0)
    initial = runpy.run_path(str(EXAMPLES / "torch_distributed.py"))["Forecaster"]().state_dict()
    assert all(
        (single_process_weights[name] - initial[name]).abs().max() > 1e-3 for name in initial
    )
