"""How a program tells the suite what it computed and what is still alive."""

import contextlib
import gc
import hashlib
import json
import time
import traceback
import weakref
from collections.abc import Mapping

import torch
from torch.multiprocessing.reductions import StorageWeakRef

_STEPS_TO_TAKE_OVER = 64  # from a program's own optimizer, as the one that marks the steps

suite = None
_watched = {}
_metronome = None


class UncaughtError(Exception):
    """Ends the job, which other errors do not."""


def send(**message):
    suite.sendall(json.dumps(message).encode() + b"\n")


def replace_metronome():
    """It is the optimizer that `next_window` steps. A new one soon yields to a program's own."""
    global _metronome
    _metronome = None
    _metronome = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0)


def next_window():
    """Ends a step, and more until a window is open. Says whether one is."""
    for _ in range(_STEPS_TO_TAKE_OVER):
        _metronome.step()
        if torch.autograd._profiler_enabled():
            return True
    return False


def train(model, optimizer=None, steps=3, label="weights"):
    """A few plain steps of a model with four inputs."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
        next_window()
    note(label, optimizer.param_groups[0]["params"])


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))


def note(label, value=None):
    torch.empty(0)  # the daemon keeps no window that is without operators
    send(label=label, unix_ns=time.time_ns(), value=repr(_exact(value)))


@contextlib.contextmanager
def noting_errors(label):
    """For what may fail in a bare run too. It must then fail alike, through the same frames."""
    try:
        yield
    except Exception:
        note(f"{label} raised", traceback.format_exc())


def watch(**objects):
    """Call it just before dropping them, since `swap_tensors` refuses tensors that have weak references."""
    for name, thing in objects.items():
        if isinstance(thing, torch.nn.Module):
            watch(**{f"{name}.{key}": part for key, part in thing.named_parameters()})
        if type(thing) in (torch.Tensor, torch.nn.Parameter) and thing.layout == torch.strided:
            storage = StorageWeakRef(thing.untyped_storage())
            _watched[f"{name}'s memory"] = lambda storage=storage: not storage.expired()
        _watched[name] = lambda reference=weakref.ref(thing): reference() is not None  # noqa: B008


def note_survivors(when):
    """The collector runs only here, so what is freed at once is told apart from what waits for it."""
    if _watched:
        note(f"alive {when}", [name for name, alive in _watched.items() if alive()])
        gc.collect()
        note(f"alive {when}, once collected", [name for name, alive in _watched.items() if alive()])
        _watched.clear()


def public_functions(namespace):
    """The `programs` of a family that has a function for each."""
    module = namespace["__name__"]
    return lambda: [
        (name, function)
        for name, function in namespace.items()
        if getattr(function, "__code__", None) and function.__module__ == module and name[0] != "_"
    ]


def _exact(value):
    if isinstance(value, torch.Tensor):
        return _digest(value)
    if isinstance(value, Mapping):
        return {key: _exact(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_exact(item) for item in value]
    return value


def _digest(tensor):
    plain = tensor.detach()
    plain = plain.to_local() if hasattr(plain, "to_local") else plain
    plain = plain.to_padded_tensor(0) if plain.is_nested else plain.to_dense()
    flat = torch.empty(plain.numel(), dtype=plain.dtype).copy_(plain.reshape(-1))
    bits = hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()[:16]
    kind = f"{type(tensor).__name__} {tensor.dtype} {type(tensor.grad_fn).__name__} {tensor.requires_grad}"
    return f"{kind} {list(plain.shape)} {plain.stride()} {bits}"


replace_metronome()
