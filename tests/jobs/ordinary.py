"""A small transformer that trains until told to stop, in the setting that the argument names."""

import sys
import threading
import time

import harness
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LOADERS = {
    "workers": {"num_workers": 4, "persistent_workers": True},
    "epochs": {"num_workers": 2},  # which start anew in each
}
SLEEPERS, DEPTH = 200, 150


def below(depth, function):
    return below(depth - 1, function) if depth else function()


def train(setting):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 2)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(TensorDataset(torch.randn(1024, 32, 64)), batch_size=8, **LOADERS.get(setting, {}))
    steps = 0
    while True:
        for (batch,) in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            steps += 1
            if steps == 1:
                harness.ready()
            while setting == "idle" and harness.running():
                time.sleep(1)
            if not harness.running():
                return


def main(setting):
    for _ in range(SLEEPERS if setting == "threads" else 0):
        threading.Thread(target=below, args=(5, threading.Event().wait), daemon=True).start()
    below(DEPTH if setting == "deep" else 0, lambda: train(setting))


main(sys.argv[1])
