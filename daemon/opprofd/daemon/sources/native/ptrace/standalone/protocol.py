"""What passes between the daemon and its ptrace helper: orders by a socket, and notes by shared memory.

A socket would wake the daemon for each note, since its buffer holds only a few stacks.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

STACK_BYTES = 128 << 10  # MKL's AVX-512 sgemm takes about 80 KiB below Paddle's operator

ORDER = struct.Struct("<QQQ")
"""A key, a PID, and the period in nanoseconds at which to sample it; 0 ends that."""

_NOTE_HEADER = struct.Struct("<QQQQi?i8QQ")  # the note, and the size of the stack that follows it
_SLOTS = 64
_SLOT_BYTES = mmap.PAGESIZE + STACK_BYTES
_RING_BYTES = mmap.PAGESIZE + _SLOTS * _SLOT_BYTES
_WRITTEN, _READ = 0, 1  # words of the first page
_SYS_MEMFD_CREATE, _MFD_CLOEXEC = 319, 1  # portable builds of Python have no os.memfd_create


class Note(NamedTuple):
    """One attempt at a snapshot, or just a cost."""

    key: int
    cost_ns: int = 0
    pause_ns: int = 0
    weight_ns: int = 0
    """0: there is no snapshot."""
    errno: int = 0
    in_kernel: bool = False
    tid: int = 0
    ip: int = 0
    sp: int = 0
    bx: int = 0
    bp: int = 0
    r12: int = 0
    r13: int = 0
    r14: int = 0
    r15: int = 0


def new_ring_file() -> int:
    fd: int = ctypes.CDLL(None, use_errno=True).syscall(_SYS_MEMFD_CREATE, b"opprofd-notes", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(fd, _RING_BYTES)
    return fd


class NoteRing:
    """For one writer and one reader. Each moves its own count, in one store, when it has done with a slot."""

    def __init__(self, fd: int) -> None:
        self._map = mmap.mmap(fd, _RING_BYTES)
        self._counts = memoryview(self._map).cast("Q")

    def __len__(self) -> int:
        return self._counts[_WRITTEN] - self._counts[_READ]

    def room(self) -> int:
        return _SLOTS - len(self)

    def is_half_full(self) -> bool:
        return 2 * len(self) >= _SLOTS

    def put(self, note: Note, stack: bytes) -> None:
        """There has to be room."""
        header_at, stack_at = _places(self._counts[_WRITTEN])
        _NOTE_HEADER.pack_into(self._map, header_at, *note, len(stack))
        self._map[stack_at : stack_at + len(stack)] = stack
        self._counts[_WRITTEN] += 1

    def take(self, count: int) -> Iterator[tuple[Note, bytes]]:
        for _ in range(count):
            header_at, stack_at = _places(self._counts[_READ])
            *fields, size = _NOTE_HEADER.unpack_from(self._map, header_at)
            stack = self._map[stack_at : stack_at + size]
            self._counts[_READ] += 1
            yield Note(*fields), stack

    def close(self) -> None:
        self._counts.release()
        self._map.close()


def _places(number: int) -> tuple[int, int]:
    header_at = mmap.PAGESIZE + number % _SLOTS * _SLOT_BYTES
    return header_at, header_at + _NOTE_HEADER.size
