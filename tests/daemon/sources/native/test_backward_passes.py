import pytest

from opprofd.analysis.loading import load
from tests.diagnosis.cases import CASES
from tests.support.cli import opprofd
from tests.support.jobs import wait_until
from tests.support.needs import need_root


@pytest.mark.privileged
def test_perf_times_the_backward_passes_of_a_real_job(start_job, tmp_path):
    need_root()
    job, path = CASES["conv_net"].start(start_job), tmp_path / "run.opprof"
    starts, windows = [], []

    def saw_several():
        opprofd("diagnose", job.pid, "-d", 6, "-o", path, "--overwrite", code=None)
        windows[:] = [window for _, window in load([path]).windows()]
        starts[:] = [one.start_ns for window in windows for one in window.native.backward_series]
        return len(starts) > 1

    wait_until(saw_several, "two backward passes")
    job.finish()
    assert starts == sorted(set(starts))
    assert starts[-1] - starts[0] <= sum(window.duration_ns for window in windows)
