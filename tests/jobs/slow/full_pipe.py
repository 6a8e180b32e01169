"""The trainer logs to a pipe that its launcher never reads, and blocks once that is full."""

import logging
import subprocess
import sys

from steplog import FIXED, step_ended


def report_progress(n, loss):
    logging.info("step %d loss %.5f %s", n, loss, "." * 1000)


def train():
    import torch

    logging.basicConfig(level=logging.INFO)
    net = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512))
    opt = torch.optim.SGD(net.parameters(), lr=1e-3)
    for n in range(10**12):
        opt.zero_grad()
        loss = net(torch.randn(128, 512)).square().mean()
        loss.backward()
        opt.step()
        report_progress(n, loss.item())
        step_ended(ready_after=40)


def launch():
    child = subprocess.Popen(
        [sys.executable, __file__, "train"], stderr=subprocess.DEVNULL if FIXED else subprocess.PIPE
    )
    child.wait()


train() if sys.argv[1:] else launch()
