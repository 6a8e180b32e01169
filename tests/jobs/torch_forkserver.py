"""Imports PyTorch once, and forks a fresh training job for each number that it is told.

A job trains the same few steps over and over, and says what distinct sequences of losses it saw. After each
step it shows in the file `state-N` whether a profiler is on and whether a hook is in place.
"""

import atexit
import hashlib
import itertools
import mmap
import os
import sys
import time

import harness
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

STEPS = 12


def train(after_step):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(torch.randn(128, 256)), torch.randint(10, (128,)))
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
        after_step()
    return hashlib.sha256(" ".join(losses).encode()).hexdigest()[:16]


def job(number):
    with open(os.path.join(os.environ["JOB_FOLDER"], f"state-{number}"), "r+b") as file:
        state = mmap.mmap(file.fileno(), 0)

    def show():
        hooked = _global_optimizer_post_hooks or sys.getprofile() or sys.gettrace()
        state[:3] = bytes([torch.autograd._profiler_enabled(), bool(hooked), (state[2] + 1) % 256])
        time.sleep(0.015)  # it is met now asleep, now in a kernel

    harness.say(f"job {number} is {os.getpid()}.")
    seen = {train(show)}
    while harness.running() and not harness.told(f"end-{number}"):
        seen.add(train(show))
    harness.say(f"job {number} saw {','.join(sorted(seen))}.")


def main():
    harness.say(f"untouched {train(lambda: None)}.")
    harness.ready()
    for number in itertools.count():
        harness.wait_for(f"state-{number}")
        if not harness.running():
            return
        pid = os.fork()
        if pid == 0:
            job(number)
            atexit._run_exitfuncs()  # the agent's part of an exit, without the slow end of PyTorch
            os._exit(0)
        harness.say(f"job {number} left with {os.waitpid(pid, 0)[1]}.")


main()
