"""The one thread that empties every process's buffers between windows.

All native state, the shared libraries included, is guarded by `DRAIN_THREAD.lock`. The thread runs only
while there is something to drain.
"""

import os
import select
import threading
import time
from abc import ABC, abstractmethod

from opprofd.common.units import MS, SECOND

SHORTEST_DRAIN_INTERVAL_NS, LONGEST_DRAIN_INTERVAL_NS = 10 * MS, 400 * MS
_DRAINS_PER_AGE = 3


def drain_interval_ns(age_ns: int) -> int:
    """How long samples may wait to be read.

    Waking up costs as much as several samples, since it finds the caches cold. But a young process may not
    last, and its libraries can only be found while it does.
    """
    return min(max(age_ns // _DRAINS_PER_AGE, SHORTEST_DRAIN_INTERVAL_NS), LONGEST_DRAIN_INTERVAL_NS)


class Drainable(ABC):
    def __init__(self) -> None:
        self.due_ns = 0
        self.cost_ns = 0
        """The drain thread's CPU time on its behalf."""
        self.error: Exception | None = None
        """What `drain` raised, after which it is not called again."""

    @abstractmethod
    def drain(self) -> None:
        """Called at `due_ns`, which it moves on, and when one of its descriptors is ready."""


class DrainThread:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._clients: set[Drainable] = set()
        self._owners: dict[int, Drainable] = {}
        self._poll: select.epoll | None = None
        self._wakeup = -1

    def add(self, client: Drainable) -> None:
        if self._poll is None:
            poll, self._wakeup = select.epoll(), os.eventfd(0)
            poll.register(self._wakeup, select.EPOLLIN)
            threading.Thread(target=self._run, args=(poll,), name="native-drain", daemon=True).start()
            self._poll = poll
        self._clients.add(client)
        self.wake()

    def remove(self, client: Drainable) -> None:
        for fd in [fd for fd, owner in self._owners.items() if owner is client]:
            self.unwatch(fd)
        if client in self._clients:
            self._clients.remove(client)
            self.wake()

    def wake(self) -> None:
        """Makes the thread look at the due times again."""
        if self._poll is not None:
            os.eventfd_write(self._wakeup, 1)

    def watch(self, fd: int, client: Drainable) -> None:
        if self._poll is not None and client in self._clients:
            self._poll.register(fd, select.EPOLLIN)
            self._owners[fd] = client

    def unwatch(self, fd: int) -> None:
        if self._owners.pop(fd, None) is not None and self._poll is not None:
            self._poll.unregister(fd)

    def _run(self, poll: select.epoll) -> None:
        charged_ns = time.thread_time_ns()
        while True:
            with self.lock:
                if not self._clients:
                    poll.close()
                    os.close(self._wakeup)
                    self._poll = None
                    return
                due_ns = min(client.due_ns for client in self._clients)
            events = poll.poll(max(due_ns - time.monotonic_ns(), 0) / SECOND)
            for client in self._waiting(events):
                with self.lock:
                    if client in self._clients:
                        self._drain(client)
                        now_ns = time.thread_time_ns()
                        client.cost_ns += now_ns - charged_ns
                        charged_ns = now_ns

    def _waiting(self, events: list[tuple[int, int]]) -> set[Drainable]:
        with self.lock:
            now_ns = time.monotonic_ns()
            waiting = {client for client in self._clients if client.due_ns <= now_ns}
            for fd, _ in events:
                if fd == self._wakeup:
                    os.eventfd_read(fd)
                elif fd in self._owners:
                    waiting.add(self._owners[fd])
            return waiting

    def _drain(self, client: Drainable) -> None:
        try:
            client.drain()
        except Exception as error:  # one process's trouble must not end the sampling of the others
            client.error = error
            self.remove(client)


DRAIN_THREAD = DrainThread()
