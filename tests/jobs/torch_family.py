"""PyTorch jobs of several processes.

Arguments: `rank` (under torchrun) or `spawn`, or else the start method of a single trainer's data worker.
"""

import os
import sys
import time

import harness
import torch
from torch.utils.data import DataLoader, TensorDataset


def train(_rank=None, start_method="fork"):
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = TensorDataset(torch.randn(64, 8))
    loader = DataLoader(data, num_workers=1, multiprocessing_context=start_method, persistent_workers=True)
    next(iter(loader))
    harness.say(f"pid {os.getpid()} is rank {os.environ.get('RANK', _rank)}")
    harness.ready()
    while harness.running():
        for (batch,) in loader:
            model(batch).sum().backward()
            optimizer.step()
        time.sleep(0.1)


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(train, nprocs=2)
    elif sys.argv[1] == "rank":
        train()
    else:
        train(start_method=sys.argv[1])
