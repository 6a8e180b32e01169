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

UNREAD = OpprofdError(
    "many samples could not be read: the job called exec, or its stacks are very deep or change very fast",
    "sampling resumes by itself",
)
_SUSPENDED = OpprofdError("py-spy was suspended for a part of the time")
_BEHIND = OpprofdError("py-spy could not keep up with the rate", "lower --rate, or leave opprofd more CPU")


class Batch(NamedTuple):
    output: SpyOutput
    start_ns: int
    duration_ns: int
    hz: int
    suspended: bool

    @property
    def mostly_read(self) -> bool:
        return self.output.failed <= _MOST_FAILED_SHARE * (self.output.taken + self.output.failed)

    @property
    def sample_ns(self) -> float:
        """py-spy samples at random moments, so the time is measured and shared out, not counted up."""
        moments = self.output.taken + (0 if self.mostly_read else self.output.failed)
        share_ns = self.duration_ns / max(1, moments)
        return min(share_ns, SECOND / self.hz) if self.suspended else share_ns

    @property
    def evenly_spread(self) -> bool:
        return self.mostly_read and not (self.suspended or self.output.bunched)

    def fault(self, process_lives: bool) -> OpprofdError | None:
        if self.suspended:
            return _SUSPENDED
        if not self.mostly_read and self.output.failed > _FEW_FAILURES and process_lives:
            return UNREAD
        half = self.duration_ns * self.hz / SECOND / 2
        too_few = self.output.taken + self.output.failed < half - _SHORTFALL_SIGMAS * math.sqrt(half)
        return _BEHIND if too_few or self.output.bunched else None
