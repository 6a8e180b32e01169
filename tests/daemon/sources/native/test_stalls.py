"""Samples that are taken after a stall of ours stand for none of the time before."""

import time

import pytest

from opprofd.common.units import MS
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.native.drain import DRAIN_THREAD
from tests.support.jobs import wait_until
from tests.support.native import METHODS, Sampling


@pytest.mark.parametrize("method", METHODS)
def test_the_time_for_which_the_buffer_was_full_is_unsampled(start_job, method):
    job = start_job("two_halves.py")
    with Sampling(job.pid, method, hz=1000) as sampling:
        sampling.take(20)
        with DRAIN_THREAD.lock:
            until_ns = procfs.process_cpu_ns(job.pid) + 1000 * MS
            wait_until(lambda: procfs.process_cpu_ns(job.pid) > until_ns, "a second of work")
            windows = [sampling.collect()]
            began_ns = procfs.process_cpu_ns(job.pid)
        time.sleep(0.2)
        windows.append(sampling.collect())
        used_ns = procfs.process_cpu_ns(job.pid) - began_ns
    stalled, following = ({row.name: row.self_ns for row in one.native.operators} for one in windows)
    assert stalled["(unsampled)"] > 300 * MS
    following.pop("(unsampled)", None)
    assert sum(following.values()) < used_ns + 60 * MS
    job.finish()
