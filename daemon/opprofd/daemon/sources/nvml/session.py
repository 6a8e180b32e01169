"""NVML from its start to its shutdown: finding the devices, and reading them all."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from opprofd.common.errors import OpprofdError
from opprofd.common.text import storable
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.nvml.device import Device, Reading, pid_trust
from opprofd.daemon.sources.nvml.gate import NO_GPU, OUT_OF_SERVICE, Gate, Return, cause_of

NVML_EVENT_TYPE_XID_CRITICAL_ERROR = 0x8
_MAX_EVENTS_PER_READ = 256


class NvmlSession:
    def __init__(self, gate: Gate) -> None:
        gate.open()
        self._gate = gate
        self._devices: list[Device] = []
        self._lost_from_start: list[int] = []
        self._no_xids: dict[int, str] = {}
        self.driver_version = storable(gate.call("nvmlSystemGetDriverVersion") or "")
        self.trust = pid_trust(self.driver_version, procfs.in_host_pid_namespace())
        self._events = gate.call("nvmlEventSetCreate")
        no_events = cause_of(gate.code)
        count = gate.call("nvmlDeviceGetCount")
        for index in range(count or 0):
            handle = gate.call("nvmlDeviceGetHandleByIndex", index, device_index=index)
            if handle is not None:  # a cgroup hides the devices of other jobs
                self._devices.append(Device(gate, index, handle, self.trust))
                if cause := (no_events if self._events is None else self._watch_xids(index, handle)):
                    self._no_xids[index] = cause
            elif gate.code in OUT_OF_SERVICE:
                self._lost_from_start.append(index)
        if not self._devices and not self._lost_from_start:
            cause = NO_GPU.cause if count == 0 else f"no GPU can be opened: {cause_of(gate.code)}"
            self.close()
            raise OpprofdError(cause, "" if count == 0 else "see what `nvidia-smi` says")

    def read(self, wishes: Sequence[Callable[[Reading], bool]]) -> list[Reading]:
        """Every device's processes and faults, and the figures of those that anyone wants."""
        readings = {}
        for device in self._devices:
            reading = readings[_address(device.handle)] = device.begin()
            if any(wants(reading) for wants in wishes):
                device.measure()
            if device.index in self._no_xids:
                reading.missing["XID errors"] = self._no_xids[device.index]
        # Last, since an event that has been taken cannot be read again after a hang.
        for _ in range(_MAX_EVENTS_PER_READ if self._events is not None else 0):
            event = self._gate.call("nvmlEventSetWait", self._events, 0)
            if event is None:
                break
            source = readings.get(_address(event.device))
            if source and event.eventType == NVML_EVENT_TYPE_XID_CRITICAL_ERROR and event.eventData < 2**31:
                source.xids.append(event.eventData)
        lost = [Reading(f"(GPU {index})", "", lost=True) for index in self._lost_from_start]
        return [*readings.values(), *lost]

    def close(self) -> None:
        for device in self._devices:
            device.close()
        if self._events is not None:
            self._gate.call("nvmlEventSetFree", self._events)
        self._gate.call("nvmlShutdown")

    def _watch_xids(self, index: int, handle: Any) -> str:
        """Gives the cause if it cannot."""
        xid = NVML_EVENT_TYPE_XID_CRITICAL_ERROR
        supported = self._gate.call("nvmlDeviceGetSupportedEventTypes", handle, device_index=index)
        if not (supported or 0) & xid:
            return cause_of(self._gate.code or Return.NOT_SUPPORTED)
        self._gate.call("nvmlDeviceRegisterEvents", handle, xid, self._events, device_index=index)
        return cause_of(self._gate.code) if self._gate.code else ""


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
