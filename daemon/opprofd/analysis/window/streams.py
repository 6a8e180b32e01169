"""One process's windows in order, of which any run can be had as one."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from opprofd.analysis.window import ProcessKey, end_unix_ns, in_end_order, process_key
from opprofd.analysis.window.merge import merge_all
from opprofd.common.grouping import group_by
from opprofd.protos.v1.traced_pb2 import Capture
from opprofd.protos.v1.window_pb2 import Window


class Stream(NamedTuple):
    """Both functions take the place in `ends` of the first window, and of the one after the last."""

    process: ProcessKey
    ends: Sequence[int]
    """Of its windows, in Unix nanoseconds and rising."""
    total: Callable[[int, int], Window]
    captures: Callable[[int, int], list[Capture]]
    is_merged: bool = False
    """Some of its windows are sums, which may reach back before a time range that they end in."""


def streams_of(windows: Iterable[Window]) -> list[Stream]:
    return [
        Stream(
            process,
            list(map(end_unix_ns, own)),
            partial(_total, own),
            partial(_captures, own),
            any(window.spans for window in own),
        )
        for process, own in group_by(in_end_order(windows), process_key).items()
    ]


def _total(windows: list[Window], first: int, stop: int) -> Window:
    return merge_all(windows[first:stop])


def _captures(windows: list[Window], first: int, stop: int) -> list[Capture]:
    return [capture for window in windows[first:stop] for capture in window.traced.capture_series]
