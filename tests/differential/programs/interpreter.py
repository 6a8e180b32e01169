"""Plain Python that could notice a trace function, a wrapper or a thread: frames, references and signals."""

import asyncio
import contextlib
import cProfile
import doctest
import inspect
import logging
import multiprocessing
import os
import pickle
import pstats
import random
import signal
import subprocess
import sys
import threading
import traceback
import warnings

import numpy as np
import torch
from observe import mlp, next_window, note, note_survivors, noting_errors, public_functions, train, watch
from torch.utils.data import DataLoader

programs = public_functions(globals())


class _Calling(torch.utils.data.Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.function()
        return torch.full((4,), float(index))


def iterates_over_locals(step=1, loss=2.0):
    for name, value in locals().items():
        note(name, value)


def passes_locals_on(step=1, loss=2.0):
    arguments = locals()
    next_window()
    note("names", sorted(arguments))


def edits_the_result_of_locals(rate=1):
    settings = locals()
    settings["rate"] = 2
    del settings["rate"]
    note("rate", (rate, sorted(settings)))


def execs_into_locals(rate=1):
    exec("rate = 2; added = 3")
    note("rate", (rate, locals().get("added")))


def deletes_after_calling_locals():
    tensor = torch.ones(3)
    "{tensor}".format(**locals())
    watch(tensor=tensor)
    del tensor
    note_survivors("after del")


def deletes_within_a_line():
    tensor = torch.ones(3)
    watch(tensor=tensor)
    (tensor := None, note_survivors("later in the line"))


def deletes_after_the_window_changed():
    def inner():
        tensor = torch.ones(3)
        next_window()
        watch(tensor=tensor)
        del tensor
        note_survivors("after del")

    inner()


def deletes_a_callers_variable():
    tensor = torch.ones(3)

    def drop():
        nonlocal tensor
        watch(tensor=tensor)
        tensor = None
        note_survivors("in the callee")

    drop()


def resizes_an_array_in_place():
    """NumPy refuses if it counts one reference too many."""
    array = np.arange(4)
    array.resize(8)
    note("array", array.tolist())


def counts_references():
    model, tensor = mlp(), torch.ones(4)
    model(tensor)
    note("counts", (sys.getrefcount(model), sys.getrefcount(tensor)))


def finalizes_in_order():
    class Loud(torch.nn.Identity):
        def __del__(self):
            print("freed", self.number)

    for number in range(3):
        layer = Loud()
        layer.number = number
        layer(torch.ones(1))
        print("used", number)


def drops_classes_and_code():
    class Layer(torch.nn.Identity):
        pass

    class Descent(torch.optim.SGD):
        pass

    namespace = {}
    exec("def generated(x): return x + 1", namespace)
    model = torch.nn.Sequential(Layer(), mlp())
    train(model, Descent(model.parameters(), lr=0.1))
    model(namespace["generated"](torch.ones(4)))
    watch(layer_class=Layer, optimizer_class=Descent, function=namespace["generated"])


def drops_a_caught_exception():
    def fail():
        activation = torch.ones(3)
        watch(activation=activation)
        raise MemoryError

    with contextlib.suppress(MemoryError):
        fail()
    note_survivors("after the handler")


def drops_a_model_that_raised():
    model = mlp()
    watch(model=model)
    with contextlib.suppress(RuntimeError):
        model(torch.ones(5))
    del model
    note_survivors("after the handler")


def builds_a_class_from_a_closure(size=3):
    class Config:
        width = size
        doubled = [2 * number for number in range(size)]  # noqa: RUF012
        next_window()

        def kind(self):
            return __class__, size

    note("attributes", sorted(vars(Config)))


def runs_a_comprehension_at_module_level():
    namespace = {"next_window": next_window, "x": "outer"}
    exec("found = [(x, next_window())[0] for x in range(3)]", namespace)
    note("names", {name: namespace[name] for name in ("x", "found")})


def steps_inside_a_generator():
    def steps():
        try:
            for number in range(4):
                tensor = torch.full((2,), number)
                watch(tensor=tensor)
                next_window()
                yield tensor.sum()
        finally:
            print("closed")

    running = steps()
    note("sums", [next(running), next(running)])
    del running
    note_survivors("after dropping the generator")


def steps_inside_coroutines():
    async def work(number):
        await asyncio.sleep(0)
        train(mlp(), steps=1, label=f"task {number}")

    async def both():
        await asyncio.gather(work(0), work(1))

    asyncio.run(both())


def shares_a_variable_with_a_thread():
    count = 0

    def add():
        nonlocal count
        for _ in range(20_000):
            count += 1

    thread = threading.Thread(target=add)
    thread.start()
    while thread.is_alive():
        pass
    note("count", count)


def trains_on_another_thread():
    thread = threading.Thread(target=train, args=(mlp(),))
    thread.start()
    thread.join()
    next_window()
    note("threads", [thread.name for thread in threading.enumerate() if not thread.daemon])


def recurses_nearly_to_the_limit():
    def descend(levels):
        return descend(levels - 1) if levels else train(mlp(), steps=1)

    descend(sys.getrecursionlimit() - len(inspect.stack(0)) - 40)
    next_window()
    note("afterwards")


def steps_close_to_the_recursion_limit():
    """There is room for the step, but not for much else."""
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)

    def descend(levels):
        return descend(levels - 1) if levels else [optimizer.step() for _ in range(40)]

    room = 14 if sys.version_info >= (3, 11) else 22  # calls of C functions counted too
    descend(sys.getrecursionlimit() - len(inspect.stack(0)) - room)
    train(mlp())


