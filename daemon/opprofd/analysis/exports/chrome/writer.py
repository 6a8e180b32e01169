"""The Chrome trace format, written record by record, and the process rows of a timeline."""

import json
from collections.abc import Hashable
from typing import Any, BinaryIO

from opprofd.common.text import printable
from opprofd.common.units import SECOND

_BUFFERED_RECORDS = 2000
_FIRST_SPARE_PID = 2**22 + 1
"""Above any PID that Linux gives."""


def to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def microseconds(ns: int) -> str:
    """Exact, which a float would not be."""
    return f"{ns // 1000}.{ns % 1000:03}" if ns >= 0 else "-" + microseconds(-ns)


class ChromeWriter:
    """`header` goes before the events, where tools look for the rank. Times are written from about `start`."""

    def __init__(self, file: BinaryIO, start_unix_ns: int, header: dict[str, Any]) -> None:
        self.base_ns = max(0, start_unix_ns // SECOND * SECOND)
        self._file = file
        self._buffer: list[str] = []
        self._separator = "\n"
        self._pids: dict[Hashable, int] = {}
        self._taken: set[int] = set()
        self._threads: set[tuple[int, int]] = set()
        self._next_id = 1
        fields = {"schemaVersion": 1, **header, "displayTimeUnit": "ms", "baseTimeNanoseconds": self.base_ns}
        file.write(json.dumps(fields).removesuffix("}").encode() + b', "traceEvents": [')

    def time(self, unix_ns: int) -> str:
        return microseconds(unix_ns - self.base_ns)

    def take_ids(self, count: int) -> int:
        """The first of `count` numbers that no other flow or launch in the file has."""
        self._next_id += count
        return self._next_id - count

    def process(self, key: Hashable, wanted_pid: int, name: str) -> int:
        """The pid of a row, which is the wanted one unless another host, file or device has it."""
        if key not in self._pids:
            pid = _FIRST_SPARE_PID + len(self._pids) if wanted_pid in self._taken else wanted_pid
            self._pids[key] = pid
            self._taken.add(pid)
            self.metadata("process_name", pid, 0, {"name": printable(name)})
            self.metadata("process_sort_index", pid, 0, {"sort_index": len(self._pids)})
        return self._pids[key]

    def thread(self, pid: int, tid: int, name: str) -> None:
        if name and (pid, tid) not in self._threads:
            self._threads.add((pid, tid))
            self.metadata("thread_name", pid, tid, {"name": name})

    def metadata(self, name: str, pid: int, tid: int, args: dict[str, Any]) -> None:
        self.record(f'"ph":"M","name":"{name}","pid":{pid},"tid":{tid},"ts":0,"args":{to_json(args)}')

    def counter(self, name: str, pid: int, unix_ns: int, value: float) -> None:
        self.record(
            f'"ph":"C","name":{to_json(name)},"pid":{pid},"tid":0,"ts":{self.time(unix_ns)},'
            f'"args":{{"value":{value}}}'
        )

    def record(self, fields: str) -> None:
        self._buffer.append("{" + fields + "}")
        if len(self._buffer) >= _BUFFERED_RECORDS:
            self._flush()

    def close(self) -> None:
        """Ends the document, and leaves the file open."""
        self._flush()
        self._file.write(b"\n]}\n")

    def _flush(self) -> None:
        if self._buffer:
            self._file.write((self._separator + ",\n".join(self._buffer)).encode())
            self._separator = ",\n"
            self._buffer.clear()
