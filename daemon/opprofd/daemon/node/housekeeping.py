"""What the daemon looks after every few seconds."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable

from opprofd.daemon.linux.libc import release_free_memory
from opprofd.daemon.node.node import Node

log = logging.getLogger(__name__)

_PERIOD_S = 5
_SWEEP_PERIOD_S = 60
_ABANDONED_AFTER_S = 20


class Housekeeping:
    def __init__(self, node: Node, is_followed: Callable[[str], bool]) -> None:
        self._node = node
        self._is_followed = is_followed
        self._followed_at: dict[str, float] = {}
        self._sweep_due_s = 0.0
        self._storage_problem: str | None = None

    async def run(self) -> None:
        gc.freeze()  # the modules are most of what a collection would go through
        while True:
            began_s, cpu_s = time.monotonic(), time.thread_time()
            await asyncio.sleep(_PERIOD_S)
            # The event loop's thread serves the subscribers, and the samplers get what that leaves.
            self._node.budget.spent(
                self, (time.thread_time() - cpu_s) / (time.monotonic() - began_s), _PERIOD_S
            )
            self._end_abandoned()
            release_free_memory()
            if time.monotonic() >= self._sweep_due_s:  # an idle daemon's history must age too
                self._sweep_due_s = time.monotonic() + _SWEEP_PERIOD_S
                await asyncio.to_thread(self._node.storage.sweep)
                gc.collect()  # an ended attachment leaves a few large cycles, too few to set it off
            if self._node.storage.problem != self._storage_problem:
                self._storage_problem = self._node.storage.problem
                log.warning("history: %s", self._storage_problem or "it is being written again")

    def _end_abandoned(self) -> None:
        """A foreground `attach` that was killed must not leave the job profiled for ever."""
        now_s = time.monotonic()
        watched = {
            e.attachment.spec.id: e.attachment for e in self._node.entries() if e.request.needs_subscriber
        }
        self._followed_at = {
            name: now_s if self._is_followed(name) else self._followed_at.get(name, now_s) for name in watched
        }
        for name, followed_s in self._followed_at.items():
            if now_s - followed_s >= _ABANDONED_AFTER_S:
                watched[name].stop("its client has gone")
