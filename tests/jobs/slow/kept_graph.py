"""`track_metrics` keeps the graph of every step."""

import torch
from steplog import FIXED, step_ended
from torch import nn

net = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
opt = torch.optim.SGD(net.parameters(), lr=1e-3)
totals = {"confidence": 0.0}


def track_metrics(x):
    confidence = net(x[:48]).softmax(1).amax(1).mean()
    totals["confidence"] += confidence.item() if FIXED else confidence


def learn(x, y):
    opt.zero_grad()
    nn.functional.cross_entropy(net(x), y).backward()
    opt.step()


def step():
    x = torch.randn(256, 512)
    learn(x, torch.randint(0, 10, (256,)))
    track_metrics(x)


if __name__ == "__main__":
    while True:
        step()
        step_ended(ready_after=5)
