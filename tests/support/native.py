"""Sampling a job's operators by hand, and comparing them with its framework's own profiler."""

import contextlib
import json
import time
from collections import Counter

import psutil
import pytest

from opprofd.analysis.window.merge import merge_all
from opprofd.daemon.sources.base import Plan, now_ns
from opprofd.daemon.sources.native import NativeSource, check
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from tests.support.jobs import wait_until
from tests.support.sources import collect

METHODS = [pytest.param("perf", marks=pytest.mark.privileged), "ptrace"]


def need_method(method):
    if method == "perf" and (item := check(None)).state != SOURCE_STATE_OK:
        pytest.skip(f"needs perf: {item.reason}")


def helpers_of(pid):
    """The running ptrace helpers of a daemon."""
    helpers = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            if "standalone.helper" in child.cmdline():
                helpers.append(child)
    return helpers


class Sampling:
    """A started source. `method` None leaves the choice to it."""

    def __init__(self, pid, method=None, hz=500, never_pause=False):
        need_method(method)
        self.target = Target(pid)
        self.plan = Plan(native_hz=hz)
        self.source = NativeSource(self.target, never_pause=never_pause, force_ptrace=method == "ptrace")
        self.windows = []
        self._start_ns = now_ns()
        self.source.start(self.plan)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.source.close()

    def collect(self, go_on=True):
        window = collect(self.source, self.target, self._start_ns, self.plan if go_on else None)
        self._start_ns += window.duration_ns
        self.windows.append(window)
        return window

    def until(self, condition, what):
        def met():
            time.sleep(0.1)
            self.collect()
            return condition()

        wait_until(met, what)

    def take(self, samples):
        goal = self.samples + samples
        self.until(lambda: self.samples >= goal, f"{samples} samples")

    def find(self, *names):
        self.until(lambda: all(self.self_ns[name] for name in names), f"samples of {names}")

    @property
    def statuses(self):
        return [status for window in self.windows for status in window.sources]

    @property
    def samples(self):
        return sum(status.samples for status in self.statuses)

    @property
    def self_ns(self):
        return Counter({row.name: row.self_ns for row in merge_all(self.windows).native.operators})

    def share(self, name):
        """Of the time that samples stand for."""
        self_ns = self.self_ns
        return self_ns[name] / (self_ns.total() - self_ns["(unsampled)"])


def distance(ours, theirs):
    """The total variation distance between two tables of times."""
    our_total, their_total = sum(ours.values()), sum(theirs.values())
    return sum(abs(ours[name] / our_total - theirs[name] / their_total) for name in {*ours, *theirs}) / 2


def compare_with_profiler(job, burst, method, samples, hz=1000):
    """Samples one burst of tests/jobs/profiled_steps.py. Returns the sampling, its operators and the job's."""
    job.wait_for(f"armed {burst}.")
    with Sampling(job.pid, method, hz) as sampling:
        job.tell(f"go {burst}")
        sampling.take(samples)
        job.tell(f"halt {burst}")
        job.wait_for(f"halted {burst}.")
        sampling.collect(go_on=False)
    job.tell(f"add {burst}")
    job.wait_for(f"armed {burst + 1}.")
    theirs = Counter(json.loads((job.folder / f"expected {burst}").read_text()))
    # The job's table has no rows for the time between operators, such as torch's autograd nodes.
    is_torch = any(name.startswith("aten::") for name in theirs)
    ours = Counter(
        {
            name: ns
            for name, ns in sampling.self_ns.items()
            if name[0] != "(" and ("aten::" in name) == is_torch
        }
    )
    return sampling, ours, theirs
