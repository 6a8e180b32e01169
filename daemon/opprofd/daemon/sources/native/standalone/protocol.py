"""The packets between the daemon and its ptrace helper."""

import struct
from typing import NamedTuple

STACK_BYTES = 64 << 10

ORDER = struct.Struct("<QQQ")
"""A key, a PID, and the period in nanoseconds at which to sample it; 0 ends that."""

NOTE_HEADER = struct.Struct("<QQQQi?QQQ")


class Note(NamedTuple):
    """One attempt at a snapshot, or just a cost. The stack follows it."""

    key: int
    cost_ns: int = 0
    pause_ns: int = 0
    weight_ns: int = 0
    """0: there is no snapshot."""
    errno: int = 0
    in_kernel: bool = False
    ip: int = 0
    sp: int = 0
    bp: int = 0
