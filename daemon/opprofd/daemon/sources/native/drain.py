"""The one thread that empties every process's buffers between windows.

All native state, the shared libraries included, is guarded by `PUMP.lock`. The thread runs only while there
is something to serve.
"""

import os
import select
import threading
import time
from abc import ABC, abstractmethod

from opprofd.common.units import MS, SECOND

SHORTEST_REST_NS, LONGEST_REST_NS = 10 * MS, 400 * MS
_RESTS_PER_AGE = 3


def rest_ns(age_ns: int) -> int:
    """How long samples may wait to be read.

    Waking up costs as much as several samples, since it finds the caches cold. But a young process may not
    last, and its libraries can only be found while it does.
    """
    return min(max(age_ns // _RESTS_PER_AGE, SHORTEST_REST_NS), LONGEST_REST_NS)


class Served(ABC):
    def __init__(self) -> None:
        self.due_ns = 0
        self.cost_ns = 0
        """The pump's CPU time on its behalf."""
        self.error: Exception | None = None
        """What `serve` raised, after which it is served no more."""

    @abstractmethod
    def serve(self) -> None:
        """Called at `due_ns`, which it moves on, and when one of its descriptors is ready."""


class Pump:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._served: set[Served] = set()
        self._owners: dict[int, Served] = {}
        self._poll: select.epoll | None = None
        self._wakeup = -1

    def add(self, served: Served) -> None:
        if self._poll is None:
            poll, self._wakeup = select.epoll(), os.eventfd(0)
            poll.register(self._wakeup, select.EPOLLIN)
            threading.Thread(target=self._run, args=(poll,), name="native-pump", daemon=True).start()
            self._poll = poll
        self._served.add(served)
        self.wake()

    def remove(self, served: Served) -> None:
        for fd in [fd for fd, owner in self._owners.items() if owner is served]:
            self.unwatch(fd)
        if served in self._served:
            self._served.remove(served)
            self.wake()

    def wake(self) -> None:
        """Makes the thread look at the due times again."""
        if self._poll is not None:
            os.eventfd_write(self._wakeup, 1)

    def watch(self, fd: int, served: Served) -> None:
        if self._poll is not None and served in self._served:
            self._poll.register(fd, select.EPOLLIN)
            self._owners[fd] = served

    def unwatch(self, fd: int) -> None:
        if self._owners.pop(fd, None) is not None and self._poll is not None:
            self._poll.unregister(fd)

    def _run(self, poll: select.epoll) -> None:
        charged_ns = time.thread_time_ns()
        while True:
            with self.lock:
                if not self._served:
                    poll.close()
                    os.close(self._wakeup)
                    self._poll = None
                    return
                due_ns = min(served.due_ns for served in self._served)
            events = poll.poll(max(due_ns - time.monotonic_ns(), 0) / SECOND)
            for served in self._waiting(events):
                with self.lock:
                    if served in self._served:
                        self._serve(served)
                        now_ns = time.thread_time_ns()
                        served.cost_ns += now_ns - charged_ns
                        charged_ns = now_ns

    def _waiting(self, events: list[tuple[int, int]]) -> set[Served]:
        with self.lock:
            now_ns = time.monotonic_ns()
            waiting = {served for served in self._served if served.due_ns <= now_ns}
            for fd, _ in events:
                if fd == self._wakeup:
                    os.eventfd_read(fd)
                elif fd in self._owners:
                    waiting.add(self._owners[fd])
            return waiting

    def _serve(self, served: Served) -> None:
        try:
            served.serve()
        except Exception as error:  # one process's trouble must not end the sampling of the others
            served.error = error
            self.remove(served)


PUMP = Pump()
