"""When a job's next traced window is due. It knows no clock but the times that it is given."""

from opprofd.common.units import SECOND
from opprofd.protos.v1.tracing_pb2 import TraceSettings

DEFAULT_MAX_OVERHEAD = 0.02
_LEAST_FOR_WINDOWS = 0.25
_SHORTEST_GAP_NS = SECOND
_FIRST_RETRY_NS = 2 * SECOND
_LONGEST_RETRY_NS = 300 * SECOND


class Pacing:
    """One for all ranks, since a stall in any of them holds up the rest: the costliest decides."""

    def __init__(self, settings: TraceSettings) -> None:
        self._every_ns = settings.every_ns if settings.HasField("every_ns") else None
        self._max_overhead = settings.max_overhead if settings.HasField("max_overhead") else None
        if self._every_ns is None and self._max_overhead is None:
            self._max_overhead = DEFAULT_MAX_OVERHEAD
        self._due_ns: int | None = None
        self._failed_rounds = 0
        self._round_succeeded = False

    def due(self, now_ns: int) -> bool:
        """Never before the last round has had some outcome."""
        return self._due_ns is not None and now_ns >= self._due_ns

    def begin_round(self) -> None:
        self._failed_rounds = 0 if self._round_succeeded else self._failed_rounds + 1
        self._due_ns, self._round_succeeded = None, False

    def traced(self, opened_ns: int, closed_ns: int, cost_ns: int) -> None:
        self._round_succeeded = True
        if self._every_ns is not None:
            self._postpone(opened_ns + self._every_ns)
        self.charge(closed_ns, cost_ns)

    def charge(self, closed_ns: int, cost_ns: int, counting_share: float = 0) -> None:
        """For every window, also one that came to nothing. Windows get the share that counting steps leaves."""
        if self._max_overhead is not None:
            share = max(self._max_overhead - counting_share, self._max_overhead * _LEAST_FOR_WINDOWS, 1e-9)
            gap_ns = round(cost_ns / share)
            self._postpone(closed_ns + max(gap_ns, _SHORTEST_GAP_NS))

    def failed(self, now_ns: int) -> None:
        self._postpone(now_ns + min(_FIRST_RETRY_NS << min(self._failed_rounds, 16), _LONGEST_RETRY_NS))

    def _postpone(self, due_ns: int) -> None:
        self._due_ns = max(self._due_ns or 0, due_ns)
