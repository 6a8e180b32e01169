"""Makes two backward passes in a step, each after a sleep of the given milliseconds, and logs their times."""

import os
import signal
import sys
import time

import harness
import torch

signal.signal(signal.SIGHUP, lambda *_: os.execv(sys.executable, [sys.executable, *sys.argv]))
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.0)
weight.sum().backward()
harness.ready()
while harness.running():
    for _ in range(2):
        time.sleep(float(sys.argv[1]) / 1000)
        harness.say(f"pass {time.time_ns()}")
        weight.sum().backward()
    optimizer.step()
