"""SIGKILLs a tracing daemon, again and again, and checks the PyTorch job that it was tracing.

    python -m tests.soaks.kills [--kills 200] [--seed 0]

Each round has a fresh job. The daemon dies with all its children, the injector first, as when its container
is killed. Then the agent must go dormant, the next daemon must get a traced window from the same job, and
the job must end in silence, with the losses of a job that was never touched.

The stop that loads the agent is too brief to hit by chance, so kills that aim at it walk the injector there,
one system call at a time.
"""

import argparse
import collections
import contextlib
import os
import random
import re
import signal
import time

import psutil

from opprofd.analysis.settings import make_settings
from opprofd.client import Client
from opprofd.daemon.sources.trace.loading.injector.tracee import Stop, Tracee
from opprofd.daemon.sources.trace.loading.rendezvous import find_agent
from opprofd.daemon.targets import procfs
from opprofd.daemon.targets.target import Target
from tests.support.agent import wait_until_dormant
from tests.support.cli import Served
from tests.support.jobs import PATIENCE_S, Job, wait_until

AIMS = ("call", "window", "load", "call", "any")
IN_CALL = "loading: the main thread was in a remote call"
IN_WINDOW = "in a traced window"
_SYSCALL_STOPS_IN_CALLS = 78  # about as many as the injector makes while the job's signals are blocked
_SYS_PTRACE = 101
_ALL_BLOCKED = "fffffffffffbfeff"  # but SIGKILL and SIGSTOP


class Trainee:
    """One job of tests/jobs/torch_forkserver.py."""

    def __init__(self, server, number):
        self._server, self._name, self._number = server, f"job {number}", number
        self._state = server.folder / f"state-{number}"
        (server.folder / "new").write_bytes(bytes(3))
        (server.folder / "new").rename(self._state)
        self.pid = int(self._said(f"{self._name} is"))

    def _said(self, words):
        return wait_until(lambda: re.search(rf"{words} (\S+)\.\n", self._server.stdout), words)[1]

    def _flag(self, index):
        assert psutil.pid_exists(self.pid), (
            f"the job died:\n{self._server.stdout[-300:]}{self._server.stderr}"
        )
        return self._state.read_bytes()[index]

    def in_window(self):
        return bool(self._flag(0))

    def hooked(self):
        return bool(self._flag(1))

    def wait_for_a_step(self):
        last = self._flag(2)
        wait_until(lambda: (self._flag(2) - last) % 256 > 1, "the job to go on")

    def finish(self):
        self._server.tell(f"end-{self._number}")
        assert self._said(f"{self._name} left with") == "0", self._server.stderr
        assert self._said(f"{self._name} saw") == self._said("untouched"), "the losses changed"
        assert not self._server.stderr, self._server.stderr


def soak(kills, seed=0, progress=lambda number, place: None):
    """Returns how many kills landed in each place. Any harm to a job is an AssertionError."""
    chance, places = random.Random(seed), collections.Counter()
    server, survivor = Job("torch_forkserver.py", env={"JOB_LIFETIME_S": "86400"}), None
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
                place = _kill(daemon.pid, survivor, AIMS[number % len(AIMS)], chance)
            survivor.wait_for_a_step()
            wait_until_dormant(survivor.pid)
            wait_until(lambda job=survivor: not job.in_window() and not job.hooked(), "the hooks to go")
            places[place] += 1
            progress(number, place)
        unexpected = re.sub(r"(ready|untouched \S+|job \d+ .*)\n", "", server.finish())
        assert not unexpected, unexpected
    finally:
        server.kill()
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
    place = _place(job, _find_injector(daemon_pid))
    for process in sorted(family, key=lambda process: process.pid != injector):
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
    if injector:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(injector, 0)  # as its tracer, we hold it until then
    return place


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
    return procfs.read_fields(f"/proc/{job.pid}/status").get("SigBlk") == _ALL_BLOCKED


def _walk_into_a_call(injector, job, further):
    tracee = Tracee(injector)
    tracee.interrupt()
    stop = tracee.wait()
    while not (stop is Stop.SYSCALL and tracee.registers().orig_rax == _SYS_PTRACE and _in_call(job)):
        stop = tracee.resume(until_syscall=True)
    for _ in range(further):
        tracee.resume(until_syscall=True)


def _place(job, injector):
    if injector and procfs.read_fields(f"/proc/{job.pid}/status")["TracerPid"] == str(injector):
        return IN_CALL if _in_call(job) else "loading: the main thread was held, outside a call"
    if injector:
        return "loading: the injector was running"
    if job.in_window():
        return IN_WINDOW
    if job.hooked():
        return "between windows"
    return "loading: the agent was starting" if find_agent(Target(job.pid)) else "before the agent appeared"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    places = soak(options.kills, options.seed, lambda n, place: print(f"{n + 1:4} {place}", flush=True))
    print(
        f"\nThe job survived {places.total()} of {options.kills} kills, with identical losses. They landed:"
    )
    for place, count in places.most_common():
        print(f"{count:4} {place}")


if __name__ == "__main__":
    main()
