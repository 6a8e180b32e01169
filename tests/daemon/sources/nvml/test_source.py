"""The NVML source, through the real pynvml and the stand-in library."""

import os
import subprocess
from dataclasses import replace

import pytest

from opprofd.analysis.report.gpus import GpuProcess, XidCount, gpu_rows
from opprofd.analysis.window.merge import merge
from opprofd.daemon.sources.nvml.device import THROTTLE_REASONS, pid_trust
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED, SOURCE_STATE_OFF, SOURCE_STATE_OK
from tests.support import nvml
from tests.support.jobs import wait_until
from tests.support.needs import need_root, need_tool
from tests.support.nvml import GIB, HANG, Gpu, StandIn, uuid_of
from tests.support.nvml_probe import Probe

PID = os.getpid()
OURS = Gpu(processes={PID: 3 * GIB}, samples={PID: 71})


def only_row(*windows):
    (row,) = gpu_rows(merge(windows))
    return row


def has_gpus(window):
    return bool(window.gpus)


def test_every_figure_of_the_process_s_own_device(tmp_path):
    ours = replace(
        OURS,
        processes={PID: 3 * GIB, 7: GIB},
        samples={0: 50, PID: 71, 7: 20},
        throttling=["idle", "sw_power_cap", "hw_thermal"],
        gpm={"sm_busy": 80, "dram_busy": 25, "pcie_rx": 100, "nvlink_tx": 3, "tensor_busy": "nan"},
        xids=[13, 31, 13],
        uncorrected_ecc_errors=2,
    )
    with Probe(StandIn(tmp_path, Gpu(utilization=1, xids=[48]), ours).env, PID) as probe:
        window = probe.window_where(lambda window: window.gpus and window.gpus[0].gpm)
        assert probe.gpu_processes() == {PID: [uuid_of(1)], 7: [uuid_of(1)]}
        check = probe.check()
    row = only_row(*probe.windows)
    assert (row.uuid, row.name, row.pids, row.device_level_only) == (uuid_of(1), ours.name, [PID], False)
    assert (row.utilization, row.memory_utilization) == pytest.approx((0.93, 0.4))
    assert (row.memory_used_bytes, row.memory_total_bytes) == (61 * GIB, 80 * GIB)
    assert (row.power_watts, row.power_limit_watts) == pytest.approx((512, 700))
    assert (row.sm_clock_mhz, row.rated_sm_clock_mhz, row.memory_clock_mhz) == pytest.approx(
        (1755, 1980, 2619)
    )
    assert (row.max_temperature_celsius, row.uncorrected_ecc_errors) == (64, 2)
    assert row.throttling == {"sw_power_cap": 1, "hw_thermal": 1}
    rates = {"pcie_rx_bytes_per_second": 100 * 2**20, "nvlink_tx_bytes_per_second": 3 * 2**20}
    assert row.gpm == pytest.approx({"sm_busy": 0.8, "dram_busy": 0.25, **rates})
    assert row.xid_errors == [XidCount(13, 2), XidCount(31, 1)]
    assert row.processes == [GpuProcess(PID, None, pytest.approx(0.71), 3 * GIB, 3 * GIB)]
    (status,) = window.sources
    assert (status.state, status.reason) == (SOURCE_STATE_OK, "")
    assert status.samples and status.cost_cpu_ns
    assert (check.state, check.detail) == (SOURCE_STATE_OK, f"1 x {ours.name}, driver 570.133.20")


def test_power_comes_from_the_energy_counter(tmp_path):
    gpu = replace(OURS, energy_counter=True, fail={"nvmlDeviceGetPowerUsage": nvml.NOT_SUPPORTED})
    with Probe(StandIn(tmp_path, gpu).env, PID) as probe:
        window = probe.window_where(lambda w: w.gpus and abs(w.gpus[0].power_watts.last - 512) < 5)
    assert window.sources[0].state == SOURCE_STATE_OK


