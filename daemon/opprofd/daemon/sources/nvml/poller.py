"""The thread that talks to NVML, so that no other ever waits for the driver.

A call can hang for good when a GPU fails. No lock is held across one, and a thread that is stuck is
replaced by one that leaves that call out. NVML is shut down when nobody listens, since an open handle
stands in the way of resetting a GPU or changing its MIG layout.
"""

import logging
import random
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from opprofd.common.errors import OpprofdError
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.nvml.device import Reading
from opprofd.daemon.sources.nvml.gate import NO_GPU, Gate, NvmlCall, library_present
from opprofd.daemon.sources.nvml.session import NvmlSession

PERIOD_NS = 500 * MS
_JITTER = 0.2  # so that a periodic loop is not read in phase
_HANG_S = 5
_LINGER_NS = 5 * SECOND
_RETRY_NS = 10 * SECOND
_MAX_STUCK_THREADS = 4
_MAX_WAITING_SNAPSHOTS = 600

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuSnapshot:
    unix_ns: int
    weight_ns: int
    """The time that it stands for."""
    cost_cpu_ns: int
    """Each listener's part."""
    driver_version: str
    pids_are_ours: bool
    readings: list[Reading]


@dataclass(eq=False)
class PollListener:
    """Gets every snapshot, with the figures of the devices that `pid` uses or `uuids` names, or of all."""

    pid: int | None = None
    uuids: frozenset[str] = frozenset()
    all_devices: bool = False
    snapshots: deque[GpuSnapshot] = field(default_factory=lambda: deque(maxlen=_MAX_WAITING_SNAPSHOTS))
    answered: threading.Event = field(default_factory=threading.Event)
    """Set once there is a snapshot, or a reason why not."""

    def wants(self, reading: Reading) -> bool:
        return self.all_devices or reading.uuid in self.uuids or self.pid in reading.processes


@dataclass(eq=False)
class _Worker:
    gate: Gate | None = None
    stuck_in: NvmlCall | None = None


class Poller:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: set[PollListener] = set()
        self._worker: _Worker | None = None
        self._hung: set[NvmlCall] = set()
        self.failure: OpprofdError | None = None
        """Why NVML cannot be used at all."""
        self._failed_unix_ns = 0

    def listen(self, listener: PollListener) -> None:
        with self._lock:
            self._listeners.add(listener)
        self.supervise()
        if self.failure:
            listener.answered.set()

    def forget(self, listener: PollListener) -> None:
        with self._lock:
            self._listeners.discard(listener)

    def supervise(self) -> str | None:
        """Starts or replaces the thread as needed. Gives the function in which it was found stuck."""
        with self._lock:
            worker, now = self._worker, now_ns()
            if worker is None:
                if self._listeners and (not self.failure or now - self._failed_unix_ns > _RETRY_NS):
                    self._start_worker()
                return None
            calling = worker.gate.calling if worker.gate else None
            if calling is None or time.monotonic() - calling[1] < _HANG_S:
                return None
            call = calling[0]
            if call.function != "nvmlInit" and len(self._hung) < _MAX_STUCK_THREADS:
                worker.stuck_in = call
                self._hung.add(call)
                self._start_worker()
            return call.function

    def _start_worker(self) -> None:
        if not library_present():
            self._worker, self.failure, self._failed_unix_ns = None, NO_GPU, now_ns()
            return
        self._worker = _Worker()
        threading.Thread(target=self._run, args=(self._worker,), name="nvml", daemon=True).start()

    def _run(self, worker: _Worker) -> None:
        failure = None
        try:
            worker.gate = Gate(self._hung)
            session = NvmlSession(worker.gate)
            try:
                self._poll(worker, session)
            finally:
                session.close()
        except OpprofdError as error:
            failure = error
        except Exception as error:
            _log.debug("reading NVML failed", exc_info=True)
            failure = OpprofdError(f"reading NVML failed: {type(error).__name__}", "upgrade nvidia-ml-py")
        with self._lock:
            if worker.stuck_in:
                self._hung.discard(worker.stuck_in)
            if self._worker is worker:
                self._worker, self.failure, self._failed_unix_ns = None, failure, now_ns()
                for listener in self._listeners:
                    listener.answered.set()

    def _poll(self, worker: _Worker, session: NvmlSession) -> None:
        cpu_ns, read_unix_ns = 0, now_ns() - PERIOD_NS
        while True:
            with self._lock:
                listeners = list(self._listeners)
                if self._worker is not worker:
                    return
                if not listeners and now_ns() - read_unix_ns > _LINGER_NS:
                    self._worker = None
                    return
            if listeners:
                readings = session.read([listener.wants for listener in listeners])
                if self._worker is not worker:
                    return  # part of it is from before the hang
                before_unix_ns, read_unix_ns = read_unix_ns, now_ns()
                before_cpu_ns, cpu_ns = cpu_ns, time.thread_time_ns()
                snapshot = GpuSnapshot(
                    read_unix_ns,
                    min(read_unix_ns - before_unix_ns, 2 * PERIOD_NS),
                    (cpu_ns - before_cpu_ns) // len(listeners),
                    session.driver_version,
                    session.trust.process_list,
                    readings,
                )
                self.failure = None
                for listener in listeners:
                    listener.snapshots.append(snapshot)
                    listener.answered.set()
            time.sleep(PERIOD_NS / SECOND * random.uniform(1 - _JITTER, 1 + _JITTER))


POLLER = Poller()
"""NVML's state belongs to the process, so there is one."""
