"""`remember` copies ever more with torch.cat."""

import torch
from steplog import FIXED, step_ended
from torch import nn

net = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 200))
opt = torch.optim.SGD(net.parameters(), lr=1e-3)
seen, pieces = torch.empty(0, 200), []


def remember(scores):
    global seen
    if FIXED:
        pieces.append(scores)
    else:
        seen = torch.cat([seen, scores])


def step():
    scores = net(torch.randn(128, 256))
    opt.zero_grad()
    nn.functional.cross_entropy(scores, torch.randint(0, 200, (128,))).backward()
    opt.step()
    remember(scores.detach())


if __name__ == "__main__":
    while True:
        step()
        step_ended(ready_after=250)
