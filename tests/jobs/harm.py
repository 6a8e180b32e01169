"""Ordinary things that a job does, each of which tracing could break. The argument names one."""

import copy
import gc
import json
import os
import resource
import sys
import threading
import time
import weakref

import harness
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import _global_optimizer_post_hooks, register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

traced = torch.autograd._profiler_enabled
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def tell(label, value):
    harness.say(f"{label} {json.dumps(value)}")


def step():
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    time.sleep(0.005)


def in_each_traced_step(action):
    step()
    harness.ready()
    while harness.running():
        if traced():
            action()
        step()


def swaps():
    """Moves a DTensor model, as when a reference model is offloaded after use."""
    from torch.distributed.tensor import DeviceMesh, distribute_module, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    mesh = DeviceMesh("cpu", [0])
    reference = distribute_module(torch.nn.Linear(8, 6), mesh)

    def use():
        with torch.no_grad():
            return reference(distribute_tensor(torch.ones(5, 8), mesh)).to_local()

    def move(*_):
        reference.to("cpu")

    def action():
        before = use()
        move()
        use()
        thread = threading.Thread(target=move)
        thread.start()
        thread.join()
        use()
        leaf = torch.ones(1, requires_grad=True)
        leaf.register_hook(move)
        leaf.sum().backward()
        assert use().equal(before)
        first, second = torch.zeros(2) + 1, torch.zeros(3) + 2
        first.neg(), second.neg()
        torch.utils.swap_tensors(first, second)
        assert (first.tolist(), second.tolist()) == ([2, 2, 2], [1, 1])

    swap = torch._C._swap_tensor_impl
    in_each_traced_step(action)
    tell("restored", torch._C._swap_tensor_impl is swap)
    torch.distributed.destroy_process_group()


def dropped_objects():
    """A private copy for each task, as in meta-learning, or a snapshot to evaluate."""

    class Other(torch.nn.Linear):
        pass

    def action():
        for original in (model, other):
            clone = copy.deepcopy(original)
            own = torch.optim.SGD(clone.parameters(), lr=0.01)
            with torch.profiler.record_function("task") as span:
                output = clone(torch.ones(1, 8))
            objects = {"module": clone, "weight": clone.weight, "output": output, "span": span, "own": own}
            noticed.update(name for name in objects if weakref.getweakrefcount(objects[name]))
            references = {name: weakref.ref(objects[name]) for name in objects}
            del clone, own, span, output, objects
            noticed.update(name for name in references if references[name]() is not None)

    other, noticed = Other(8, 3), set()
    gc.disable()
    in_each_traced_step(action)
    tell("noticed", sorted(noticed))


def transforms():
    """Tells whether the input of a transform was ever kept. The second argument is the time spent in one."""

    def slow_sine(rows):
        time.sleep(float(sys.argv[2]))
        return rows.sin().sum()

    def action():
        rows = torch.ones(3, 5)
        memory = StorageWeakRef(rows.untyped_storage())
        torch.func.grad(slow_sine)(rows)
        del rows
        kept.add(not memory.expired())
        time.sleep(0.1)

    kept = set()
    torch.func.grad(torch.sum)(torch.ones(1))
    in_each_traced_step(action)
    tell("kept", sorted(kept))


def leftovers():
    """Says `open` in a window, does as it is told there, and says `clean` once nothing of ours is left."""

    def hooks():
        wrapped = [
            _BaseDataLoaderIter.__next__,
            torch._C._swap_tensor_impl,
            torch.autograd.profiler.profile.__exit__,
        ]
        return [*_global_optimizer_post_hooks.values(), *wrapped, sys.gettrace(), traced()]

    def slow_save(*args):
        """As when the window is large."""
        harness.say("saving")
        harness.wait_for("save")
        return save(*args)

    save, torch._C._autograd._ProfilerResult.save = torch._C._autograd._ProfilerResult.save, slow_save
    if sys.argv[2] == "own_hook":
        register_optimizer_step_post_hook(lambda *_: time.sleep(0.002))
    original = hooks()
    harness.ready()
    while harness.running() and not traced():
        step()
    step()
    saved_trace, saved_next, saved_hooks = (
        sys.gettrace(),
        _BaseDataLoaderIter.__next__,
        dict(_global_optimizer_post_hooks),
    )
    if sys.argv[2] == "put_back":
        sys.settrace(lambda *_: None)
        _BaseDataLoaderIter.__next__ = lambda self: saved_next(self)
    harness.say("open")
    if sys.argv[2] == "put_back":
        while harness.running() and (traced() or _global_optimizer_post_hooks):
            step()
        _BaseDataLoaderIter.__next__ = saved_next
        _global_optimizer_post_hooks.update(saved_hooks)
        sys.settrace(saved_trace)
    while harness.running() and hooks() != original:
        next(iter(torch.utils.data.DataLoader([1])))
        step()
    harness.say("clean")
    harness.wait_for("stop")


def sweep():
    """A new optimizer for each trial."""
    harness.ready()
    harness.wait_for("go")
    results = []
    for _ in range(16):
        own = torch.optim.SGD(model.parameters(), lr=0.01)
        results.append(own)
        for _ in range(10):
            model(torch.ones(4, 8)).sum().backward()
            own.step()
    harness.say("went")
    harness.wait_for("stop")


def large_tensors():
    """At 13 MB they come from the heap, not from mmap. It tells its peak before any window, and at the end."""
    deep = torch.nn.Sequential(*[kind() for _ in range(8) for kind in (torch.nn.Tanh, torch.nn.ReLU)])
    batch = torch.ones(406_250, 8)

    def train(going):
        while going():
            deep(model(batch)).mean().backward()
            optimizer.step()
        tell("peak_mb", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)

    train(iter([True] * 10 + [False]).__next__)
    harness.ready()
    train(harness.running)


def ballast():
    """Takes 400 MB in a window, and keeps it until it is told."""

    def action():
        if not harness.told("free"):
            held = torch.ones(100 * 2**20)
            while harness.running() and not harness.told("free"):
                time.sleep(0.01)
                if not traced():
                    step()
            del held

    in_each_traced_step(action)


globals()[sys.argv[1]]()
