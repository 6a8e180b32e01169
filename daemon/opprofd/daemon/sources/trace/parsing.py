"""Parsing traces in a child process: they are large and untrusted, and the daemon must not stall or swell."""

import os
import signal
import stat
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from opprofd.common.errors import LimitError, OpprofdError
from opprofd.daemon.sources.trace.inject.link import close_all

MAX_FILE_BYTES = 2 * 2**30
MAX_WAITING = 64
TIMEOUT_S = 300
MAX_MEMORY_BYTES = 8 * 2**30
OUT_OF_MEMORY = (
    f"reading the trace took more memory than is free, or than its limit of {MAX_MEMORY_BYTES >> 30} GiB"
)
_BATCH = 16


class Parsed(msgspec.Struct):
    """A serialized Window and an encoded EventList, or why there are none."""

    window: bytes = b""
    events: bytes = b""
    cause: str = ""
    remedy: str = ""
    cpu_ns: int = 0


@dataclass(frozen=True)
class _Task:
    descriptors: Sequence[int]
    size_bytes: int
    done: Callable[[Parsed], None]


class Parser:
    """One child at a time. It takes all that is waiting, since starting it costs more than a small trace."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[_Task] = []
        self._working = False
        self._closed = False
        self._child: subprocess.Popen[bytes] | None = None

    def submit(self, descriptors: Sequence[int], done: Callable[[Parsed], None]) -> None:
        """Takes over the descriptors of a trace and its notes. Unless it raises, `done` is called later."""
        try:
            size_bytes = _checked_size(descriptors)
            with self._lock:
                held_bytes = sum(task.size_bytes for task in self._waiting)
                if len(self._waiting) >= MAX_WAITING or held_bytes > MAX_FILE_BYTES:
                    raise LimitError("traces arrive faster than they can be read", "trace less often")
                self._waiting.append(_Task(descriptors, size_bytes, done))
                if not self._working:
                    self._working = True
                    threading.Thread(target=self._work, name="trace-parser", daemon=True).start()
        except OpprofdError:
            close_all(descriptors)
            raise

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child is not None:
                self._child.kill()

    def _work(self) -> None:
        while batch := self._next_batch():
            descriptors = [descriptor for task in batch for descriptor in task.descriptors]
            try:
                results = self._parse(descriptors)
            except OpprofdError as error:
                results = [Parsed(cause=error.cause, remedy=error.remedy)] * len(batch)
            finally:
                close_all(descriptors)
            for task, result in zip(batch, results, strict=True):
                task.done(result)

    def _next_batch(self) -> list[_Task]:
        with self._lock:
            batch, self._waiting = self._waiting[:_BATCH], self._waiting[_BATCH:]
            self._working = bool(batch)
            return batch

    def _parse(self, descriptors: list[int]) -> list[Parsed]:
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
        try:
            with self._lock:
                if self._closed:
                    raise OpprofdError("profiling ended before the trace was read")
                child = self._child = subprocess.Popen(
                    [sys.executable, "-m", f"{__package__}.parsing_child", *map(str, descriptors)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    pass_fds=descriptors,
                    cwd="/",  # -m would import from the current folder
                    env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,  # Ctrl-C ends the profiling, and the last trace is still wanted
                )
        except OSError as error:
            raise OpprofdError(f"the trace's reader could not be started: {error.strerror}") from None
        output, _ = child.communicate()  # it ends itself after TIMEOUT_S
        if child.returncode != 0:
            too_long = f"reading the trace took longer than its limit of {TIMEOUT_S} s"
            cause = too_long if child.returncode == -signal.SIGALRM else OUT_OF_MEMORY
            raise LimitError(cause, "trace fewer steps")
        return msgspec.msgpack.decode(output, type=list[Parsed])


def _checked_size(descriptors: Sequence[int]) -> int:
    files = [os.fstat(descriptor) for descriptor in descriptors]
    if len(files) != 2 or not all(stat.S_ISREG(file.st_mode) for file in files):
        raise OpprofdError("the agent sent something other than a trace and its notes")
    size_bytes = sum(file.st_size for file in files)
    if size_bytes > MAX_FILE_BYTES:
        raise LimitError(f"a trace was over the limit of {MAX_FILE_BYTES >> 30} GiB", "trace fewer steps")
    return size_bytes
