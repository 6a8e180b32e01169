"""One process's windows in order, of which any run can be had as one."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from statistics import median
from typing import NamedTuple

from opprofd.analysis.window import ProcessKey, end_unix_ns, in_end_order, process_key
from opprofd.analysis.window.history import GROUP
from opprofd.analysis.window.merge import WindowSum, merge_all
from opprofd.common.grouping import group_by
from opprofd.protos.v1.traced_pb2 import Capture
from opprofd.protos.v1.window_pb2 import Window

_KEPT_TOTALS = 32


class Stream(NamedTuple):
    """Both functions take the place in `ends` of the first window, and of the one after the last."""

    process: ProcessKey
    ends: Sequence[int]
    """Of its windows, in Unix nanoseconds and rising."""
    total: Callable[[int, int], Window]
    captures: Callable[[int, int], list[Capture]]
    sizes: Sequence[int] = ()
    """Only if some of its windows are sums: how many intervals each holds."""

    def size(self, first: int, stop: int) -> int:
        return sum(self.sizes[first:stop]) if self.sizes else stop - first


class Totals:
    """One stream's totals. One that begins where the last began, and ends later, adds only the difference."""

    def __init__(self, stream: Stream) -> None:
        self._read = lru_cache(_KEPT_TOTALS)(stream.total)
        self._first = self._stop = -1
        self._last = Window()
        self._sum: WindowSum | None = None

    def of(self, first: int, stop: int) -> Window:
        if first != self._first or stop < self._stop:
            self._last, self._sum = self._read(first, stop), None
        elif stop > self._stop:
            if self._sum is None:
                self._sum = WindowSum()
                self._sum.add(self._last)
            self._sum.add(self._read(self._stop, stop))
            self._last = self._sum.window()
        self._first, self._stop = first, stop
        return self._last


def streams_of(windows: Iterable[Window]) -> list[Stream]:
    return [
        Stream(key, list(map(end_unix_ns, own)), partial(_total, own), partial(_captures, own), _sizes(own))
        for key, own in group_by(in_end_order(windows), process_key).items()
    ]


def _sizes(windows: list[Window]) -> list[int]:
    """Intervals vary a little in length, but sums are made of a power of eight."""
    if not any(window.spans for window in windows):
        return []
    single_ns = max(
        median([one.duration_ns for one in windows if not one.spans] or [windows[-1].duration_ns]), 1
    )
    return [
        GROUP ** round(math.log(max(one.duration_ns / single_ns, 1), GROUP)) if one.spans else 1
        for one in windows
    ]


def _total(windows: list[Window], first: int, stop: int) -> Window:
    return merge_all(windows[first:stop])


def _captures(windows: list[Window], first: int, stop: int) -> list[Capture]:
    return [capture for window in windows[first:stop] for capture in window.traced.capture_series]
