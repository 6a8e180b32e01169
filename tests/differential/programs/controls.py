"""Programs whose verdicts are known, to show that the suite can tell. Most look for the profiler on purpose."""

import os
import sys
import warnings

import torch
from observe import next_window, note, public_functions, watch

programs = public_functions(globals())
_kept = []
_traced = torch.autograd._profiler_enabled


def same():
    note("result", torch.rand(3))


def last_bit():
    one = torch.ones(3)
    note("result", one.nextafter(2 * one) if _traced() else one)


def prints():
    print(_traced())


def warns():
    if _traced():
        warnings.warn("traced", stacklevel=1)


def keeps_memory():
    tensor = torch.ones(3)
    _kept.append(tensor.detach() if _traced() else None)
    watch(tensor=tensor)


def frees_late():
    model = torch.nn.Identity()
    model.cycle = [model] if _traced() else []
    watch(model=model)


def random():
    note("result", os.urandom(16))


def random_and_prints():
    random()
    prints()


def raises():
    raise ValueError


def hides():
    with torch.profiler.profile():
        note("result", torch.rand(3))
    next_window()


def exits():
    sys.exit(3 if _traced() else 4)