def test_an_unlisted_trainer_gets_labelled_device_figures_and_a_worker_none(tmp_path):
    stand_in = StandIn(tmp_path, Gpu(processes={7: GIB}, samples={7: 90, PID: 90}), Gpu())
    with Probe(stand_in.env, PID) as trainer, Probe(stand_in.env, PID, "ROLE_WORKER") as worker:
        window = trainer.window_where(has_gpus)
        assert not worker.window_where(lambda window: window.sources[0].samples).gpus
        stand_in.set(Gpu(), Gpu(mps={PID: None}))
        trainer.window_where(lambda window: any(gpu.used_by_process for gpu in window.gpus))
    assert [(row.device_level_only, row.processes) for row in gpu_rows([window])] == [(True, [])] * 2
    assert not any(gpu.HasField("process_utilization") for gpu in window.gpus)
    assert window.sources[0].state == SOURCE_STATE_DEGRADED
    assert "device-level" in window.sources[0].reason
    later = only_row(*trainer.windows)
    assert (later.uuid, later.processes) == (uuid_of(1), [GpuProcess(PID, None, None, None, None)])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"samples": {}}, None),
        ({"samples": {PID: 2**32 - 1}}, None),
        ({"samples": {12345678: 90}}, None),
        ({"samples": {7: 90}}, 0),
        ({"samples": {}, "utilization": 0}, 0),
    ],
)
def test_a_process_is_idle_only_on_evidence(tmp_path, change, expected):
    with Probe(StandIn(tmp_path, Gpu(processes={PID: GIB, 7: GIB}, **change)).env, PID) as probe:
        assert only_row(probe.window_where(has_gpus)).processes[0].utilization == expected


@pytest.mark.parametrize(
    ("change", "without", "absent", "reason"),
    [
        ({"mig": True}, (), "utilization", "load (MIG is on)"),
        ({"utilization": 2**31}, (), "utilization", "load (out of range)"),
        ({}, ["nvmlDeviceGetPowerUsage"], "power_watts", "power (not in this driver)"),
        (
            {"fail": {"nvmlDeviceGetClockInfo": nvml.NO_PERMISSION}},
            (),
            "sm_clock_mhz",
            "clocks (no permission)",
        ),
    ],
)
def test_a_call_that_fails_costs_one_value(tmp_path, change, without, absent, reason):
    with Probe(StandIn(tmp_path, replace(OURS, **change), without=without).env, PID) as probe:
        window = probe.window_where(has_gpus)
    row = only_row(window)
    figures = {"utilization", "power_watts", "sm_clock_mhz", "memory_used_bytes", "throttling"}
    assert {name for name in figures if getattr(row, name) is None} == {absent}
    assert window.sources[0].state == SOURCE_STATE_DEGRADED
    assert reason in window.sources[0].reason


def test_an_old_driver_s_functions_are_used(tmp_path):
    newer = [
        "nvmlDeviceGetCurrentClocksEventReasons",
        "nvmlDeviceGetMemoryInfo_v2",
        "nvmlGpmQueryDeviceSupport",
    ]
    with Probe(StandIn(tmp_path, replace(OURS, throttling=["hw_slowdown"]), without=newer).env, PID) as probe:
        window = probe.window_where(has_gpus)
    row = only_row(window)
    assert (row.throttling, row.memory_used_bytes, row.gpm) == ({"hw_slowdown": 1}, 61.5 * GIB, {})
    assert (window.sources[0].state, window.sources[0].reason) == (
        SOURCE_STATE_OK,
        "without GPM (not in this driver)",
    )


def test_every_reason_for_throttling_has_the_header_s_bit(tmp_path):
    stand_in = StandIn(tmp_path, OURS)
    with Probe(stand_in.env, PID) as probe:
        for reason in THROTTLE_REASONS:
            stand_in.set(replace(OURS, throttling=[reason]))
            probe.window_where(lambda w, reason=reason: w.gpus and only_row(w).throttling == {reason: 1})
    assert set(only_row(*probe.windows).throttling) == set(THROTTLE_REASONS)


@pytest.mark.parametrize("code", [nvml.GPU_IS_LOST, nvml.RESET_REQUIRED])
def test_a_lost_gpu_is_reported_and_never_idle(tmp_path, code):
    stand_in = StandIn(tmp_path, OURS)
    with Probe(stand_in.env, PID) as probe:
        probe.window_where(has_gpus)
        stand_in.set(Gpu(fail={"*": code}, xids=[79]))
        probe.window_where(lambda window: any(gpu.xid_errors for gpu in window.gpus))
        window = probe.window_where(has_gpus)
    assert only_row(window).utilization is None
    assert window.sources[0].reason == f"the driver has lost {uuid_of(0)}"
    row = only_row(*probe.windows)
    assert (row.lost, row.pids, row.xid_errors) == (True, [PID], [XidCount(79, 1)])
    assert row.utilization == pytest.approx(0.93)


