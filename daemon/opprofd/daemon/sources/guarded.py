"""A source whose failures stay its own, and whose CPU time is counted."""

import time
from collections.abc import Callable
from functools import partial

from opprofd.analysis.window import Draft
from opprofd.common.errors import OpprofdError
from opprofd.daemon.sources.base import Plan, Source, as_expected_error, now_ns, off


class Guarded:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._running = False
        self._failure: OpprofdError | None = None
        self._cpu_ns = 0
        self._held_until_ns = 0
        self._hold: OpprofdError | None = None

    def hold(self, until_ns: int, why: OpprofdError) -> None:
        """It stays off until then."""
        self._held_until_ns, self._hold = until_ns, why

    def start(self, plan: Plan) -> None:
        if now_ns() < self._held_until_ns:
            self._failure = self._hold
        elif not self._running:
            self._running = self._attempt(partial(self.source.start, plan))

    def collect(self, draft: Draft, following: Plan | None) -> None:
        statuses = draft.window.sources
        earlier = len(statuses)
        if self._running:
            self._running = (
                self._attempt(partial(self.source.collect, draft, following)) and following is not None
            )
        if self._failure is not None:
            del statuses[earlier:]
            self.source.add_status(draft, off(*self._failure.args))
        if len(statuses) > earlier:
            statuses[-1].cost_cpu_ns += self._cpu_ns
        self._cpu_ns, self._failure = 0, None
        if following is not None:
            self.start(following)

    def close(self) -> None:
        self._attempt(self.source.close)

    def _attempt(self, action: Callable[[], None]) -> bool:
        began_ns = time.thread_time_ns()
        try:
            action()
            return True
        except Exception as error:
            self._failure = as_expected_error(error, f"the {self.source.name} source")
        finally:
            self._cpu_ns += time.thread_time_ns() - began_ns
        return False
