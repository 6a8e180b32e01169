"""Keeping glibc from holding on to freed memory. With another C library nothing is done.

It gives each thread an arena, and each arena keeps what its threads ever needed at once. Our threads come
and go with the attachments, so over days every arena grows to the size of the largest symbol table.
"""

import ctypes

_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)


def use_one_arena() -> None:
    """Before any thread starts. They allocate under the GIL, so they seldom wait for each other."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