def test_devices_that_cannot_be_opened_leave_the_others(tmp_path):
    gpus = Gpu(fail={"*": nvml.NO_PERMISSION}), Gpu(fail={"*": nvml.GPU_IS_LOST}), Gpu()
    with Probe(StandIn(tmp_path, *gpus).env, PID) as probe:
        rows = gpu_rows([probe.window_where(has_gpus)])
    assert [(row.uuid, row.lost) for row in rows] == [("(GPU 1)", True), (uuid_of(2), False)]


def test_a_call_that_hangs_is_left_out_until_it_returns(tmp_path):
    stand_in = StandIn(tmp_path, replace(OURS, fail={"nvmlDeviceGetUtilizationRates": HANG}))
    with Probe(stand_in.env, PID) as probe:
        window = probe.window_where(has_gpus)
        assert (only_row(window).utilization, only_row(window).power_watts) == (None, pytest.approx(512))
        reasons = {window.sources[0].reason for window in probe.windows}
        assert {
            "the driver did not answer nvmlDeviceGetUtilizationRates",
            "without load (no answer)",
        } <= reasons
        stand_in.set(OURS)
        window = probe.window_where(lambda window: window.gpus and window.gpus[0].HasField("utilization"))
    assert only_row(window).utilization == pytest.approx(0.93)


def test_a_hang_at_the_start_holds_up_neither_windows_nor_the_exit(tmp_path):
    with Probe(StandIn(tmp_path, OURS, fail={"nvmlInitWithFlags": HANG}).env, PID) as probe:
        window = probe.window_where(lambda window: window.sources[0].state == SOURCE_STATE_DEGRADED)
        assert probe.gpu_processes() == {}
        assert probe.check().detail == "the NVIDIA driver does not answer"
    assert (window.sources[0].reason, len(window.gpus)) == ("the driver did not answer nvmlInit", 0)


def test_nvml_is_let_go_during_a_pause(tmp_path):
    stand_in = StandIn(tmp_path, OURS)
    with Probe(stand_in.env, PID) as probe:
        probe.window_where(has_gpus)
        assert stand_in.in_use
        probe.window(pause=True)
        wait_until(lambda: not stand_in.in_use, "NVML to be shut down")
        stand_in.set(replace(OURS, utilization=10))
        probe.resume()
        assert only_row(probe.window_where(has_gpus)).utilization == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (0, "no NVIDIA GPU"),
        (nvml.GPU_NOT_FOUND, "no NVIDIA GPU"),
        (nvml.DRIVER_NOT_LOADED, "the NVIDIA driver is not loaded"),
        (nvml.VERSION_MISMATCH, "the NVIDIA driver and its library are of different versions"),
        (999, "NVML did not start: NVML error 999"),
    ],
)
def test_off_with_the_cause(tmp_path, code, reason):
    with Probe(StandIn(tmp_path, fail={"nvmlInitWithFlags": code}).env, PID) as probe:
        window = probe.window_where(lambda window: window.sources[0].state == SOURCE_STATE_OFF)
        assert (window.sources[0].reason, probe.check().detail, probe.gpu_processes()) == (reason, reason, {})


def test_off_from_the_first_window_without_the_library(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").touch()  # hides the real one, on a machine that has it
    with Probe({**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}, PID) as probe:
        (status,) = probe.window().sources
    assert (status.state, status.reason, status.remedy) == (SOURCE_STATE_OFF, "no NVIDIA GPU", "")


@pytest.mark.parametrize(
    ("driver", "on_host", "trusted"),
    [
        ("535.104.05", True, (True, True)),
        ("535.104.05", False, (False, False)),
        ("565.57.01", False, (True, False)),
        ("580.65.06", False, (True, True)),
        ("", False, (False, False)),
    ],
)
def test_which_pids_are_trusted(driver, on_host, trusted):
    assert pid_trust(driver, on_host) == trusted


@pytest.mark.privileged
@pytest.mark.parametrize(
    ("driver", "processes"),
    [("535.104.05", []), ("550.54.15", [GpuProcess(1, None, None, GIB, GIB)])],
)
def test_a_host_pid_that_equals_ours_in_a_container(tmp_path, driver, processes):
    need_root()
    container = [need_tool("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("needs PID namespaces")
    stand_in = StandIn(tmp_path, Gpu(processes={1: GIB}, samples={1: 88}), driver=driver)
    with Probe(stand_in.env, launcher=container) as probe:
        window = probe.window_where(has_gpus)
    row = only_row(window)
    assert window.process.pid == 1
    assert (row.utilization, row.device_level_only) == (pytest.approx(0.93), not processes)
    assert row.processes == processes
    assert "host PIDs" in window.sources[0].reason
