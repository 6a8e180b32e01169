"""Driving the Python and host sources and the job watcher by hand, until they have seen enough."""

import contextlib
import time
from collections import Counter

import psutil

from opprofd.analysis.window import end_unix_ns, role_name
from opprofd.analysis.window.stacks import decode_stacks
from opprofd.daemon.sources.base import Plan, now_ns
from opprofd.daemon.sources.python import PythonSource
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.targets.job import JobWatcher
from opprofd.daemon.targets.target import Target
from tests.support.jobs import wait_until
from tests.support.sources import collect


class Sampling:
    """One source on one process, in abutting windows. Use it in a `with`."""

    def __init__(self, target, source=PythonSource, hz=100):
        self.target = Target(target) if isinstance(target, int) else target
        self.source = source(self.target)
        self.plan = Plan(python_hz=hz)
        self.windows = []
        self._start_ns = now_ns()
        self.source.start(self.plan)

    def cut(self, seconds=0.4, last=False):
        time.sleep(seconds)
        self.windows.append(collect(self.source, self.target, self._start_ns, None if last else self.plan))
        self._start_ns = end_unix_ns(self.windows[-1])
        return self.windows[-1]

    def until(self, condition, what, seconds=0.4):
        """The first new window of which `condition` holds."""
        wait_until(lambda: condition(self.cut(seconds)), what)
        return self.windows[-1]

    def until_samples(self, count):
        self.until(lambda _: sum(window.sources[0].samples for window in self.windows) >= count, "samples")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.source.close()


class Following:
    """A watcher, and every process that it has given."""

    def __init__(self, *pids, **options):
        self.watcher = JobWatcher(pids, take_snapshot, **options)
        self.targets = self.watcher.poll()

    def shape(self):
        """How many living processes there are of each role and rank."""
        self.targets += self.watcher.poll()
        living = [target.process for target in self.targets if target.alive()]
        return Counter((role_name(one.role), one.rank if one.HasField("rank") else None) for one in living)

    def await_shape(self, shape):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.shape() == shape, "the job's shape", timeout=60)
        assert self.shape() == shape

    def of_role(self, role):
        return [target for target in self.targets if role_name(target.process.role) == role]


def rows_in(function, *windows, table="stacks"):
    """The rows whose stack passes through a function of that name, whatever its class."""
    found = []
    for window in windows:
        stacks = decode_stacks(window.stack_table)
        for row in getattr(window.python, table):
            if any(frame.function.rpartition(".")[2] == function for frame in stacks[row.stack]):
                found.append(row)
    return found


def py_spies_under(pid):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.name() == "py-spy" and child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
    return found
