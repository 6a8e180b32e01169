"""How well one process's tracing is going, in the words of its status."""

from dataclasses import dataclass

from opprofd.analysis.units import SECOND
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.trace.connection import Connection
from opprofd.daemon.sources.trace.ledger import Ledger, no_kernels
from opprofd.protos.v1.inspect_pb2 import (
    SOURCE_STATE_DEGRADED,
    SOURCE_STATE_OFF,
    SOURCE_STATE_OK,
    SourceState,
)

_QUIET_WAIT_NS = 60 * SECOND
"""A job may take this long to start before we call it a problem that no window has come."""
_MOST_BLIND_WINDOWS = 3

_DROPPED = ("the agent dropped messages that were not read in time", "leave opprofd more CPU")
_WAITING = {
    "framework": ("the process has not imported PyTorch, Paddle or JAX", "sampling needs none of them"),
    "step": ("no step has ended since the agent was loaded", "profile for longer, or see `opprofd dump`"),
    "": ("no step ended between the request and now", "profile for longer, or see `opprofd dump`"),
}


@dataclass
class Health:
    """What outlasts a window's Ledger."""

    waiting_for: str = "step"
    answers: int = 0
    """Windows that were kept or that failed."""
    blind_windows: int = 0
    """In a row."""
    idle_since_ns: int | None = None
    """Since when the windows have held no operators."""

    @property
    def gave_up(self) -> bool:
        return self.blind_windows >= _MOST_BLIND_WINDOWS

    def judge(
        self, ledger: Ledger, connection: Connection, drops: int, due_ns: list[int], pausing: bool
    ) -> tuple[SourceState.ValueType, str, str]:
        """The state, reason and remedy. `due_ns` has the time of each answer that is still owed."""
        if connection.failure is not None and not ledger.captures:
            return SOURCE_STATE_OFF, connection.failure.cause, connection.failure.remedy
        if self.gave_up and not ledger.captures:
            return SOURCE_STATE_OFF, *no_kernels("in several windows, so tracing has stopped")
        problem = ledger.problem or (_DROPPED if drops else self._unanswered(connection, due_ns, pausing))
        if problem and problem[0]:
            return SOURCE_STATE_DEGRADED, *problem
        return SOURCE_STATE_OK, ledger.remark, ""

    def _unanswered(self, connection: Connection, due_ns: list[int], pausing: bool) -> tuple[str, str] | None:
        """A request that yields nothing must not pass in silence."""
        if connection.loading:
            return ("the agent had not been loaded yet", "profile for longer") if pausing else None
        if self.idle_since_ns is not None and (pausing or now_ns() - self.idle_since_ns > _QUIET_WAIT_NS):
            return "the latest windows held no operators", "profile while the job is at work"
        if due_ns and now_ns() - min(due_ns) >= (0 if pausing and not self.answers else _QUIET_WAIT_NS):
            return _WAITING[self.waiting_for]
        return None
