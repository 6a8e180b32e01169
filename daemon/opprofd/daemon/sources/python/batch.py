"""What one run of py-spy brought back, and how far it can be trusted."""

import math
from typing import NamedTuple

from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.sources.python.run import SpyOutput

# Above this share of failed moments, the time that they stand for is not given to the others.
_MOST_FAILED_SHARE = 0.25
# The count of samples is Poisson: this many standard deviations below half of it is no accident.
_SHORTFALL_SIGMAS = 3
_FEW_FAILURES = 3
SLACK_NS = SECOND // 4
"""One run takes over from another a moment after a window's end. Up to this much of that is overlooked."""

UNREAD = OpprofdError(
    "many samples could not be read: the job called exec, or its stacks are very deep or change very fast",
    "sampling resumes by itself",
)
_BEHIND = OpprofdError("py-spy could not keep up with the rate", "lower --rate, or leave opprofd more CPU")


class Batch(NamedTuple):
    output: SpyOutput
    start_ns: int
    duration_ns: int
    hz: int

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns

    def between(self, start_ns: int, end_ns: int) -> "Batch":
        """The part that stands for that time. Samples bear no times, so they are cut by their order."""
        first, last = (
            (edge_ns - self.start_ns) / max(1, self.duration_ns)
            if abs(edge_ns - own_ns) > SLACK_NS
            else whole
            for edge_ns, own_ns, whole in ((start_ns, self.start_ns, 0), (end_ns, self.end_ns, 1))
        )
        output = self.output if (first, last) == (0, 1) else self.output.part(first, last)
        return Batch(output, start_ns, end_ns - start_ns, self.hz)

    @property
    def mostly_read(self) -> bool:
        return self.output.failed <= _MOST_FAILED_SHARE * (self.output.taken + self.output.failed)

    @property
    def sample_ns(self) -> float:
        """py-spy samples at random moments, so the time is measured and shared out, not counted up."""
        moments = self.output.taken + (0 if self.mostly_read else self.output.failed)
        return self.duration_ns / max(1, moments)

    @property
    def evenly_spread(self) -> bool:
        return self.mostly_read and not self.output.behind

    def fault(self, process_lives: bool) -> OpprofdError | None:
        if not self.mostly_read and self.output.failed > _FEW_FAILURES and process_lives:
            return UNREAD
        half = self.duration_ns * self.hz / SECOND / 2
        too_few = self.output.taken + self.output.failed < half - _SHORTFALL_SIGMAS * math.sqrt(half)
        return _BEHIND if too_few or self.output.behind else None
