"""What the kernel says of a process: CPU, memory, I/O, each thread's share, and the cgroup's limit."""

import contextlib
import os
import time
from typing import Any, NamedTuple

from opprofd.analysis.window import OTHER, Draft, add_reading
from opprofd.common.text import storable
from opprofd.daemon.linux import procfs
from opprofd.daemon.linux.cgroup import CpuLimit, cpu_limit
from opprofd.daemon.linux.threads import ThreadClocks, ThreadTimes
from opprofd.daemon.sources.base import (
    Plan,
    Source,
    SourceHealth,
    now_ns,
    ok,
)
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.host_pb2 import HostFigures

ENDED_THREADS = "(ended threads)"
MOST_THREAD_ROWS = 64


class _Reading(NamedTuple):
    monotonic_ns: int
    stat: procfs.Stat
    cpu_ns: int
    io: Any  # psutil's counters, or None
    rss_bytes: int | None
    limit: CpuLimit


class HostSource(Source):
    name = "host"

    def __init__(self, target: Target) -> None:
        self._target = target
        self._last: _Reading | None = None
        self._clocks: ThreadClocks | None = None
        self._switches: dict[int, int] = {}
        self._unexplained_ns = 0

    def start(self, plan: Plan) -> None:
        self._clocks = ThreadClocks(self._target.pid)
        self._last = self._read()
        self._unexplained_ns = 0
        self._switches = self._read_switches(self._busiest(self._clocks.totals))

    def collect(self, draft: Draft, following: Plan | None) -> None:
        status = self.add_status(draft, ok())
        before, clocks, figures = self._last, self._clocks, draft.window.host_figures
        if before is None or clocks is None:
            return
        known = set(clocks.totals)
        threads = clocks.advance()
        now = self._read()
        status.expected = 1
        if now is None:
            status.samples = int(self._write_last_moments(figures, before))
        else:
            status.samples = 1
            _write_counters(figures, before, now)
            self._write_levels(figures, now)
            self._write_threads(figures, threads, known, now.cpu_ns - before.cpu_ns)
        self._last = now if following is not None else None

    def close(self) -> None:
        self._last = self._clocks = None

    def _read(self) -> _Reading | None:
        pid = self._target.pid
        cpu_ns, io = procfs.process_cpu_ns(pid), procfs.ask(pid, lambda process: process.io_counters())
        rss_bytes = procfs.ask(pid, lambda process: process.memory_info().rss)
        limit = cpu_limit(pid)
        stat = self._target.stat()  # last, as it proves that the PID was still this process's
        if stat is None:
            return None
        if cpu_ns is None:
            cpu_ns = (stat.user_ticks + stat.system_ticks) * procfs.TICK_NS
        return _Reading(time.monotonic_ns(), stat, cpu_ns, io, rss_bytes, limit)

    def _write_last_moments(self, figures: HostFigures, before: _Reading) -> bool:
        """The process has left /proc, so its CPU time is known only up to its last reading."""
        reading = self._target.last_cpu_reading
        if reading is None or reading.monotonic_ns <= before.monotonic_ns:
            return False
        cpu_ns = max(0, reading.cpu_ns - before.cpu_ns)
        figures.observed_ns = reading.monotonic_ns - before.monotonic_ns
        _write_cpu(figures, cpu_ns, before.stat.user_ticks, before.stat.system_ticks)
        figures.threads.add(name=ENDED_THREADS, cpu_ns=cpu_ns)
        return True

    def _write_levels(self, figures: HostFigures, now: _Reading) -> None:
        if now.stat.ended or not now.rss_bytes:  # an exiting process loses its memory before it is a zombie
            return
        weight_ns, unix_ns = figures.observed_ns, now_ns()
        add_reading(figures.rss_bytes, now.rss_bytes, weight_ns, unix_ns)
        if (file_kib := procfs.read_status(self._target.pid).number("RssFile")) is not None:
            add_reading(figures.file_rss_bytes, file_kib * 1024, weight_ns, unix_ns)
        add_reading(figures.thread_count, now.stat.thread_count, weight_ns, unix_ns)
        if allowed := self._allowed_cores():
            add_reading(figures.usable_cores, min(allowed, now.limit.cores or allowed), weight_ns, unix_ns)

    def _allowed_cores(self) -> int:
        """Over the busy threads, since OpenMP may bind each one to a core of its own."""
        cores: set[int] = set()
        for tid in self._switches.keys() | {self._target.pid}:
            with contextlib.suppress(OSError):
                cores |= os.sched_getaffinity(tid)
        return len(cores)

    def _write_threads(
        self, figures: HostFigures, threads: dict[int, ThreadTimes], known: set[int], process_cpu_ns: int
    ) -> None:
        pid = self._target.pid
        active = {tid: times for tid, times in threads.items() if any(times) or self._is_always_listed(tid)}
        listed = self._busiest(active)
        before, switches = self._switches, self._read_switches(listed)
        for tid in listed:
            times = active.pop(tid)
            name = storable(procfs.thread_name(pid, tid))
            row = figures.threads.add(
                tid=tid, name=name, cpu_ns=times.cpu_ns, run_queue_ns=times.run_queue_ns
            )
            if tid in switches and (tid in before or tid not in known):
                row.voluntary_switches = max(0, switches[tid] - before.get(tid, 0))
        # The count of a thread that has not run still stands.
        self._switches = {
            tid: n for tid, n in before.items() if tid in threads and tid not in active
        } | switches
        if active:
            waits = [times.run_queue_ns for times in active.values() if times.run_queue_ns is not None]
            cpu_ns = sum(times.cpu_ns for times in active.values())
            figures.threads.add(name=OTHER, cpu_ns=cpu_ns, run_queue_ns=sum(waits) if waits else None)
        # The clocks are not read at one instant, so a small remainder is kept for the next window to cancel.
        self._unexplained_ns += process_cpu_ns - sum(times.cpu_ns for times in threads.values())
        if self._unexplained_ns > procfs.TICK_NS * max(1, len(listed) // 4):
            figures.threads.add(name=ENDED_THREADS, cpu_ns=self._unexplained_ns)
            self._unexplained_ns = 0

    def _busiest(self, threads: dict[int, ThreadTimes]) -> list[int]:
        by_use = sorted(threads, key=lambda tid: (not self._is_always_listed(tid), -threads[tid].cpu_ns))
        return by_use[:MOST_THREAD_ROWS]

    def _is_always_listed(self, tid: int) -> bool:
        return tid in (self._target.pid, self._target.leading_tid)

    def _read_switches(self, tids: list[int]) -> dict[int, int]:
        statuses = ((tid, procfs.read_status(self._target.pid, tid)) for tid in tids)
        return {tid: count for tid, status in statuses for count in status.numbers("voluntary_ctxt_switches")}


def check(target: Target | None) -> SourceHealth:
    pid = os.getpid() if target is None else target.pid
    figures = ["CPU", "memory"]
    if procfs.ask(pid, lambda process: process.io_counters()):
        figures.append("I/O")
    if any(times.run_queue_ns is not None for times in ThreadClocks(pid).totals.values()):
        figures.append("run-queue time")
    if cores := cpu_limit(pid).cores:
        figures.append(f"throttling by the cgroup's quota of {cores:g} cores")
    return ok(", ".join(figures))


def _write_counters(figures: HostFigures, before: _Reading, now: _Reading) -> None:
    figures.observed_ns = now.monotonic_ns - before.monotonic_ns
    cpu_ns = max(0, now.cpu_ns - before.cpu_ns)
    user_ticks = now.stat.user_ticks - before.stat.user_ticks
    _write_cpu(figures, cpu_ns, user_ticks, now.stat.system_ticks - before.stat.system_ticks)
    figures.major_faults = now.stat.major_faults - before.stat.major_faults
    if before.io and now.io:
        figures.read_bytes = max(0, now.io.read_bytes - before.io.read_bytes)
        figures.write_bytes = max(0, now.io.write_bytes - before.io.write_bytes)
    same_limit = before.limit.cores == now.limit.cores  # or the two counts may be of different cgroups
    if same_limit and before.limit.throttled_ns is not None and now.limit.throttled_ns is not None:
        figures.throttled_ns = max(0, now.limit.throttled_ns - before.limit.throttled_ns)
    # Under strace a thread is stopped at most moments, yet runs: only a process that used no CPU was stopped.
    if before.stat.state in "Tt" and now.stat.state in "Tt" and not cpu_ns:
        figures.stopped_ns = figures.observed_ns


def _write_cpu(figures: HostFigures, cpu_ns: int, user_ticks: int, system_ticks: int) -> None:
    """The total is exact. The kernel tells user from system time only by its ticks."""
    ticks = user_ticks + system_ticks
    figures.system_cpu_ns = cpu_ns * system_ticks // ticks if ticks else 0
    figures.user_cpu_ns = cpu_ns - figures.system_cpu_ns
