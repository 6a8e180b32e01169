"""Reaching the native libraries that the job has already loaded."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Iterator


def loaded(prefix: str) -> ctypes.CDLL | None:
    """The first loaded library whose file name starts with `prefix`."""
    with open("/proc/self/maps", "rb") as maps:
        paths = dict.fromkeys(line[line.find(b"/") :].rstrip(b"\n") for line in maps if b"/" in line)
    for path in map(os.fsdecode, paths):
        if os.path.basename(path).startswith(prefix):
            with contextlib.suppress(OSError):
                return ctypes.CDLL(path, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    return None


class LogLevel:
    """A library's logging threshold, which we raise only while we call it: the job's output is its own."""

    def __init__(self, library: str, symbol: str, silent: int) -> None:
        self._silent = silent
        self._level: ctypes.c_int | None = None
        with contextlib.suppress(OSError, ValueError):
            found = loaded(library)
            self._level = None if found is None else ctypes.c_int.in_dll(found, symbol)

    @property
    def found(self) -> bool:
        return self._level is not None

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        level = self._level if self._level is not None else ctypes.c_int()
        before, level.value = level.value, self._silent
        try:
            yield
        finally:
            if level.value == self._silent:  # or else the library has just read its own setting
                level.value = before
