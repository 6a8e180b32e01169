"""Steps of as many operators as the argument says, from a few lines of Python."""

import sys
import time

import harness
import torch

weights = torch.ones(1, requires_grad=True)
tensors = [torch.ones(1) for _ in range(int(sys.argv[1]))]
harness.ready()
while harness.running():
    torch._foreach_neg_(tensors)
    weights.sum().backward()
    time.sleep(0.1)
