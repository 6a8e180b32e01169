"""Ways for a job to end in an open window. Each costs a process."""

import atexit
import os
import signal
import sys

import torch
from observe import UncaughtError, mlp, public_functions, train

programs = public_functions(globals())


def exits_with_a_code():
    model = mlp()
    train(model)
    atexit.register(lambda: print("at exit:", model(torch.ones(4))))
    sys.exit(6)


def raises():
    train(mlp())
    _fail(None)


def raises_in_a_loader():
    train(mlp())
    for _ in torch.utils.data.DataLoader([1], collate_fn=_fail):
        pass


def _fail(_):
    raise UncaughtError("bad batch")


def is_interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
    train(mlp())
    signal.raise_signal(signal.SIGINT)


def exits_in_the_backward_pass():
    train(mlp())
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: sys.exit(7))
    weight.sum().backward()


def exits_in_a_named_range():
    train(mlp())
    with torch.profiler.record_function("epoch"):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("preempted"))
        signal.raise_signal(signal.SIGTERM)


def exits_without_cleaning_up():
    train(mlp())
    os._exit(9)
