"""Joining streams of windows: each window once, all on one clock."""

from functools import cache
from typing import Any

from opprofd.analysis.window.merge import holds, is_repeated
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window

_MAX_PROCESSES = 100_000


class SeenWindows:
    """One daemon sends each process's windows in order, so the highest sequence number is all there is to keep."""

    def __init__(self) -> None:
        self._highest: dict[tuple[str, int, int], int] = {}

    def is_new(self, window: Window) -> bool:
        key = (window.attachment_id, window.process.pid, window.process.start_ticks)
        highest = self._highest.pop(key, 0)  # and put back last, so that the longest silent come first
        self._highest[key] = max(highest, window.sequence)
        if len(self._highest) > _MAX_PROCESSES:
            del self._highest[next(iter(self._highest))]
        return window.sequence > highest

    def unseen(self, message: StreamWindowsResponse) -> StreamWindowsResponse:
        """`message` itself if all its windows are new, else a copy without the others."""
        new = [window for window in message.windows if self.is_new(window)]
        if len(new) == len(message.windows):
            return message
        trimmed = StreamWindowsResponse()
        trimmed.CopyFrom(message)
        del trimmed.windows[:]
        trimmed.windows.extend(new)
        return trimmed


def shift_clock(message: Any, by_ns: int) -> None:
    """Moves every clock time in a protobuf message: the fields whose names end in unix_ns."""
    times, holders = _clock_fields(message.DESCRIPTOR)
    for name in times:
        if unix_ns := getattr(message, name):  # 0 is no time
            setattr(message, name, unix_ns + by_ns)
    for name, is_table in holders:
        if is_table:
            for row in getattr(message, name):
                shift_clock(row, by_ns)
        elif message.HasField(name):
            shift_clock(getattr(message, name), by_ns)


@cache
def _clock_fields(descriptor: Any) -> tuple[list[str], list[tuple[str, bool]]]:
    """The times, and the messages that hold any."""
    fields = descriptor.fields
    return (
        [field.name for field in fields if _is_time(field)],
        [(f.name, is_repeated(f)) for f in fields if f.message_type and holds(f.message_type, _is_time)],
    )


def _is_time(field: Any) -> bool:
    return bool(field.name.endswith("unix_ns"))
