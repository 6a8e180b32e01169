"""The workers are forked again for every short epoch."""

import torch
from steplog import FIXED, step_ended
from torch import nn

rows = torch.utils.data.TensorDataset(torch.randn(256, 256), torch.randn(256, 1))
loader = torch.utils.data.DataLoader(
    rows, batch_size=64, shuffle=True, num_workers=4, persistent_workers=FIXED
)
net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))
opt = torch.optim.SGD(net.parameters(), lr=1e-3)


def learn(x, y):
    opt.zero_grad()
    nn.functional.mse_loss(net(x), y).backward()
    opt.step()


def run_epoch():
    for x, y in loader:
        learn(x, y)
        step_ended(ready_after=8)


if __name__ == "__main__":
    while True:
        run_epoch()