def recovers_from_endless_recursion():
    def descend():
        descend()

    try:
        descend()
    except RecursionError as error:
        files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
    train(mlp())
    note("files in the traceback", sorted(files))


def raises_in_a_dataset():
    with noting_errors("loading"):
        list(DataLoader(_Calling(lambda: 1 / 0)))


def raises_in_a_step():
    with noting_errors("step"):
        torch.optim.SGD(mlp().parameters(), lr=0.1).step(lambda: 1 / 0)


def warns_from_a_dataset():
    def warn():
        for level in range(1, 9):
            warnings.warn(f"level {level}", stacklevel=level)

    list(DataLoader(_Calling(warn)))


def logs_the_stack_in_a_dataset():
    list(DataLoader(_Calling(lambda: logging.getLogger("data").warning("here", stack_info=True))))


def drops_batches_and_loaders():
    batches = iter(DataLoader(_Calling(int)))
    watch(batch=next(batches))
    note_survivors("after a batch")
    list(batches)
    watch(iterator=batches)
    del batches
    note_survivors("after the last")


def pickles_and_inspects_torch():
    iterator = type(iter(DataLoader([1])))
    profile = torch.autograd.profiler.profile
    for function in (iterator.__next__, torch.autograd.backward, torch.nn.Module.__call__, profile.__exit__):
        same = pickle.loads(pickle.dumps(function)) is function
        note(function.__qualname__, (same, str(inspect.signature(function)), inspect.getsource(function)))


def has_layers_that_object_to_questions():
    class Touchy(torch.nn.Linear):
        def __getattr__(self, name):
            print("asked for", name)
            return super().__getattr__(name)

        def __eq__(self, _):
            print("compared")

        def __hash__(self):
            print("hashed")
            return 0

        def __len__(self):
            print("measured")
            return 0

        def __repr__(self):
            print("shown")
            return ""

    model = Touchy(4, 4)
    train(model)
    note("attributes", sorted(vars(model)))


def saves_and_restores_the_trace_function():
    def own(_frame, _event, _argument):
        return None

    saved = sys.gettrace()
    sys.settrace(own)
    for _ in range(3):
        next_window()
    kept = sys.gettrace() is own
    sys.settrace(saved)
    train(mlp())
    note("kept", kept)


def traces_its_own_lines():
    lines = []

    def own(frame, event, _argument):
        if frame.f_code is traced.__code__:
            lines.append((event, frame.f_lineno))
            return own

    def traced():
        next_window()
        return 1

    sys.settrace(own)
    traced()
    sys.settrace(None)
    next_window()
    note("lines", lines)


def runs_a_doctest():
    test = doctest.DocTestParser().get_doctest(
        ">>> _ = step()\n>>> 1 + 1\n2", {"step": next_window}, "", "", 0
    )
    result = doctest.DocTestRunner(verbose=False).run(test)
    train(mlp())
    note("result", tuple(result))


def runs_cprofile():
    with cProfile.Profile() as profile:
        train(mlp())
    calls = {name: row[0] for (_, _, name), row in pstats.Stats(profile).stats.items()}
    note("calls", (calls["forward"], calls["train"]))


def takes_the_monitoring_tools():
    monitoring = getattr(sys, "monitoring", None)
    for name in ("DEBUGGER_ID", "COVERAGE_ID", "PROFILER_ID") if monitoring else ():
        monitoring.use_tool_id(getattr(monitoring, name), name)
        train(mlp(), steps=1)
        monitoring.free_tool_id(getattr(monitoring, name))


def times_out_by_a_signal():
    """The alarm often comes while a window is being switched."""
    next_window()

    def expire(_number, frame):
        places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        raise TimeoutError

    before = signal.signal(signal.SIGALRM, expire)
    places, lost = [], []
    for attempt in range(8):
        with contextlib.suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.002 + 0.001 * attempt)
            while len(places) == attempt:
                next_window()
            lost.append(places[-1])
    signal.signal(signal.SIGALRM, before)
    torch.set_grad_enabled(True)  # a step that is cut short may leave it off, in a bare run too
    next_window()
    note("where the exception was lost", lost)


def keeps_the_process_state():
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        hooks = sys.excepthook, sys.unraisablehook, sys.getprofile(), sys.getrecursionlimit()
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return handlers, blocked, hooks, generators, dict(os.environ), list(warnings.filters), os.listdir()

    before = state()
    next_window()
    note("unchanged", [old == new for old, new in zip(before, state(), strict=True)])


def runs_a_command():
    command = "env | cut -d= -f1 | sort; ls /proc/self/fd; grep -E 'SigBlk|SigIgn' /proc/self/status"
    note("inherited", subprocess.check_output(command, shell=True, close_fds=False, text=True))


def forks():
    child = multiprocessing.get_context("fork").Process(
        target=lambda: print(mlp()(torch.ones(4)), flush=True)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # it quotes the PID
        child.start()
    child.join()
    next_window()
    note("child's exit code", child.exitcode)


def loads_with_workers():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        for batch in DataLoader(_Calling(int), num_workers=1, multiprocessing_context="fork"):
            next_window()
            note("batch", batch)
