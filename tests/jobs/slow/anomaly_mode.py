"""Anomaly detection was left on."""

import torch
from steplog import FIXED, step_ended
from torch import nn

layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(12))
opt = torch.optim.SGD(layers.parameters(), lr=1e-3)


def configure():
    torch.autograd.set_detect_anomaly(not FIXED)


def render(points):
    for layer in layers:
        points = points + torch.relu(layer(points)) * 0.1
    return points


def step():
    opt.zero_grad()
    render(torch.randn(256, 128)).square().mean().backward()
    opt.step()


configure()


if __name__ == "__main__":
    while True:
        step()
        step_ended(ready_after=10)
