"""NVML figures, from the stand-in library through a real daemon to its clients."""

import signal

import pytest

from opprofd.client import Client
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED
from tests.support.cli import Served, opprofd_json
from tests.support.nvml import GIB, HANG, Gpu, StandIn, uuid_of
from tests.support.running import Running


def windows_of(client, attachment):
    return (window for response in client.stream(attachment.id) for window in response.windows)


def test_figures_reach_a_grpc_client(start_job, tmp_path):
    job = start_job("numpy_loop.py")
    nvml = StandIn(tmp_path, Gpu(utilization=2), Gpu(processes={job.pid: 3 * GIB}, samples={job.pid: 71}))
    with Served(env=nvml.env) as daemon, Client(daemon.address) as client:
        windows = windows_of(client, client.attach(job.pid))
        (gpu,) = next(window for window in windows if window.gpus).gpus
        listed = next(row for row in client.processes().processes if row.process.pid == job.pid)
        checked = next(item for item in client.check(job.pid).items if item.name == "nvml")
    assert (gpu.uuid, gpu.used_by_process, listed.gpu_uuids) == (uuid_of(1), True, [uuid_of(1)])
    assert (gpu.utilization.last, gpu.process_utilization.last, gpu.power_watts.last) == (0.93, 0.71, 512)
    assert (gpu.memory_used_bytes.last, gpu.process_memory_bytes.last) == (61 * GIB, 3 * GIB)
    assert checked.detail.startswith("1 x NVIDIA H100")
    job.finish()


def test_figures_reach_the_report_and_its_recording(start_job, tmp_path):
    job = start_job("numpy_loop.py")
    nvml = StandIn(tmp_path, Gpu(processes={job.pid: GIB}, throttling=["sw_thermal"]))
    with Running("attach", job.pid, "--jsonl", "-o", tmp_path / "run.opprof", env=nvml.env) as attach:
        attach.wait_until(lambda: any(report["gpus"] for report in attach.reports()), "GPU figures")
        attach.finish(signal_number=signal.SIGINT)
    (gpu,) = opprofd_json("report", tmp_path / "run.opprof")["gpus"]
    assert (gpu["uuid"], gpu["name"], gpu["pids"]) == (uuid_of(0), Gpu.name, [job.pid])
    assert (gpu["utilization"], gpu["memory_used_bytes"], gpu["power_watts"]) == pytest.approx(
        (0.93, 61 * GIB, 512)
    )
    assert gpu["throttling"] == {"sw_thermal": 1}
    job.finish()


def test_a_driver_that_hangs_harms_no_other_source(start_job, tmp_path):
    job = start_job("numpy_loop.py")
    nvml = StandIn(tmp_path, Gpu(), fail={"nvmlInitWithFlags": HANG})

    def stuck(window):
        return any(
            status.name == "nvml" and status.state == SOURCE_STATE_DEGRADED for status in window.sources
        )

    with Served(env=nvml.env) as daemon, Client(daemon.address) as client:
        windows = windows_of(client, client.attach(job.pid))
        window = next(window for window in windows if stuck(window) and window.python.stacks)
        assert client.detach_all()
    assert window.host_figures.observed_ns and not window.gpus
    assert daemon.process.returncode == 0
    job.finish()
