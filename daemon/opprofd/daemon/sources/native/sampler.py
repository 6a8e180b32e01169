"""What the two ways of taking snapshots have in common.

A sampler's methods are called with the drain thread's lock held. `flush` brings its sink up to date, and
raises whatever ended the sampling.
"""

from dataclasses import dataclass, field

from opprofd.daemon.sources.base import SourceHealth
from opprofd.daemon.sources.native.tally import OperatorTally
from opprofd.daemon.sources.native.unwind.address_space import AddressSpace
from opprofd.protos.v1.common_pb2 import Timing


@dataclass
class Quality:
    refused: int = 0
    dropped: int = 0
    cost_ns: int = 0
    pauses: Timing = field(default_factory=Timing)
    problem: SourceHealth | None = None


class SampleSink:
    """Where a sampler puts what it has seen of one process."""

    def __init__(self, space: AddressSpace) -> None:
        self.space = space
        self.tally = OperatorTally()
        self.quality = Quality()
        self.missed_at_ns = -(1 << 62)
        """The end of the last window in which a significant share of the time had no samples."""
