"""Noticing at once that a process has ended, so that its last window does not outlast it, and learning how."""

import contextlib
import fcntl
import os
import select
import struct

from opprofd.daemon.linux.libc import LIBC
from opprofd.daemon.targets.target import Target

_SYS_PIDFD_OPEN = 434  # the same on every architecture
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("=Q52xi")  # mask, exit_code


def open_pidfd(target: Target) -> int | None:
    pidfd: int = LIBC.syscall(_SYS_PIDFD_OPEN, target.pid, 0)  # portable builds of Python lack os.pidfd_open
    if pidfd >= 0:
        if target.alive():  # or else the pidfd may be of a newer process with the same PID
            return pidfd
        os.close(pidfd)
    return None


class ExitCode:
    """Made while the process lives. Once its parent has reaped it, only Linux 6.15 and later can tell."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._pidfd = open_pidfd(target)

    def read(self) -> int | None:
        """Of a process that has ended. As in `subprocess`, a signal's number is negative."""
        if stat := self._target.stat():
            return os.waitstatus_to_exitcode(stat.wait_status)
        if self._pidfd is not None:
            with contextlib.suppress(OSError):
                info = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                known, wait_status = _PIDFD_INFO.unpack(info)
                return os.waitstatus_to_exitcode(wait_status) if known & _PIDFD_INFO_EXIT else None
        return None

    def close(self) -> None:
        pidfd, self._pidfd = self._pidfd, None
        if pidfd is not None:
            os.close(pidfd)


class ExitWatch:
    """By pidfd where the kernel has them (5.3 on), and by asking /proc where it does not."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._by_pidfd: dict[int, Target] = {}
        self._asked: list[Target] = []

    def add(self, target: Target) -> None:
        if (pidfd := open_pidfd(target)) is None:
            self._asked.append(target)
        else:
            self._by_pidfd[pidfd] = target
            self._poll.register(pidfd, select.POLLIN)

    def wait(self, timeout_ns: int) -> list[Target]:
        """The processes that have ended, each given once."""
        ended = []
        for pidfd, _ in self._poll.poll(max(timeout_ns, 0) / 1e6):
            self._poll.unregister(pidfd)
            os.close(pidfd)
            ended.append(self._by_pidfd.pop(pidfd))
        gone = [target for target in self._asked if not target.alive()]
        self._asked = [target for target in self._asked if target not in gone]
        return ended + gone

    def close(self) -> None:
        while self._by_pidfd:
            os.close(self._by_pidfd.popitem()[0])
