"""One process's part of what the poller reads, and the one-off questions of `check` and `ps`."""

from collections import Counter
from dataclasses import replace
from typing import Any

from opprofd.analysis.window import Draft, add_reading
from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.sources.base import Plan, Source, SourceHealth, degraded, off, ok
from opprofd.daemon.sources.nvml.device import Reading
from opprofd.daemon.sources.nvml.numbering import Numbering
from opprofd.daemon.sources.nvml.poller import PERIOD_NS, POLLER, GpuSnapshot, PollListener
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, Gauge
from opprofd.protos.v1.gpu_pb2 import Gpu
from opprofd.protos.v1.inspect_pb2 import (
    SOURCE_STATE_OFF,
)

_FIRST_ANSWER_S = 0.3
_ONE_OFF_ANSWER_S = 8
_HOST_PIDS = "in a container this driver gives host PIDs"
_HOST_PIDS_REMEDY = "run opprofd in the host's PID namespace, or use driver 570 or later"
_DRIVER_LOG = "look for Xid lines in `dmesg`"
# Many healthy devices lack these, so they are mentioned and degrade nothing.
_EXTRAS = {"GPM", "load by process", "XID errors"}


class NvmlSource(Source):
    name = "nvml"

    def __init__(self, target: Target) -> None:
        self._target = target
        self._listener = PollListener(target.pid)
        self._numbering = Numbering(target)
        self._health = ok()
        self._waited = False

    def start(self, plan: Plan) -> None:
        self._listener.snapshots.clear()
        self._update_wishes()
        POLLER.listen(self._listener)

    def collect(self, draft: Draft, following: Plan | None) -> None:
        listener = self._listener
        if not self._waited:
            self._waited = True
            listener.answered.wait(_FIRST_ANSWER_S)
        stuck_in = POLLER.supervise()
        snapshots = [listener.snapshots.popleft() for _ in range(len(listener.snapshots))]
        # A device stays the process's own: after a fault it is no longer listed there, just when it matters.
        listener.uuids |= {r.uuid for s in snapshots for r in s.readings if listener.pid in r.processes}
        faults = self._last_faults() if draft.window.ended and listener.uuids and not stuck_in else []
        if following is None:
            POLLER.forget(listener)
        self._update_wishes()
        if snapshots and (listener.uuids or listener.all_devices):
            self._numbering.update(draft.window, snapshots[-1].readings)
        numbers = self._numbering.numbers(listener.uuids)
        rows: dict[tuple[str, bool], Gpu] = {}
        for snapshot in snapshots + faults:
            for reading in filter(listener.wants, snapshot.readings):
                if numbers and reading.uuid not in numbers and not reading.lost:
                    continue
                if reading.figures or reading.lost or reading.xids or reading.missing:
                    key = reading.uuid, reading.lost
                    if key not in rows:
                        rows[key] = self._add_row(draft, reading, numbers.get(reading.uuid))
                    _write(rows[key], reading, snapshot, self._target.pid)
        if snapshots:
            self._health = _health_of(snapshots[-1], listener)
        health = self._health
        if stuck_in:
            health = degraded(f"the driver did not answer {stuck_in}", _DRIVER_LOG)
        elif not snapshots and (failure := POLLER.failure):
            health = off(*failure.args)
        status = self.add_status(draft, health)
        if health.state != SOURCE_STATE_OFF:
            status.samples = len(snapshots)
            status.expected = max(len(snapshots), draft.window.duration_ns // PERIOD_NS)
            status.cost_cpu_ns = sum(snapshot.cost_cpu_ns for snapshot in snapshots)

    def close(self) -> None:
        POLLER.forget(self._listener)

    def _last_faults(self) -> list[GpuSnapshot]:
        """A fault can end a process before the next reading. Its other figures are no longer the job's."""
        listener = self._listener
        listener.answered.clear()
        listener.answered.wait(2 * PERIOD_NS / SECOND)
        return [
            replace(late, readings=[Reading(r.uuid, r.name, r.lost, xids=r.xids) for r in late.readings])
            for late in list(listener.snapshots)
        ]

    def _update_wishes(self) -> None:
        """Only a trainer falls back on all devices: its workers would repeat them many times over."""
        self._listener.all_devices = not self._listener.uuids and self._target.process.role == ROLE_TRAINER

    def _add_row(self, draft: Draft, reading: Reading, number: int | None) -> Gpu:
        used = reading.uuid in self._listener.uuids
        device = "" if number is None else f"cuda:{number}"
        return draft.window.gpus.add(
            uuid=reading.uuid, name=reading.name, used_by_process=used, lost=reading.lost, device=device
        )


def _write(row: Gpu, reading: Reading, snapshot: GpuSnapshot, pid: int) -> None:
    def add(gauge: Gauge, value: float) -> None:
        add_reading(gauge, value, snapshot.weight_ns, snapshot.unix_ns)

    for name, value in reading.figures.items():
        add(getattr(row, name), value)
    if (memory := reading.processes.get(pid)) is not None:
        add(row.process_memory_bytes, memory)
    if pid in reading.process_utilization:
        add(row.process_utilization, reading.process_utilization[pid])
    for name, held in reading.throttling.items():
        add(_row_with(row.throttling, "name", name).value, held)
    for name, value in reading.gpm.items():
        add(_row_with(row.gpm, "name", name).value, value)
    for xid in reading.xids:
        _row_with(row.xid_errors, "xid", xid).count += 1


def _row_with(table: Any, field: str, key: object) -> Any:
    found = next((row for row in table if getattr(row, field) == key), None)
    return table.add(**{field: key}) if found is None else found


def _health_of(snapshot: GpuSnapshot, listener: PollListener) -> SourceHealth:
    readings = list(filter(listener.wants, snapshot.readings))
    if lost := [reading.uuid for reading in readings if reading.lost]:
        return degraded(f"the driver has lost {', '.join(lost)}", _DRIVER_LOG)
    missing = {figure: cause for reading in readings for figure, cause in reading.missing.items()}
    notes = [_list_missing(missing)] if missing else []
    is_degraded, remedy = bool(missing.keys() - _EXTRAS), ""
    if "no permission" in missing.values():
        remedy = "run opprofd as root"
    if listener.all_devices and not snapshot.pids_are_ours:
        is_degraded, remedy = True, _HOST_PIDS_REMEDY
        notes.insert(0, f"device-level figures only: {_HOST_PIDS}")
    elif listener.all_devices and listener.pid is not None:
        is_degraded = True
        notes.insert(0, "device-level figures only: NVML lists this process on no GPU")
    return (degraded if is_degraded else ok)("; ".join(notes), remedy)


def _list_missing(missing: dict[str, str]) -> str:
    return "without " + ", ".join(f"{figure} ({cause})" for figure, cause in sorted(missing.items()))


def _read_once(listener: PollListener) -> GpuSnapshot:
    POLLER.listen(listener)
    try:
        if not POLLER.supervise():
            listener.answered.wait(_ONE_OFF_ANSWER_S)
    finally:
        POLLER.forget(listener)
    if listener.snapshots:
        return listener.snapshots[-1]
    failure = POLLER.failure or OpprofdError("the NVIDIA driver does not answer", _DRIVER_LOG)
    raise OpprofdError(failure.cause, failure.remedy)


def check(target: Target | None) -> SourceHealth:
    listener = PollListener(target.pid if target else None, all_devices=True)
    snapshot = _read_once(listener)
    listener.all_devices = not any(listener.pid in reading.processes for reading in snapshot.readings)
    health = _health_of(snapshot, listener)
    names = Counter(reading.name or "GPU" for reading in filter(listener.wants, snapshot.readings))
    devices = ", ".join(f"{count} x {name}" for name, count in names.items())
    found = f"{devices}, driver {snapshot.driver_version or 'unknown'}"
    return health._replace(reason=f"{found}; {health.reason}" if health.reason else found)


def gpu_processes() -> dict[int, list[str]]:
    """The UUIDs of the devices that each PID uses. Empty where NVML cannot say."""
    try:
        snapshot = _read_once(PollListener())
    except OpprofdError:
        return {}
    uuids: dict[int, list[str]] = {}
    for reading in snapshot.readings:
        for pid in reading.processes:
            uuids.setdefault(pid, []).append(reading.uuid)
    return uuids


def require_gpu_processes() -> None:
    """Raises why `gpu_processes` can find none, whatever runs."""
    if not _read_once(PollListener()).pids_are_ours:
        raise OpprofdError(_HOST_PIDS, _HOST_PIDS_REMEDY)
