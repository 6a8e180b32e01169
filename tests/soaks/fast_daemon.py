"""`opprofd serve` on a clock that skips every wait, profiling a job that is played from real windows.

    python -m tests.soaks.fast_daemon RECORDING serve FLAGS...

Only the clock, the job's processes and their sources are stand-ins. The job does what makes a profiler grow:
processes and threads come and go, and stacks, operators and input shapes keep appearing that were never seen.
"""

import itertools
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

from opprofd.common.units import SECOND

_NO_SUCH_PID = 2**22  # the kernel's limit: from here on no number can name a real process
_MINUTE_NS = 60 * SECOND
_CHILD_EVERY_NS, _CHILD_LIFE_NS = 5 * _MINUTE_NS, 10 * SECOND
_TRACE_EVERY_NS = 5 * _MINUTE_NS
_NEW_SHAPES = 20
# To keep the run short, only some windows keep the order of their samples.
_ORDERED_WINDOWS, _ORDERED_EVERY = 150, 3000


class Clock:
    """Only the readings in nanoseconds run fast: CPU budgets and time-outs stay in real seconds."""

    skipped_ns = 0

    def install(self):
        monotonic_ns, time_ns = time.monotonic_ns, time.time_ns
        time.monotonic_ns = lambda: monotonic_ns() + self.skipped_ns
        time.time_ns = lambda: time_ns() + self.skipped_ns


# Before the imports below, some of which keep the clock's functions.
CLOCK = Clock()
CLOCK.install()

from opprofd.__main__ import main as opprofd_main  # noqa: E402
from opprofd.analysis.loading import load  # noqa: E402
from opprofd.analysis.window.sequences import shift_clock  # noqa: E402
from opprofd.daemon.attachment.publisher import MAX_BACKLOG, Publisher  # noqa: E402
from opprofd.daemon.sources.base import Source, now_ns  # noqa: E402
from opprofd.daemon.targets.job_id import Basis  # noqa: E402
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, ROLE_WORKER, Process  # noqa: E402
from opprofd.protos.v1.window_pb2 import Window  # noqa: E402


class PlayedProcess:
    def __init__(self, model, pid, role, ends_ns=None):
        self.pid, self.start_ticks, self.ends_ns = pid, 1, ends_ns
        self.process = Process()
        self.process.CopyFrom(model)
        self.process.MergeFrom(Process(pid=pid, start_ticks=1, parent_pid=_NO_SUCH_PID, role=role))

    def owner(self):
        return 0

    def alive(self):
        return self.ends_ns is None or now_ns() < self.ends_ns


class PlayedJob:
    """One lasting trainer. Its brief children are in turn data workers and trainers, as in a sweep."""

    def __init__(self, model):
        self._model = model
        self._numbers = itertools.count()
        self._next_child_ns = 0

    def poll(self):
        if now_ns() < self._next_child_ns:
            return []
        self._next_child_ns, number = now_ns() + _CHILD_EVERY_NS, next(self._numbers)
        role = ROLE_WORKER if number % 2 else ROLE_TRAINER
        ends_ns = now_ns() + _CHILD_LIFE_NS if number else None
        return [PlayedProcess(self._model, _NO_SUCH_PID + 1 + number, role, ends_ns)]

    def owners(self):
        return {0}

    def root_job_id(self, host):
        return "4711"

    def identify(self):
        return Basis.SCHEDULER, "4711", "root"

    def finished(self):
        return False


class SkippingExitWatch:
    def __init__(self):
        self._mortal = []

    def add(self, target):
        self._mortal += [target] if target.ends_ns else []

    def wait(self, timeout_ns):
        CLOCK.skipped_ns += timeout_ns
        ended = [target for target in self._mortal if target.ends_ns <= now_ns()]
        self._mortal = [target for target in self._mortal if target not in ended]
        return ended

    def close(self):
        self._mortal.clear()


class PlayedSource(Source):
    name = "played"
    _novelties = itertools.count(1)

    def __init__(self, profile, store_events):
        self._sampled, self._traced, self._events = profile
        self._turns = itertools.cycle(self._sampled)
        self._store_events = store_events
        self._next_trace_ns = now_ns() + _MINUTE_NS

    def start(self, plan):
        """There is nothing to set up."""

    def close(self):
        """Nor to release."""

    def collect(self, draft, following):
        window, number, is_traced = draft.window, next(self._novelties), now_ns() >= self._next_trace_ns
        played = Window.FromString(self._traced if is_traced else next(self._turns))
        if number % _ORDERED_EVERY > _ORDERED_WINDOWS:
            played.python.ClearField("stack_series")
        by_ns = window.start_unix_ns - played.start_unix_ns
        shift_clock(played, by_ns)
        for backward in played.native.backward_series:
            backward.start_ns += by_ns
        for name in ("host", "attachment_id", "process", "sequence", "duration_ns", "last"):
            played.ClearField(name)
        window.ClearField("stack_table")
        window.MergeFrom(played)
        _add_brief_thread(window, number)
        if is_traced:
            self._next_trace_ns = now_ns() + _TRACE_EVERY_NS
            _add_new_calls(window, number)
            for capture in window.traced.capture_series:
                capture.id = f"{capture.id}-{number}"
                self._store_events(capture.id, self._events)


def _add_brief_thread(window, number):
    table, tid = window.stack_table, 2 * _NO_SUCH_PID + number
    table.strings.append(f"<generated {number}>")
    table.frames.add(function=len(table.strings) - 1, file=len(table.strings) - 1, line=1)
    table.stacks.add(frames=[*table.stacks[-1].frames, len(table.frames) - 1])
    stack = len(table.stacks) - 1
    window.python.stacks.add(tid=tid, thread=f"Thread-{number}", stack=stack, samples=1, wall_ns=20_000_000)
    window.host_figures.threads.add(tid=tid, name="python", cpu_ns=1_000_000)


def _add_new_calls(window, number):
    window.native.operators.add(name=f"compiled_{number}", samples=1, self_ns=10_000_000, total_ns=10_000_000)
    for size in range(_NEW_SHAPES):
        call = window.traced.calls.add()
        call.CopyFrom(window.traced.calls[0])
        call.shapes = f"[[{number},{size}]]"


class PatientPublisher(Publisher):
    """Time stands still while the backlog is long, or the fast clock would outrun the disk and drop intervals."""

    def __init__(self, triggers, sinks):
        self._out = threading.Semaphore(MAX_BACKLOG // 2)
        super().__init__(triggers, [*sinks, lambda _: self._out.release()])

    def publish(self, message):
        super().publish(message)
        self._out.acquire()


def main():
    recorded = load([sys.argv[1]])
    windows = [window for _, window in recorded.windows()]
    traced, events = next((window, events) for _, window, events in recorded.captures())
    sampled = [window.SerializeToString() for window in windows if not window.traced.captures]
    profile = sampled, traced.SerializeToString(), events.encode()

    def sources(settings, store_events):
        return SimpleNamespace(of=lambda _: [PlayedSource(profile, store_events)], close=lambda: None)

    for name, stand_in in {
        "node.node.JobWatcher": lambda *_, **__: PlayedJob(traced.process),
        "node.node.JobSources": sources,
        "node.node.Publisher": PatientPublisher,
        "attachment.attachment.ExitWatch": SkippingExitWatch,
        "attachment.attachment._TICK_NS": 2 * SECOND,
    }.items():
        mock.patch(f"opprofd.daemon.{name}", stand_in).start()
    del sys.argv[1 : sys.argv.index("serve")]
    opprofd_main()


if __name__ == "__main__":
    main()
