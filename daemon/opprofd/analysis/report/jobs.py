"""The jobs in a report, each with the figures that mean nothing across jobs."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from opprofd.analysis.breakdown.limit import Limit, job_limit
from opprofd.analysis.report.verdict import VerdictLine, verdict_line
from opprofd.analysis.steps.summary import StepSummary, step_summary
from opprofd.analysis.window import ProcessKey, process_key, rank_of
from opprofd.analysis.window.jobs import JobKey
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.verdict_pb2 import Verdict
from opprofd.protos.v1.window_pb2 import Window


class JobRow(Struct):
    id: str | None
    """Unknown for a trace file, and for what release a14cc4c saw outside Slurm."""
    user: str | None
    name: str
    nodes: list[str]
    """The names of its hosts."""
    ranks: list[int]
    """Those that were seen."""
    world_size: int | None
    steps: StepSummary | None
    limit: Limit | None
    verdict: VerdictLine | None


def trainers_among(totals: Sequence[Window]) -> Sequence[Window]:
    return [window for window in totals if window.process.role == ROLE_TRAINER] or totals


def job_row(
    job: JobKey, totals: Sequence[Window], limits: Mapping[ProcessKey, Limit | None], verdict: Verdict
) -> JobRow:
    trainers = trainers_among(totals)
    return JobRow(
        id=job.id or None,
        user=job.user or None,
        name=trainers[0].process.name,
        nodes=sorted({window.host for window in totals}),
        ranks=sorted({rank for rank in map(rank_of, trainers) if rank is not None}),
        world_size=max(window.process.world_size for window in trainers) or None,
        steps=step_summary(trainers),
        limit=job_limit([limits.get(process_key(window)) for window in trainers], verdict),
        verdict=verdict_line(verdict),
    )
