"""One daemon of a fleet: whether it answers, and how far its clock is from ours."""

import time
from dataclasses import dataclass

from opprofd.analysis.report.processes import NodeRow
from opprofd.client.blocking import Client
from opprofd.common.errors import OpprofdError
from opprofd.common.units import MS

PROBE_TIMEOUT_S = 30
"""A busy host is slow to answer. One that is gone fails much sooner, when the connection does."""
_CLOCK_PROBES = 3


@dataclass(eq=False)
class RemoteNode:
    client: Client
    host: str = ""
    up: bool = False
    error: OpprofdError | None = None
    """Why it is down."""
    clock_offset_ns: int = 0
    """Its clock minus ours."""

    def synchronize(self) -> None:
        """Takes the offset from the quickest of a few round trips."""
        probes = []
        for _ in range(_CLOCK_PROBES):
            sent = time.time_ns()
            info = self.client.info(PROBE_TIMEOUT_S)
            round_trip = time.time_ns() - sent
            probes.append((round_trip, info.unix_ns - sent - round_trip // 2))
        round_trip, offset = min(probes)
        self.host = info.host
        if abs(offset - self.clock_offset_ns) > round_trip:  # a smaller change is only noise
            self.clock_offset_ns = offset

    def events(self, capture_id: str) -> bytes:
        """A traced window's raw events, on our clock."""
        data = self.client.events(capture_id)
        if not self.clock_offset_ns:
            return data
        from opprofd.analysis.traces import EventList  # which needs numpy

        events = EventList.decode(data)
        events.rows = events.rows.copy()
        events.rows["start_unix_ns"] -= self.clock_offset_ns
        return events.encode()

    def row(self) -> NodeRow:
        error = self.error
        cause = None if self.up else error.cause if error else "no answer yet"
        return NodeRow(self.client.address, self.host or None, self.up, cause, self.clock_offset_ns / MS)
