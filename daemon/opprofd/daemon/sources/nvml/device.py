"""Reading one device."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from opprofd.common.text import storable
from opprofd.daemon.sources.nvml.gate import OUT_OF_SERVICE, Gate, Return, cause_of

NVML_CLOCK_SM = 1
NVML_CLOCK_MEM = 2
NVML_TEMPERATURE_GPU = 0
NVML_MEMORY_ERROR_TYPE_UNCORRECTED = 1
NVML_VOLATILE_ECC = 0
NVML_DEVICE_MIG_ENABLE = 1

# The bits of nvmlClocksEventReasons. 0x1 says that the GPU is idle, which is no fault.
THROTTLE_REASONS = {
    "clock_setting": 0x2 | 0x100,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "hw_power_brake": 0x80,
    "board_limit": 0x200,
    "reliability": 0x400,
}
_PERCENT, _MIB = 0.01, 2**20
# Our name: the nvmlGpmMetricId_t, and the size of its unit.
_GPM_METRICS = {
    "sm_busy": (2, _PERCENT),
    "sm_occupancy": (3, _PERCENT),
    "tensor_busy": (5, _PERCENT),
    "dram_busy": (10, _PERCENT),
    "pcie_tx_bytes_per_second": (20, _MIB),
    "pcie_rx_bytes_per_second": (21, _MIB),
    "nvlink_rx_bytes_per_second": (60, _MIB),
    "nvlink_tx_bytes_per_second": (61, _MIB),
}
# Counters move every 100 ms, so a shorter difference is noise; a longer one spans a pause of ours.
_SHORTEST_DIFFERENCE_S, _LONGEST_DIFFERENCE_S = 0.2, 5.0
_TRANSLATES_LIST_FROM, _TRANSLATES_SAMPLES_FROM = 550, 570  # driver branches


class PidTrust(NamedTuple):
    """Whether the PIDs that NVML gives are the ones that this daemon sees.

    Outside the host's PID namespace that depends on the driver, and a host PID can equal one of ours by chance.
    """

    process_list: bool
    samples: bool


def pid_trust(driver_version: str, on_host: bool) -> PidTrust:
    major = driver_version.partition(".")[0]
    branch = int(major) if major.isdecimal() else 0
    return PidTrust(on_host or branch >= _TRANSLATES_LIST_FROM, on_host or branch >= _TRANSLATES_SAMPLES_FROM)


@dataclass
class Reading:
    """One device at one moment. What NVML did not give is left out, and its cause is in `missing`."""

    uuid: str
    name: str
    lost: bool = False
    processes: dict[int, int | None] = field(default_factory=dict)
    """The memory that each holds, by PID as we see it."""
    process_utilization: dict[int, float] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    """By the name of the Gpu message's field."""
    throttling: dict[str, bool] = field(default_factory=dict)
    gpm: dict[str, float] = field(default_factory=dict)
    xids: list[int] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)


