"""Trains a forecaster in several processes, with DistributedDataParallel on the gloo backend.

    torchrun --standalone --nproc-per-node 2 examples/torch_distributed.py

For several machines, run on each: torchrun --nnodes 2 --node-rank 0 (or 1) --master-addr HOST ...
With several processes, torchrun gives each one thread unless OMP_NUM_THREADS is set.
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import fastlstm.torch

BATCH_SIZE = 64  # Summed over all processes


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = fastlstm.torch.LSTM(1, 32, num_layers=2, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, series):
        return self.head(self.lstm(series)[0])


def make_waves(wave_count, length=41):
    frequency = 0.2 + 0.6 * torch.rand(wave_count, 1)
    phase = 2 * torch.pi * torch.rand(wave_count, 1)
    return torch.sin(frequency * torch.arange(length) + phase)[..., None]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300, help="number of training steps")
    parser.add_argument("--save", metavar="PATH", help="the output path of the trained weights")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("the environment variable RANK is unset; start this script with torchrun")

    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    world_size = distributed.get_world_size()
    torch.manual_seed(0)  # All processes sample the same batches, and each takes one shard.
    model = DistributedDataParallel(Forecaster())
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
    for update in range(1, arguments.steps + 1):
        waves = make_waves(BATCH_SIZE)[rank::world_size]
        errors = (model(waves[:, :-1]) - waves[:, 1:]).square().mean((1, 2))
        # The gradients are averaged over processes, so this is exact for unequal shards too.
        loss = errors.sum() * world_size / BATCH_SIZE
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if rank == 0 and update % 50 == 0:
            print(f"update {update}: loss {loss.item():.4f}")

    if rank == 0 and arguments.save:
        torch.save(model.module.state_dict(), arguments.save)
    # If the model outlived the group, PyTorch would join gloo's threads while it holds the GIL,
    # which they may still need, and deadlock at exit.
    distributed.barrier()
    del model
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
