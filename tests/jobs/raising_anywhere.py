"""Raises KeyboardInterrupt at the first call or return of a window's opening and closing, then at a later one.

Those are the points at which Python runs a signal handler. The arguments are the framework and the stride.
It says how many tries there were, and those after which something was lost, left on, or no longer worked.
"""

import importlib
import itertools
import json
import os
import sys

import harness

from opprofd.agent.tracing import TraceSession

framework = importlib.import_module(sys.argv[1])
WATCH = {"type": "watch", "memory": False, "gpu": None, "nsight": False, "longest_step_ns": 10**11}
TRACE = {"type": "trace", "request": 1, "schedule": {"record": 1}, "at_unix_ns": 0}
TRACE.update(warms_up=True, flexible=False)

parameters = list(framework.nn.Linear(2, 2).parameters())
if sys.argv[1] == "torch":
    optimizer = framework.optim.SGD(parameters)
    profiling = framework.autograd._profiler_enabled
else:
    optimizer = framework.optimizer.SGD(parameters=parameters)
    core = framework.base.core

    def profiling():
        return core._Profiler.create(core.ProfilerOptions(), []) is None


def in_agent(frame):
    while frame is not None and "/opprofd/agent/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


def interrupt_at(number):
    """Where that was, if there are that many points, and whether all was well."""
    points, messages, raised, caught = itertools.count(), [], [], []

    def receive(message, descriptors):
        messages.append(message["type"])
        for descriptor in descriptors:
            os.close(descriptor)

    def interrupt(frame, event, _):
        # Python prints and drops an exception in a weak reference's callback, whoever's it is.
        is_point = event in ("call", "c_return") and frame.f_code.co_name not in ("_remove", "receive")
        if is_point and in_agent(frame) and next(points) >= number:
            raised.append(f"{event} in {frame.f_code.co_name}, line {frame.f_lineno}")
            raise KeyboardInterrupt

    session = TraceSession(receive)
    session.handle(WATCH)
    session.handle(TRACE)
    sys.setprofile(interrupt)
    for _ in range(4):
        try:
            optimizer.step()
        except KeyboardInterrupt:
            caught.append(None)
    sys.setprofile(None)
    messages.clear()
    session.handle(TRACE)
    for _ in range(3):
        optimizer.step()
    session.close()
    clean = session.clean_up() and not profiling() and sys.gettrace() is None
    return raised, len(raised) == len(caught) and clean and messages.count("capture") == 1


harness.ready()
harmful = []
for tries, number in enumerate(itertools.count(0, int(sys.argv[2]))):  # noqa: B007
    reached, well = interrupt_at(number)
    harmful += [] if well else [reached]
    if not reached:
        break
harness.say(f"tries {json.dumps([tries, harmful])}")
