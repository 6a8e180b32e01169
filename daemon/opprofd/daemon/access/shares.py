"""What one user may take of a daemon that is there for all."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from opprofd.common.errors import LimitError
from opprofd.daemon.access.caller import CALLER

T = TypeVar("T")

MAX_USER_RATE_HZ = 100
"""A rate that was asked for is never lowered, so the other jobs pay for it."""
_PARTS = 4
_OPERATOR_THREADS, _USER_THREADS = 32, 4
_CALLS_BESIDE_STREAMS = 64
_BURST, _ACTIONS_PER_S = 200, 2


def share_of(limit: int) -> int:
    return max(limit // _PARTS, 1)


class UserCalls:
    """Each user's calls in progress. Everything here runs on the event loop."""

    def __init__(self, max_subscribers: int) -> None:
        self._most_streams = share_of(max_subscribers)
        self._open: Counter[tuple[int, bool]] = Counter()
        self._paid_until_s: dict[int, float] = {}

    @contextlib.contextmanager
    def place(self, uid: int, is_subscriber: bool) -> Iterator[None]:
        key, most = (uid, is_subscriber), self._most_streams if is_subscriber else _CALLS_BESIDE_STREAMS
        if self._open[key] >= most:
            raise LimitError(
                f"you have {most} {'streams' if is_subscriber else 'calls'} open, which is one user's share",
                "close one, or wait for it to end",
            )
        self._open[key] += 1
        try:
            yield
        finally:
            self._open -= Counter([key])

    async def pace(self, uid: int) -> None:
        """For what is audited, so that nobody can quickly push earlier lines out of the log."""
        now_s = time.monotonic()
        self._paid_until_s = {
            user: until_s for user, until_s in self._paid_until_s.items() if until_s > now_s
        }
        until_s = self._paid_until_s[uid] = self._paid_until_s.get(uid, now_s) + 1 / _ACTIONS_PER_S
        await asyncio.sleep(until_s - now_s - _BURST / _ACTIONS_PER_S)


class ThreadsByUser(ThreadPoolExecutor):
    """The event loop's executor. A user's slow calls queue behind each other, and hold up nobody else's."""

    def __init__(self) -> None:
        super().__init__(_OPERATOR_THREADS, "rpc")
        self._guard = threading.Lock()
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._pending: Counter[int] = Counter()

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        caller = CALLER.get(None)
        if caller is None or (uid := caller.uid) is None:
            return super().submit(function, *args, **keywords)
        with self._guard:
            if uid not in self._pools:
                self._pools[uid] = ThreadPoolExecutor(_USER_THREADS, "user-rpc")
            self._pending[uid] += 1
            future = self._pools[uid].submit(function, *args, **keywords)
        future.add_done_callback(lambda _: self._done(uid))
        return future

    def _done(self, uid: int) -> None:
        with self._guard:
            self._pending -= Counter([uid])
            if uid not in self._pending:
                self._pools.pop(uid).shutdown(wait=False)
