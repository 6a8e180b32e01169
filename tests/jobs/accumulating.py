"""Makes two backward passes in a step, each after a sleep of the given milliseconds, and logs their times."""

import sys
import time

import harness
import torch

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
