"""SIGKILLs a tracing daemon, again and again, and checks the PyTorch job that it was tracing.

Each round has a fresh job. The daemon dies with all its children, the injector first, as when its container
is killed. Then the agent must go dormant, the next daemon must get a traced window from the same job, and
the job must end in silence, with the losses of a job that was never touched. Watchpoints are armed when the
daemon dies, unless the kill aims at the loading of the agent and that comes first.

The stop that loads the agent is too brief to hit by chance, so kills that aim at it walk the injector there,
one system call at a time.
"""

import collections
import contextlib
import os
import random
import re
import signal
import time

import psutil

from opprofd.client import Client
from opprofd.common.settings import make_settings
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources import steps
from opprofd.daemon.sources.trace.inject.injector.tracee import Stop, Tracee
from opprofd.daemon.sources.trace.inject.rendezvous import find_agent
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from tests.soaks.trainee import Trainee, start_server
from tests.support.agent import wait_until_dormant
from tests.support.cli import Served
from tests.support.jobs import PATIENCE_S, wait_until
from tests.support.steps import watchpoints_of

AIMS = ("call", "window", "load", "call", "any")
IN_CALL = "loading: the main thread was in a remote call"
IN_WINDOW = "in a traced window"
_SYSCALL_STOPS_IN_CALLS = 78  # about as many as the injector makes while the job's signals are blocked
_SYS_PTRACE = 101
_ALL_BLOCKED = "fffffffffffbfeff"  # but SIGKILL and SIGSTOP


def soak(kills, seed=0):
    """Returns how many kills landed in each place. Any harm to a job is an AssertionError."""
    chance, places = random.Random(seed), collections.Counter()
    server, survivor, watched = start_server(), None, 0
    try:
        for number in range(kills + 1):
            with Served("--allow-trace") as daemon, Client(daemon.address) as client:
                if survivor:
                    _trace_again(client, survivor)
                    survivor.finish()
                if number == kills:
                    break
                survivor = Trainee(server, number)
                client.attach(survivor.pid, make_settings(trace=True, trace_steps=10, trace_every=0.1))
                place, watchpoints = _kill(daemon.pid, survivor, AIMS[number % len(AIMS)], chance)
            survivor.wait_for_a_step()
            wait_until_dormant(survivor.pid)
            wait_until(lambda job=survivor: not job.in_window() and not job.hooked(), "the hooks to go")
            places[place] += 1
            watched += bool(watchpoints)
            print(f"{number + 1:4} {place}", flush=True)
        unexpected = re.sub(r"(ready|untouched \S+|job \d+ .*)\n", "", server.finish())
        assert not unexpected, unexpected
    finally:
        server.kill()
    print(f"\nThe job survived {places.total()} of {kills} kills, with identical losses.")
    print(f"Watchpoints were armed in {watched} of them. They landed:")
    print(*(f"{count:4} {place}" for place, count in places.most_common()), sep="\n")
    return places


def _trace_again(client, job):
    attachment = client.attach(job.pid, make_settings(trace=True, trace_steps=1, rate=5))
    deadline = time.monotonic() + PATIENCE_S
    for message in client.stream(attachment.id):
        if any(window.traced.captures for window in message.windows):
            break
        assert time.monotonic() < deadline, [window.sources for window in message.windows]
    else:
        raise AssertionError("the attachment ended with no traced window")
    client.detach(attachment.id)


def _kill(daemon_pid, job, aim, chance):
    daemon, injector = psutil.Process(daemon_pid), None
    must_watch = aim in ("window", "any") and steps.check(None).state == SOURCE_STATE_OK
    if must_watch:
        wait_until(lambda: watchpoints_of(daemon_pid), "a watchpoint")
    if aim == "window":
        _soon(job.in_window)
        time.sleep(chance.uniform(0, 0.05))
    elif aim == "any":
        time.sleep(chance.uniform(0, 3))
    else:
        _soon(lambda: _find_injector(daemon_pid) or job.hooked())
        injector = _find_injector(daemon_pid)
        if aim == "load":
            time.sleep(chance.uniform(0, 0.25))
            injector = None
        elif injector:
            with contextlib.suppress(OSError):  # it got away
                _walk_into_a_call(injector, job, chance.randrange(_SYSCALL_STOPS_IN_CALLS))
    family = [*daemon.children(recursive=True), daemon]
    for process in family:  # so that the place is known exactly
        with contextlib.suppress(psutil.Error):
            process.suspend()
    place, watchpoints = _place(job, _find_injector(daemon_pid)), watchpoints_of(daemon_pid)
    for process in sorted(family, key=lambda process: process.pid != injector):
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
    if injector:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(injector, 0)  # as its tracer, we hold it until then
    assert watchpoints or not must_watch, "the watchpoints went before the kill"
    return place, watchpoints


def _soon(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "tracing did not begin"
        time.sleep(0.003)


def _find_injector(daemon_pid):
    for thread in procfs.thread_ids(daemon_pid):
        for child in procfs.read_text(f"/proc/{daemon_pid}/task/{thread}/children").split():
            if "injector.main" in procfs.read_text(f"/proc/{child}/cmdline"):
                return int(child)
    return None


def _in_call(job):
    return procfs.read_status(job.pid).words("SigBlk") == [_ALL_BLOCKED]


def _walk_into_a_call(injector, job, further):
    tracee = Tracee(injector)
    tracee.interrupt()
    stop = tracee.wait()
    while not (stop is Stop.SYSCALL and tracee.registers().orig_rax == _SYS_PTRACE and _in_call(job)):
        stop = tracee.resume(until_syscall=True)
    for _ in range(further):
        tracee.resume(until_syscall=True)


def _place(job, injector):
    if injector and procfs.read_status(job.pid).number("TracerPid") == injector:
        return IN_CALL if _in_call(job) else "loading: the main thread was held, outside a call"
    if injector:
        return "loading: the injector was running"
    if job.in_window():
        return IN_WINDOW
    if job.hooked():
        return "between windows"
    return "loading: the agent was starting" if find_agent(Target(job.pid)) else "before the agent appeared"
