"""Noticing at once that a process has ended, so that its last window is not stretched."""

import contextlib
import os
import select

from opprofd.daemon.targets.target import Target


class ExitWatch:
    """By pidfd where the kernel has them (5.3 on), and by asking /proc where it does not."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._by_pidfd: dict[int, Target] = {}
        self._asked: list[Target] = []

    def add(self, target: Target) -> None:
        with contextlib.suppress(OSError, AttributeError):
            pidfd = os.pidfd_open(target.pid)
            if target.alive():  # or else the pidfd may be of a newer process with the same PID
                self._by_pidfd[pidfd] = target
                self._poll.register(pidfd, select.POLLIN)
                return
            os.close(pidfd)
        self._asked.append(target)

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
