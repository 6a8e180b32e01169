"""Noticing new processes, at almost no cost while nothing starts.

The kernel hands out PIDs in order and shows the latest in /proc/loadavg, so only the numbers given out since
the last look need reading. A slow listing of /proc catches whatever that misses.

An attachment looks up to 20 times a second. With 100 processes on the host a look takes 13 µs of CPU, where psutil's
`children` takes 2,600.
"""

import time

import psutil

from opprofd.daemon.linux import procfs

_LISTING_PERIOD_S = 2.0
_BLIND_LISTING_PERIOD_S = 0.2  # sandboxes such as gVisor show no latest PID
_MOST_PROBES = 256


class NewProcesses:
    """Gives each process on the host once: first all that exist, then those that have started since."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._latest_pid = 0
        self._not_visible: list[int] = []
        self._next_listing = 0.0

    def poll(self) -> list[tuple[int, procfs.Stat]]:
        """In the order in which they started, so a parent comes before its children."""
        previous, self._latest_pid = self._latest_pid, procfs.latest_pid()
        given_out = range(previous + 1, self._latest_pid + 1)
        in_order = previous <= self._latest_pid and len(given_out) <= _MOST_PROBES
        # A PID is given out a moment before its process shows in /proc, so each gets a second look.
        pids = {*self._not_visible, *(given_out if in_order else ())}
        if not in_order or time.monotonic() >= self._next_listing:
            pids |= self._list_unseen()
        new = {pid: stat for pid in pids if (stat := procfs.read_stat(pid))}
        self._not_visible = [pid for pid in given_out if pid not in new] if in_order else []
        self._seen.update(new)
        processes = [(pid, stat) for pid, stat in new.items() if not stat.is_thread]
        return sorted(processes, key=lambda process: (process[1].start_ticks, process[0]))

    def _list_unseen(self) -> set[int]:
        period_s = _LISTING_PERIOD_S if self._latest_pid else _BLIND_LISTING_PERIOD_S
        self._next_listing = time.monotonic() + period_s
        listed = set(psutil.pids())
        self._seen &= listed
        return listed - self._seen
