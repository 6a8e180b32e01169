"""A job that is large in one way: `threads N`, `depth N`, `stacks N` or `shapes N`."""

import random
import sys
import threading
import time

import harness


def descend(depth, action):
    return descend(depth - 1, action) if depth else action()


def work():
    sum(range(20_000))
    time.sleep(0.002)


def threads(count):
    for _ in range(count):
        threading.Thread(target=descend, args=(5, threading.Event().wait), daemon=True).start()
    return work


def depth(count):
    """Stays at the bottom for a while, as a model does in its operators: py-spy cannot read a stack in flux."""
    return lambda: descend(count, lambda: [work() for _ in range(200)])


def stacks(count):
    """Each function is a stack of its own. Calling them in turn would let a steady sampler miss some."""

    functions = [eval(compile("lambda: time.sleep(0.001)", f"layer{n}.py", "eval")) for n in range(count)]
    return lambda: descend(20, random.choice(functions))


def shapes(count):
    import torch

    weights = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.1)
    tensors = [torch.ones(1 + n % 100, 1 + n // 100) for n in range(count)]

    def step():
        for tensor in tensors:
            tensor.neg_()
        weights.sum().backward()
        optimizer.step()
        time.sleep(0.1)

    return step


def main():
    step = globals()[sys.argv[1]](int(sys.argv[2]))
    harness.ready()
    while harness.running():
        step()


main()
