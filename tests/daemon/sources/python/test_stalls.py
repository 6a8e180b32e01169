"""After a stall of ours, no period is over-sampled.

The job goes from one function to another as the stall ends. Neither may then get more time than it had.
"""

import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.analysis.window import end_unix_ns
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.python.batch import Batch
from opprofd.daemon.sources.python.formats import ThreadKey, ThreadSamples
from opprofd.daemon.sources.python.pyspy import PySpy
from opprofd.daemon.sources.python.run import SpyOutput, SpyRun
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OK
from tests.support.jobs import wait_until
from tests.support.stacks import Sampling, py_spies_under, rows_in

STALL_S = 2.5
NOISE_NS = 700 * MS


def wall_ns(function, windows):
    return sum(row.wall_ns for row in rows_in(function, *windows))


def switch(job):
    switched_ns = now_ns()
    job.tell("switch")
    return switched_ns


@pytest.mark.parametrize("reason", ["suspended", "kept from running"])
def test_the_burst_in_which_py_spy_catches_up_goes_to_no_stack(start_job, reason):
    job = start_job("two_halves.py")
    with Sampling(job.pid, hz=50) as sampling:
        (spy,) = py_spies_under(os.getpid())
        wait_until(lambda: len(spy.threads()) >= 3, "py-spy's last thread")
        spy.suspend()
        time.sleep(STALL_S)
        switched_ns = switch(job)
        spy.resume()
        if reason != "suspended":  # with the event taken, it looks like a wait for a core
            os.waitid(os.P_PID, spy.pid, os.WCONTINUED)
        stalled = sampling.cut()
        later = sampling.until(
            lambda window: window.sources[0].state == SOURCE_STATE_OK, "sampling to resume"
        )
    (status,) = stalled.sources
    assert status.state == SOURCE_STATE_DEGRADED and reason in status.reason
    assert status.dropped >= 50 * STALL_S and not stalled.python.stack_series
    assert 0 < wall_ns("after", sampling.windows) <= end_unix_ns(later) - switched_ns
    job.finish()


@pytest.mark.parametrize(
    ("owner", "method"),
    [(PySpy, "__init__"), (SpyRun, "await_start"), (SpyRun, "stop")],
    ids=["before the next run", "as it starts", "while both run"],
)
def test_a_stall_as_one_run_takes_over_shifts_no_time(start_job, monkeypatch, owner, method):
    job, switched_ns, original = start_job("two_halves.py"), [], getattr(owner, method)

    def held_up(*arguments):
        if not switched_ns:
            time.sleep(STALL_S)
            switched_ns.append(switch(job))
        return original(*arguments)

    with Sampling(job.pid, hz=100) as sampling:
        monkeypatch.setattr(owner, method, held_up)
        for seconds in (0.3, 1, 0.3):
            window = sampling.cut(seconds)
    windows = sampling.windows
    assert all(wall_ns("<module>", [one]) <= one.duration_ns for one in windows)
    assert wall_ns("before", windows) == pytest.approx(
        switched_ns[0] - windows[0].start_unix_ns, abs=NOISE_NS
    )
    assert wall_ns("after", windows) == pytest.approx(end_unix_ns(window) - switched_ns[0], abs=NOISE_NS)
    job.finish()


@given(st.lists(st.integers(0, 2), min_size=1), st.integers(0, 20), st.integers(1, 9))
def test_the_two_parts_of_a_batch_hold_each_sample_once(series, failed, second):
    thread = ThreadSamples(ThreadKey(1, 0, "main"), [(), (), ()], series)
    batch = Batch(SpyOutput([thread], failed, False), 0, 10 * SECOND, 50)
    parts = [batch.between(0, second * SECOND).output, batch.between(second * SECOND, 10 * SECOND).output]
    assert [index for part in parts for thread in part.threads for index in thread.series] == series
    assert sum(part.failed for part in parts) == failed
