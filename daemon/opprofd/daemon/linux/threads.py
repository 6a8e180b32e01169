"""Each thread's CPU and run-queue time, at one small read a thread. psutil has ticks alone."""

from typing import NamedTuple

from opprofd.daemon.linux import procfs


class ThreadTimes(NamedTuple):
    cpu_ns: int
    run_queue_ns: int | None


class ThreadClocks:
    """Gives the change from one reading to the next. A thread that has ended in between is not in it."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.totals = self._read()

    def advance(self) -> dict[int, ThreadTimes]:
        before, self.totals = self.totals, self._read()
        return {tid: _since(before.get(tid), now) for tid, now in self.totals.items()}

    def _read(self) -> dict[int, ThreadTimes]:
        times = ((tid, _read_times(self._pid, tid)) for tid in procfs.thread_ids(self._pid))
        return {tid: found for tid, found in times if found is not None}


def _read_times(pid: int, tid: int) -> ThreadTimes | None:
    fields = procfs.read(pid, f"task/{tid}/schedstat").split()
    if len(fields) == 3 and fields[2] != b"0":  # a kernel that keeps no such figures has no file, or zeros
        return ThreadTimes(int(fields[0]), int(fields[1]))
    stat = procfs.read_stat(pid, tid)
    return None if stat is None else ThreadTimes((stat.user_ticks + stat.system_ticks) * procfs.TICK_NS, None)


def _since(before: ThreadTimes | None, now: ThreadTimes) -> ThreadTimes:
    if before is None or now.cpu_ns < before.cpu_ns:  # a new thread, perhaps under an old id
        return now
    waited_ns = None if now.run_queue_ns is None else max(0, now.run_queue_ns - (before.run_queue_ns or 0))
    return ThreadTimes(now.cpu_ns - before.cpu_ns, waited_ns)
