"""Keeping a window from costing the job its memory.

The profiler makes small allocations that last until the window ends. glibc puts them into the holes that
freed tensors left, the next tensor no longer fits there, and the heap grows though it is mostly empty.
`malloc_trim` gives the empty pages back, and changes nothing about how the job allocates.
"""

from __future__ import annotations

import contextlib
import ctypes
import re
from pathlib import PurePosixPath
from typing import Iterator

SHORT = "the job is near its cgroup's memory limit"

_MB = 2**20
_SLACK = 32 * _MB
# What must be free below a limit. Stopping and saving a window takes memory too.
_RESERVE_SHARE = 0.05
_LEAST_RESERVE = 256 * _MB
_MOST_RESERVE = 4096 * _MB
_CGROUPS = "/sys/fs/cgroup"
# For each cgroup version: where it is mounted, the limit, the usage, and what the kernel can reclaim.
_V1 = (_CGROUPS + "/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", r"total_(?:in)?active_file")
_V2 = (_CGROUPS, "memory.max", "memory.current", r"(?:in)?active_file")
_UNLIMITED = 2**60


class MemoryGuard:
    """For one window, from just before it opens."""

    _own_peak = 0
    """The most that the job has held outside windows, as far as its high-water mark tells."""
    _peak_with_windows = 0

    def __init__(self) -> None:
        self._at_start, peak = _resident()
        if peak > MemoryGuard._peak_with_windows:
            MemoryGuard._own_peak = peak
        self._ceiling = max(MemoryGuard._own_peak, self._at_start) + _SLACK
        self._limits = list(_limits())

    def has_room(self) -> bool:
        """To be called often. It holds the job to its own peak, unless live memory is more than that."""
        if _resident()[0] > self._ceiling or self._near_limit():
            _trim()
            self._ceiling = max(self._ceiling, _resident()[0] + _SLACK)
            return not self._near_limit()
        return True

    def close(self) -> None:
        resident, MemoryGuard._peak_with_windows = _resident()
        if resident > self._at_start + _SLACK:
            _trim()

    def _near_limit(self) -> bool:
        for limit, usage_file, reclaimable in self._limits:
            reserve = min(max(_RESERVE_SHARE * limit, _LEAST_RESERVE), _MOST_RESERVE)
            room = limit - int(_read(usage_file) or 0)
            if room < reserve:  # the statistics are slower to read
                statistics = _read(usage_file.with_name("memory.stat"))
                if room + sum(map(int, re.findall(rf"(?m)^{reclaimable} (\d+)", statistics))) < reserve:
                    return True
        return False


def _limits() -> Iterator[tuple[int, PurePosixPath, str]]:
    """A Slurm job's limit is set above its own cgroup, and a container may see its own as the root."""
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):/(.*)", _read("/proc/self/cgroup")):
        if not controllers or "memory" in controllers.split(","):
            mount, limit_file, usage_file, reclaimable = _V1 if controllers else _V2
            for folder in (PurePosixPath(path), *PurePosixPath(path).parents):
                limit = _read(mount / folder / limit_file).strip()
                if limit.isdigit() and int(limit) < _UNLIMITED:
                    yield int(limit), mount / folder / usage_file, reclaimable


def _resident() -> tuple[int, int]:
    """Now, and at its highest."""
    fields = dict(re.findall(r"(VmRSS|VmHWM):\s*(\d+)", _read("/proc/self/status")))
    return 1024 * int(fields.get("VmRSS", 0)), 1024 * int(fields.get("VmHWM", 0))


def _trim() -> None:
    with contextlib.suppress(AttributeError):  # only glibc has it, and needs it
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def _read(path: str | PurePosixPath) -> str:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read().decode(errors="surrogateescape")
    return ""
