"""What a choice of line is made from, and what it consists of."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.steps.choosing.survey import Survey
from opprofd.daemon.sources.steps.hardware.probe import Probe, Site

MOST_OPTIMIZERS = 8
"""In one step."""

# How long to wait for better evidence. Waiting loses no step, since the candidates are counting.
BRIEFLY_NS, A_WHILE_NS, LONG_NS, FOR_TRAINING_NS = 1500 * MS, 3 * SECOND, 6 * SECOND, 20 * SECOND


class Choice(NamedTuple):
    optimizer: Site | None = None
    iteration: Site | None = None
    """Runs of the optimizer with no run of this line between them are one step."""
    line: Site | None = None
    """If there is one, this is the step, and any optimizer's steps are the updates inside it."""

    @property
    def sites(self) -> list[Site]:
        return list(filter(None, self))


class Verdict(NamedTuple):
    choice: Choice | None
    candidates: list[Site]
    """The lines to watch, those that matter most first."""


@dataclass(frozen=True)
class Evidence:
    survey: Survey
    probes: Mapping[Site, Probe]
    hot: Container[Site]
    optimizer: Site | None
    optimizer_ran_ns: int
    """When it last did, or 0."""
    has_jax: bool
    now_ns: int
    is_all: bool
    """No more is to come."""

    def times(self, site: Site | None) -> Sequence[int]:
        probe = self.probes.get(site) if site else None
        return probe.times if probe else []

    def has_waited(self, patience_ns: int, since_ns: int) -> bool:
        return self.now_ns - since_ns > patience_ns or (self.is_all and patience_ns <= A_WHILE_NS)

    def line_after(self, patience_ns: int, site: Site) -> Choice | None:
        """That line, once it has counted a step and been watched for so long."""
        is_ready = len(self.times(site)) > 1 and self.has_waited(patience_ns, self.probes[site].start_ns)
        return Choice(line=site) if is_ready else None
