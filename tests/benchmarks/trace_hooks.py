"""What tracing adds to a small PyTorch step: between windows, and during one.

python -m tests.benchmarks.trace_hooks [STEPS]
"""

import os
import statistics
import sys
import time

import torch

from opprofd.agent.tracing import TracedBlock, TraceSession

MOST_BETWEEN_WINDOWS = 1.01
_ROUNDS = 9
_WATCH = {"type": "watch", "memory": False, "gpu": None, "nsight": False, "longest_step_ns": 10**11}


def main(steps=20):
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters())
    batches = iter(
        torch.utils.data.DataLoader(torch.randn(128, 256).expand(10**7, 128, 256), batch_size=None)
    )

    def step_us():
        began_ns = time.thread_time_ns()
        for _ in range(steps):
            optimizer.zero_grad()
            model(next(batches)).square().mean().backward()
            optimizer.step()
        return (time.thread_time_ns() - began_ns) / steps / 1000

    def hooked_us():
        session = TraceSession(lambda *_: None)
        session.handle(_WATCH)
        step_us()  # setting the hooks empties the interpreter's caches
        spent_us = step_us()
        session.close()
        step_us()
        return spent_us

    def traced_us():
        block = TracedBlock()
        block.begin()
        spent_us = step_us()
        for descriptor in block.end():
            os.close(descriptor)
        return spent_us

    alone = statistics.median(step_us() for _ in range(_ROUNDS))
    hooked = statistics.median(hooked_us() / step_us() for _ in range(10 * _ROUNDS))
    traced = statistics.median(traced_us() / step_us() for _ in range(_ROUNDS))
    verdict = "met" if hooked <= MOST_BETWEEN_WINDOWS else "missed"
    print(f"a step alone     {alone:.0f} us of CPU time")
    print(f"between windows  {hooked:.3f} times that ({verdict}: at most {MOST_BETWEEN_WINDOWS})")
    print(f"in a window      {traced:.2f} times that, without the stall")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
