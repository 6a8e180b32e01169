"""Products in float16, with no hardware for them."""

import torch
from steplog import FIXED, step_ended
from torch import nn

net = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
opt = torch.optim.SGD(net.parameters(), lr=1e-3)


def predict(x):
    with torch.autocast("cpu", dtype=torch.float16, enabled=not FIXED):
        return net(x).float()


def step():
    opt.zero_grad()
    predict(torch.randn(256, 256)).square().mean().backward()
    opt.step()


if __name__ == "__main__":
    while True:
        step()
        step_ended(ready_after=2)
