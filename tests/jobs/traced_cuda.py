"""Trains on a GPU in the style that its argument names, and reports its own measurements."""

import json
import statistics
import sys
import time

import harness
import torch


def tell(label, value):
    harness.say(f"{label} {json.dumps(value)}")


def build(size, depth):
    torch.manual_seed(0)
    weights = torch.nn.Parameter(torch.randn(size, size, device="cuda") / size**0.5)
    batch = torch.randn(size, size, device="cuda")
    optimizer = torch.optim.SGD([weights], lr=1e-3)

    def step():
        optimizer.zero_grad()
        hidden = batch
        for _ in range(depth):
            hidden = hidden @ weights
        loss = hidden.square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, lambda: torch.mm(batch, weights.detach())


def matmul():
    step, multiply = build(4096, 1)
    losses = [step()]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(50):
        multiply()
    end.record()
    end.synchronize()
    tell("matmul_ms", start.elapsed_time(end) / 50)
    harness.ready()
    while harness.running():
        losses.append(step())
    step, _ = build(4096, 1)
    tell("identical", [step() for _ in losses] == losses)


def launch_bound():
    """For each numbered word it is told, gives the median of its next 100 steps."""
    step, _ = build(16, 200)
    step()
    harness.ready()
    asked = 0
    while harness.running():
        step()
        if harness.told(f"measure{asked}"):
            asked += 1
            times = []
            for _ in range(100):
                began = time.perf_counter()
                step()
                times.append(time.perf_counter() - began)
            tell("step_ms", 1000 * statistics.median(times))


def graph():
    step, multiply = build(256, 1)
    step()
    recorded = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recorded):
        multiply().erf()
    harness.ready()
    while harness.running():
        recorded.replay()
        step()


def own_profiler():
    def profile():
        with torch.profiler.profile() as profiler:
            step()
        tell("kernels", sum(event.device_type.name == "CUDA" for event in profiler.events()))

    step, _ = build(256, 1)
    step()
    profile()
    harness.ready()
    while harness.running():
        step()
        time.sleep(0.01)
        if harness.told("exit") and torch.autograd._profiler_enabled():
            step()
            sys.exit(7)
    profile()


globals()[sys.argv[1]]()