class Device:
    def __init__(self, gate: Gate, index: int, handle: Any, trust: PidTrust) -> None:
        self._gate = gate
        self._trust = trust
        self.index = index
        self.handle = handle
        self._reading = Reading("", "")
        self._uuid = self._name = ""
        self._energy: tuple[float, int] | None = None
        self._last_seen_us = 0
        self._gpm_samples: list[Any] = []
        self._gpm_taken_s = -math.inf

    def begin(self) -> Reading:
        """A new reading, with the device's name and its processes."""
        reading = self._reading = Reading("", "")
        self._uuid = self._uuid or storable(self._ask("nvmlDeviceGetUUID") or "")
        self._name = self._name or storable(self._ask("nvmlDeviceGetName") or "")
        reading.uuid, reading.name = self._uuid or f"(GPU {self.index})", self._name
        listed = self._ask("nvmlDeviceGetComputeRunningProcesses", figure="processes")
        if listed is not None and self._trust.process_list:
            # The clients of an MPS server are in a list of their own, and a container may not see the server.
            for process in listed + (self._ask("nvmlDeviceGetMPSComputeRunningProcesses") or []):
                reading.processes.setdefault(process.pid, process.usedGpuMemory)
            reading.processes.pop(0, None)
        return reading

    def measure(self) -> None:
        """Adds the figures to the reading that `begin` gave."""
        self._read_load()
        self._read_memory()
        self._read_power()
        self._read_clocks()
        self._read_process_load()
        self._read_gpm()
        if self._ask("nvmlDeviceGetTemperatureV", NVML_TEMPERATURE_GPU, keep="temperature_celsius") is None:
            self._ask("nvmlDeviceGetTemperature", NVML_TEMPERATURE_GPU, keep="temperature_celsius")
        errors = NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC
        self._ask("nvmlDeviceGetTotalEccErrors", *errors, keep="uncorrected_ecc_errors")

    def close(self) -> None:
        for sample in self._gpm_samples:
            self._gate.call("nvmlGpmSampleFree", sample)

    def _ask(self, function: str, *args: Any, figure: str = "", keep: str = "", unit: float = 1) -> Any:
        """`figure` is what goes missing if the call fails, and `keep` the field that takes its result."""
        if self._reading.lost:
            return None
        result = self._gate.call(function, self.handle, *args, device_index=self.index)
        if self._gate.code in OUT_OF_SERVICE:
            self._reading.lost = True
        elif self._gate.code != Return.SUCCESS and figure:
            self._reading.missing[figure] = cause_of(self._gate.code)
        elif result is not None and keep:
            self._reading.figures[keep] = result * unit
        return result

    def _read_load(self) -> None:
        rates = self._ask("nvmlDeviceGetUtilizationRates", figure="load")
        if rates is None:
            if (self._ask("nvmlDeviceGetMigMode") or [None])[0] == NVML_DEVICE_MIG_ENABLE:
                self._reading.missing["load"] = "MIG is on"
        elif max(rates.gpu, rates.memory) > 100:
            self._reading.missing["load"] = "out of range"
        else:
            self._reading.figures.update(utilization=rates.gpu / 100, memory_utilization=rates.memory / 100)

    def _read_memory(self) -> None:
        # The first version counts the driver's own reserve as used, which nvidia-smi does not.
        memory = self._ask("nvmlDeviceGetMemoryInfo", self._gate.nvml.nvmlMemory_v2)
        memory = memory or self._ask("nvmlDeviceGetMemoryInfo", figure="memory")
        if memory is not None:
            self._reading.figures.update(memory_used_bytes=memory.used, memory_total_bytes=memory.total)

    def _read_power(self) -> None:
        """From the energy counter where there is one, since that misses no burst between readings."""
        before, millijoules = self._energy, self._ask("nvmlDeviceGetTotalEnergyConsumption")
        now_s = time.monotonic()
        self._energy = None if millijoules is None else (now_s, millijoules)
        if before and millijoules and millijoules > before[1] and _is_usable(now_s - before[0]):
            self._reading.figures["power_watts"] = (millijoules - before[1]) / 1000 / (now_s - before[0])
        else:
            self._ask("nvmlDeviceGetPowerUsage", figure="power", keep="power_watts", unit=0.001)
        self._ask("nvmlDeviceGetEnforcedPowerLimit", keep="power_limit_watts", unit=0.001)

    def _read_clocks(self) -> None:
        self._ask("nvmlDeviceGetClockInfo", NVML_CLOCK_SM, figure="clocks", keep="sm_clock_mhz")
        self._ask("nvmlDeviceGetClockInfo", NVML_CLOCK_MEM, keep="memory_clock_mhz")
        self._ask("nvmlDeviceGetMaxClockInfo", NVML_CLOCK_SM, keep="rated_sm_clock_mhz")
        bits = self._ask("nvmlDeviceGetCurrentClocksEventReasons")
        if bits is None:
            bits = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons", figure="throttling")
        if bits is not None:
            self._reading.throttling = {name: bool(bits & mask) for name, mask in THROTTLE_REASONS.items()}

    def _read_process_load(self) -> None:
        reading = self._reading
        if not reading.processes:
            return
        if not self._trust.samples:
            reading.missing["load by process"] = "the driver gives host PIDs"
            return
        # From 0 the driver would replay its whole buffer, which lags.
        recent_us = round((time.time() - _LONGEST_DIFFERENCE_S) * 1e6)
        samples = self._ask("nvmlDeviceGetProcessUtilization", max(self._last_seen_us, recent_us))
        if samples is None and self._gate.code != Return.NOT_FOUND:
            reading.missing["load by process"] = cause_of(self._gate.code)
            return
        percents: dict[int, list[int]] = defaultdict(list)
        for sample in samples or ():
            if sample.pid:
                self._last_seen_us = max(self._last_seen_us, sample.timeStamp)
                percents[sample.pid].append(sample.smUtil)
        # An idle process has no sample. But so has each when nothing is new, or is under another PID.
        if reading.figures.get("utilization") == 0 or (
            percents and percents.keys() <= reading.processes.keys()
        ):
            reading.process_utilization = dict.fromkeys(reading.processes.keys() - percents.keys(), 0.0)
        for pid in percents.keys() & reading.processes.keys():
            if valid := [percent for percent in percents[pid] if percent <= 100]:
                reading.process_utilization[pid] = fmean(valid) / 100

    def _read_gpm(self) -> None:
        if not self._gpm_samples:
            support = self._ask("nvmlGpmQueryDeviceSupport")
            if support is None or not support.isSupportedDevice:
                self._reading.missing["GPM"] = cause_of(self._gate.code or Return.NOT_SUPPORTED)
                return
        while len(self._gpm_samples) < 2:
            if (sample := self._gate.call("nvmlGpmSampleAlloc")) is None:
                return
            self._gpm_samples.append(sample)
        self._gpm_samples.reverse()
        before_s, self._gpm_taken_s = self._gpm_taken_s, time.monotonic()
        if self._ask("nvmlGpmSampleGet", self._gpm_samples[1], figure="GPM") is None:
            self._gpm_taken_s = -math.inf
        elif _is_usable(self._gpm_taken_s - before_s):
            self._compare_gpm_samples()

    def _compare_gpm_samples(self) -> None:
        request = self._gate.nvml.c_nvmlGpmMetricsGet_t()
        request.version = self._gate.nvml.NVML_GPM_METRICS_GET_VERSION
        request.numMetrics = len(_GPM_METRICS)
        request.sample1, request.sample2 = self._gpm_samples
        for metric, (metric_id, _) in zip(request.metrics, _GPM_METRICS.values(), strict=False):
            metric.metricId = metric_id
        if self._gate.call("nvmlGpmMetricsGet", request, device_index=self.index) is None:
            self._reading.missing["GPM"] = cause_of(self._gate.code)
            return
        for metric, (name, (_, unit)) in zip(request.metrics, _GPM_METRICS.items(), strict=False):
            if metric.nvmlReturn == Return.SUCCESS and 0 <= metric.value < math.inf:
                self._reading.gpm[name] = metric.value * unit


def _is_usable(difference_s: float) -> bool:
    return _SHORTEST_DIFFERENCE_S <= difference_s <= _LONGEST_DIFFERENCE_S
