"""Trains a small PyTorch model until told to stop. The argument is the number of DataLoader workers."""

import sys

import harness
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(512, 1024)
        self.out = nn.Linear(1024, 10)

    def forward(self, batch):
        return self.out(self.hidden(batch).relu())


def main():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(16384, 512), torch.randint(10, (16384,)))
    workers = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    loader = DataLoader(data, batch_size=256, num_workers=workers, persistent_workers=workers > 0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    steps = 0
    while harness.running():
        for batch, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), labels).backward()
            optimizer.step()
            steps += 1
            if steps == 1:
                harness.ready()
    harness.say("done")


main()
