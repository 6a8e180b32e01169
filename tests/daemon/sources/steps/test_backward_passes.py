"""PyTorch's counter of backward passes, which counts steps where perf is barred."""

import bisect
import os
import random
import signal
import sys
from contextlib import closing
from itertools import accumulate

import pytest

from opprofd.analysis.loading import load
from opprofd.analysis.window import Draft
from opprofd.analysis.window.merge import merge_all
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import ok
from opprofd.daemon.sources.steps.backward_passes import POLL_NS, PassTimer, find_counter
from opprofd.protos.v1.window_pb2 import Window
from tests.support.cli import opprofd, opprofd_json, source
from tests.support.jobs import JOBS, wait_until

WITHOUT_PERF = (sys.executable, JOBS / "seccomp.py")


def timed(readings):
    timer, windows = PassTimer(), []
    for index, reading in enumerate(readings, 1):
        timer.add(*reading)
        if index % 40 == 0 or index == len(readings):
            windows.append(Window())
            timer.move_to(windows[-1].steps.backward_passes)
    for times in (window.steps.backward_passes for window in windows):
        assert sum(run.steps for run in times.run_series) == times.durations.count
    return merge_all(windows).steps.backward_passes


@pytest.mark.parametrize("stall_ns", [0, 3 * SECOND // 2])
@pytest.mark.parametrize("pass_ms", [2, 17, 49, 50, 130, 900, 2600, 5000])
def test_the_mean_is_within_2_percent_in_12_seconds(pass_ms, stall_ns):
    known = 0
    for seed in range(30):
        chance = random.Random(seed)
        gaps = (pass_ms * MS * chance.uniform(0.99, 1.01) for _ in range(14_000 // pass_ms + 2))
        passes = list(accumulate(gaps, initial=-chance.random() * pass_ms * MS))
        polls = accumulate(POLL_NS + chance.randrange(2 * MS) for _ in range(12 * SECOND // POLL_NS))
        stall_at = chance.uniform(0, 12) * SECOND
        times = timed([(ns, bisect.bisect(passes, ns)) for ns in polls if not 0 < ns - stall_at < stall_ns])
        if times.durations.count:
            known += 1
            assert times.durations.total_ns / times.durations.count == pytest.approx(pass_ms * MS, rel=0.02)
    assert known >= (20 if stall_ns else 30)


def test_a_counter_that_no_engine_could_have_moved_is_not_believed():
    values = [0, 1, 2, 2**63, 5, 6, 7, 8]
    times = timed([(index * POLL_NS, value) for index, value in enumerate(values)])
    assert (times.durations.count, times.durations.total_ns) == (3, 3 * POLL_NS)


def test_time_is_observed_from_the_first_pass_and_after_the_last():
    times = timed([(index * POLL_NS, min(max(index - 100, 0), 21)) for index in range(201)])
    assert (times.durations.count, times.observed_ns // POLL_NS) == (20, 99)


@pytest.mark.parametrize("sleep_ms", [2, 400])
def test_with_perf_barred_the_passes_are_those_of_the_jobs_log(start_job, tmp_path, sleep_ms):
    job, path = start_job("accumulating.py", sleep_ms), tmp_path / "run.opprof"
    report = opprofd_json("attach", job.pid, "-d", 5, "--never-pause", "-o", path, launcher=WITHOUT_PERF)
    logged = [int(line.split()[1]) for line in job.finish().splitlines() if line.startswith("pass")]
    steps = report["steps"]
    assert (steps["method"], steps["unit"]) == ("counted", "backward pass")
    assert source(report, "steps")["state"] == "ok"
    runs = [run for _, window in load([path]).windows() for run in window.steps.backward_passes.run_series]
    since_ns = runs[0].end_unix_ns - runs[0].duration_ns
    first, last = (
        min(range(len(logged)), key=lambda index: abs(logged[index] - ns))
        for ns in (since_ns, runs[-1].end_unix_ns)
    )
    assert steps["count"] == pytest.approx(last - first, rel=0.02)
    # Each end may be off by a poll, which counts for more here than in 12 s.
    assert steps["count"] * steps["mean_ms"] * MS == pytest.approx(
        logged[last] - logged[first], abs=3 * POLL_NS
    )


def test_passes_are_counted_again_after_an_exec(start_job):
    job = start_job("accumulating.py", 2)
    with closing(find_counter(job.pid, ok())) as counter:

        def counts():
            draft = Draft()
            counter.write(draft, last=False)
            return draft.window.steps.backward_passes.durations.count

        wait_until(counts, "passes")
        os.kill(job.pid, signal.SIGHUP)
        job.wait_for("ready", 2)
        counts()
        wait_until(counts, "the new program's passes")


def test_without_perf_and_pytorch_there_is_no_figure_and_a_remedy(start_job):
    job = start_job("numpy_loop.py")
    output = opprofd("attach", job.pid, "-d", 1, "--never-pause", launcher=WITHOUT_PERF).stdout
    assert "--trace" in output and "watchpoint" in output
    job.finish()
