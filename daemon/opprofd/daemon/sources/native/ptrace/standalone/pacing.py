"""Which threads are due for a snapshot: those that have used more CPU time than their samples stand for."""

import random

from .threads import Threads

_MS = 1_000_000
_LONGEST_SCAN_INTERVAL_NS = 50 * _MS
_IDLE_NS = 2000 * _MS
_HEAVIEST_SAMPLE_NS = 100 * _MS
_PERIODS_OF_CREDIT = 4
_STALL_NS = 250 * _MS


class SampledProcess:
    def __init__(self, key: int, pid: int, period_ns: int) -> None:
        self.key = key
        self.threads = Threads(pid)
        self.period_ns = period_ns
        self.due_ns = self.noted_ns = 0
        self._busy: dict[int, SampledThread] = {}
        self._may_scan_ns = 0
        self._explained_ns = 0
        """What the process's clock would say if only the busy threads had run since the last scan."""

    def due_threads(self, now_ns: int) -> list[tuple[int, "SampledThread"]]:
        stalled = 0 < self.due_ns < now_ns - _STALL_NS
        # A little faster than the period, to catch up, and never in step with the job's loop.
        self.due_ns = now_ns + int(self.period_ns * random.uniform(0.5, 1.3))
        for tid, thread in list(self._busy.items()):
            cpu_ns = self.threads.cpu_ns(tid)
            if cpu_ns is None or cpu_ns < thread.cpu_ns or now_ns > thread.active_ns + _IDLE_NS:
                del self._busy[tid]
                self.threads.let_go(tid)
            elif cpu_ns > thread.cpu_ns:
                self._explained_ns += cpu_ns - thread.cpu_ns
                if not stalled:  # what ran while we did not is no sample's to stand for
                    thread.owed_ns += cpu_ns - thread.cpu_ns
                thread.cpu_ns, thread.active_ns = cpu_ns, now_ns
        if now_ns >= self._may_scan_ns:
            self._may_scan_ns = now_ns + min(2 * self.period_ns, _LONGEST_SCAN_INTERVAL_NS)
            self._find_other_threads(now_ns)
        return [(tid, thread) for tid, thread in self._busy.items() if thread.owed_ns >= 0]

    def _find_other_threads(self, now_ns: int) -> None:
        cpu_ns = self.threads.process_cpu_ns()
        if cpu_ns is not None:
            if (
                self._busy
                and abs(cpu_ns - self._explained_ns) < min(self.period_ns, _LONGEST_SCAN_INTERVAL_NS) // 2
            ):
                return
            self._explained_ns = cpu_ns
        change = self.threads.scan(self._busy, self.period_ns)
        for tid in change.busy:
            self.threads.keep_open(tid)
            thread = self._busy[tid] = SampledThread(self, self.threads.cpu_ns(tid) or 0, now_ns)
            if tid in change.new:
                thread.owed_ns += thread.cpu_ns


class SampledThread:
    def __init__(self, process: SampledProcess, cpu_ns: int, now_ns: int) -> None:
        self.process = process
        self.cpu_ns = cpu_ns
        self.owed_ns = -random.randrange(process.period_ns)
        self.active_ns = now_ns

    def is_behind(self) -> bool:
        return self.owed_ns > _PERIODS_OF_CREDIT * self.process.period_ns

    def forgive(self) -> None:
        """No sample can be taken now, and a later one must not stand for this time."""
        self.owed_ns = min(self.owed_ns, 0)

    def pay(self) -> int:
        """A sample's weight: the period, or more where samples cannot be taken that often."""
        period_ns = self.process.period_ns
        weight_ns = max(period_ns, min(self.owed_ns - _PERIODS_OF_CREDIT * period_ns, _HEAVIEST_SAMPLE_NS))
        self.owed_ns = min(self.owed_ns - weight_ns, _PERIODS_OF_CREDIT * period_ns)
        return weight_ns
