"""Calls into the C library, for what Python's `os` lacks."""

import ctypes
import os

LIBC = ctypes.CDLL(None, use_errno=True)
_M_ARENA_MAX = -8


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def syscall(*arguments: object) -> int:
    """Its number comes first. Raises OSError."""
    return checked(
        LIBC.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    )


def use_one_arena() -> None:
    """Before any thread starts. With another C library than glibc nothing is done.

    glibc gives each thread an arena, and each arena keeps what its threads ever needed at once. Our threads
    come and go with the attachments, so over days every arena would grow to the size of the largest symbol
    table. They allocate under the GIL, so in one arena they seldom wait for each other.
    """
    if hasattr(LIBC, "malloc_trim"):
        LIBC.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    if hasattr(LIBC, "malloc_trim"):
        LIBC.malloc_trim(0)
