"""Counting a job's steps, and comparing them with its own log of `step UNIX_TIME` lines."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from opprofd.common.units import SECOND
from opprofd.daemon.sources.base import Plan, now_ns
from opprofd.daemon.sources.steps import StepsSource
from opprofd.daemon.targets.target import Target
from tests.support.jobs import JOBS, wait_until
from tests.support.sources import collect


class Comparison(NamedTuple):
    steps: int
    logged_steps: int
    mean_s: float
    logged_mean_s: float


def logged(text, word="step"):
    return [float(mark) for mark in re.findall(rf"(?m)^{word} (\S+)\n", text)]


def compare(runs, marks):
    """Over the period of the runs, whose ends are moved to the nearest marks of the log."""
    ends = runs[0].end_unix_ns - runs[0].duration_ns, runs[-1].end_unix_ns
    first, last = (min(range(len(marks)), key=lambda at: abs(marks[at] - ns / SECOND)) for ns in ends)
    steps = sum(run.steps for run in runs)
    mean_s = sum(run.duration_ns for run in runs) / steps / SECOND
    return Comparison(steps, last - first, mean_s, (marks[last] - marks[first]) / max(last - first, 1))


def marked_line(script, name):
    """The unit of the line that has the comment `# counted: NAME`."""
    lines = (JOBS / script).read_text().splitlines()
    return f"{script}:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# counted: {name}'))}"


def watchpoints_of(pid):
    """How many it holds, going by the size of its perf rings."""
    spans = re.findall(r"(?m)^(\w+)-(\w+) .*\[perf_event\]$", Path(f"/proc/{pid}/maps").read_text())
    return sum(
        int(end, 16) - int(start, 16) == (64 << 10) + os.sysconf("SC_PAGESIZE") for start, end in spans
    )


class Counting(contextlib.AbstractContextManager):
    """The source of steps alone, on one process."""

    def __init__(self, pid, step="", framework=""):
        self.target = Target(pid)
        self.target.process.framework = framework
        self.source = StepsSource(self.target, step)
        self.windows = []
        self._start_ns = now_ns()
        self.source.start(Plan())

    def __exit__(self, *_):
        self.source.close()

    def cut(self, last=False):
        start_ns, self._start_ns = self._start_ns, now_ns()
        self.windows.append(collect(self.source, self.target, start_ns, None if last else Plan()))
        return self.windows[-1].sources[0]

    def units(self, inner=False):
        return list(dict.fromkeys(loop.unit for loop in self._loops(inner)))

    def runs(self, unit=None, inner=False):
        return [
            run for loop in self._loops(inner) if unit in (None, loop.unit) for run in loop.times.run_series
        ]

    def wait_for(self, steps, unit=None):
        def enough():
            time.sleep(0.2)
            self.cut()
            return sum(run.steps for run in self.runs(unit)) >= steps

        wait_until(enough, f"{steps} steps")

    def wait_for_reason(self):
        return wait_until(
            lambda: time.sleep(0.2) or (self.cut().reason and self.windows[-1].sources[0]), "a reason"
        )

    def assert_agrees(self, read_log, word="step", unit=None, inner=False):
        """The log has as many steps in the same period. Which mark is the nearest may be off by one."""
        runs = self.runs(unit, inner)
        wait_until(lambda: logged(read_log(), word)[-1] * SECOND > runs[-1].end_unix_ns, "the log")
        found = compare(runs, logged(read_log(), word))
        assert abs(found.steps - found.logged_steps) <= 1, found

    def _loops(self, inner):
        return [loop for window in self.windows for loop in window.steps.loops if loop.inner == inner]
