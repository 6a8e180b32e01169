"""NVML on a real GPU that nothing else uses. `pytest -m gpu -s` also prints each call's latency."""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import pytest

from opprofd.analysis.report.gpus import gpu_rows
from opprofd.analysis.window.merge import merge
from opprofd.daemon.sources.nvml.gate import Gate, library_present
from opprofd.daemon.sources.nvml.poller import PERIOD_NS
from opprofd.daemon.sources.nvml.session import NvmlSession
from tests.support.nvml_probe import Probe

pytestmark = pytest.mark.gpu

SETTLING_READINGS, READINGS = 4, 10


@pytest.fixture
def matmul(start_job):
    has_cuda = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    if not library_present() or subprocess.run(has_cuda, capture_output=True).returncode:
        pytest.skip("needs an NVIDIA GPU, and PyTorch with CUDA")
    return start_job("cuda_matmul.py")


def steady_row(probe):
    windows = [probe.window_where(lambda window: window.gpus) for _ in range(SETTLING_READINGS + READINGS)]
    (row,) = gpu_rows(merge(windows[SETTLING_READINGS:]))
    return row


def test_a_matmul_loop_is_busy_and_then_idle(matmul):
    with Probe(os.environ, matmul.pid) as probe:
        busy = steady_row(probe)
        matmul.tell("idle")
        matmul.wait_for("resting")
        idle = steady_row(probe)
    assert busy.pids == [matmul.pid]
    assert f"uuid {busy.uuid}\n" in matmul.finish()
    assert busy.utilization > 0.9 and idle.utilization < 0.1
    assert busy.processes[0].utilization > 0.8
    assert 8192 * 8192 * 4 < busy.processes[0].memory_bytes <= busy.memory_used_bytes
    assert idle.power_watts < busy.power_watts


class TimedGate(Gate):
    def __init__(self):
        super().__init__()
        self.seconds = defaultdict(list)

    def call(self, function, *args, **options):
        start = time.perf_counter()
        result = super().call(function, *args, **options)
        self.seconds[function].append(time.perf_counter() - start)
        return result


def test_the_calls_of_one_reading_fit_in_the_period(matmul):
    gate = TimedGate()
    session = NvmlSession(gate)
    gate.seconds.clear()
    for _ in range(READINGS):
        session.read([lambda reading: matmul.pid in reading.processes])
        time.sleep(PERIOD_NS / 1e9)
    for function, seconds in sorted(gate.seconds.items()):
        print(f"{function:48} median {statistics.median(seconds):.6f} s, longest {max(seconds):.6f} s")
    assert gate.seconds["nvmlDeviceGetUtilizationRates"]
    assert sum(map(sum, gate.seconds.values())) / READINGS < PERIOD_NS / 1e9
    session.close()
    matmul.finish()
