"""Putting the report together."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, timezone

import msgspec
from msgspec import Struct

from opprofd.analysis.breakdown import Row, breakdown_of
from opprofd.analysis.breakdown.limit import Limit, limit_of
from opprofd.analysis.findings.evidence.recompilations import RecompilationRow, recompilations
from opprofd.analysis.findings.several_jobs import verdict_of
from opprofd.analysis.report import traced
from opprofd.analysis.report.breakdown import BreakdownRow, breakdown_rows, largest
from opprofd.analysis.report.gpu_breakdown import (
    GpuBreakdownRow,
    SynchronizationRow,
    gpu_breakdown_rows,
    largest_on_gpu,
    synchronization_rows,
)
from opprofd.analysis.report.gpus import GpuRow, gpu_rows
from opprofd.analysis.report.jobs import JobRow, job_row, trainers_among
from opprofd.analysis.report.memory import GpuMemoryRow, KeptRow, gpu_memory_rows, kept_rows
from opprofd.analysis.report.operators import OperatorRow, operator_rows
from opprofd.analysis.report.processes import (
    Cost,
    NodeRow,
    ProcessRow,
    SourceRow,
    cost,
    process_row,
    source_rows,
)
from opprofd.analysis.report.stacks import (
    LineRow,
    PhaseRow,
    StackRow,
    ThreadRow,
    line_rows,
    phase_rows,
    phase_times,
    stack_rows,
    thread_rows,
)
from opprofd.analysis.report.verdict import FindingRow, VerdictLine, finding_rows, verdict_line
from opprofd.analysis.steps.summary import StepSummary, TimelinePoint, timeline
from opprofd.analysis.window import process_key, rank_of, spans_of, union
from opprofd.analysis.window.jobs import UNNAMED, JobKey, by_job, job_names
from opprofd.analysis.window.merge import merge_all
from opprofd.common.grouping import group_by
from opprofd.common.units import ms
from opprofd.protos.v1.agent_pb2 import AgentFigures
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from opprofd.protos.v1.native_pb2 import NativeSamples
from opprofd.protos.v1.verdict_pb2 import Verdict
from opprofd.protos.v1.window_pb2 import Window

SCHEMA = 1
_RANKED_TABLES = (
    "stacks",
    "lines",
    "operators",
    "calls",
    "kernels",
    "threads",
    "ranges",
    "collectives",
    "allocations",
    "synchronizations",
    "kept_tensors",
    "recompilations",
)


class Report(Struct):
    """Times are milliseconds, shares run from 0 to 1, unknown is None, and rows come largest first."""

    schema: int
    start: str | None
    duration_ms: float
    verdict: VerdictLine | None
    findings: list[FindingRow]
    processes: list[ProcessRow]
    sources: list[SourceRow]
    cost: Cost
    steps: StepSummary | None
    phases: list[PhaseRow]
    operators: list[OperatorRow]
    lines: list[LineRow]
    threads: list[ThreadRow]
    gpus: list[GpuRow]
    tracing: traced.Tracing | None
    gpu_time: traced.GpuTime | None
    kernels: list[traced.KernelRow]
    ranges: list[traced.RangeRow]
    collectives: list[traced.RangeRow]
    allocations: list[traced.AllocationRow]
    calls: list[traced.CallRow]
    stacks: list[StackRow]
    timeline: list[TimelinePoint]
    nodes: list[NodeRow] = []
    breakdown: list[BreakdownRow] = []
    limit: Limit | None = None
    gpu_breakdown: list[GpuBreakdownRow] = []
    synchronizations: list[SynchronizationRow] = []
    kept_tensors: list[KeptRow] = []
    gpu_memory: list[GpuMemoryRow] = []
    recompilations: list[RecompilationRow] = []
    jobs: list[JobRow] = []
    """With several, `steps`, `limit` and `timeline` above are unknown, and the verdict is the worst one."""

    def top(self, rows: int | None) -> "Report":
        """A copy with only the largest rows of each long table."""
        tables = {name: getattr(self, name)[:rows] for name in _RANKED_TABLES}
        tables["gpu_breakdown"] = largest_on_gpu(self.gpu_breakdown, rows)
        return msgspec.structs.replace(self, breakdown=largest(self.breakdown, rows), **tables)

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)


def build_report(
    totals: Sequence[Window],
    history: Sequence[Window] = (),
    verdict: Verdict | None = None,
    *,
    stacks: bool = True,
    breakdown: Callable[[Window], list[Row]] = breakdown_of,
) -> Report:
    """`totals` has one window for each process, as `merge` gives them; `history` feeds the timeline.

    Without `stacks`, the tables of stacks and of lines stay empty, which saves much of the work.
    """
    totals = sorted(totals, key=_process_order)
    jobs = by_job(totals)
    trainers = [window for own in jobs.values() for window in trainers_among(own)]
    job = totals[0] if len(totals) == 1 else merge_all(map(_job_wide_part, totals))
    covered = union(span for window in totals for span in spans_of(window))
    covered_ns = sum(end - start for start, end in covered)
    all_stacks = [row for window in totals for row in stack_rows(window)] if stacks else []
    all_stacks.sort(key=lambda row: (-row.wall_ms, row.host, row.pid, row.thread, row.training, row.frames))
    trainer_ids = {(window.host, window.process.pid) for window in trainers}
    all_threads = [row for window in totals for row in thread_rows(window)]
    breakdowns = [
        (window, breakdown(window) if _has_breakdown(window, trainer_ids) else []) for window in totals
    ]
    verdict = verdict or Verdict()
    limits = {
        process_key(window): limit_of(window, [(row, row.share) for row in rows])
        for window, rows in breakdowns
        if (window.host, window.process.pid) in trainer_ids
    }
    job_rows = [job_row(key, jobs[key], limits, verdict_of(key, verdict)) for key in sorted(jobs)]
    only = job_rows[0] if len(job_rows) == 1 else None
    names = {key: name for key, name in job_names(jobs).items() if key.id}
    whose = {process_key(window): names.get(key) for key, own in jobs.items() for window in own}
    judged = [(JobKey.of(own.job), own) for own in verdict.jobs] or [(min(jobs, default=UNNAMED), verdict)]
    return Report(
        schema=SCHEMA,
        start=iso_time(covered[0][0]) if covered else None,
        duration_ms=ms(covered_ns),
        verdict=verdict_line(verdict),
        findings=[row for key, own in judged for row in finding_rows(own, names.get(key))],
        processes=[process_row(window, rows, whose[process_key(window)]) for window, rows in breakdowns],
        sources=[row for window in totals for row in source_rows(window)],
        cost=cost(totals, covered_ns),
        jobs=job_rows,
        steps=only.steps if only else None,
        limit=only.limit if only else None,
        breakdown=[row for window, rows in breakdowns for row in breakdown_rows(window, rows)],
        gpu_breakdown=[row for window in totals for row in gpu_breakdown_rows(window)],
        synchronizations=synchronization_rows(totals),
        phases=phase_rows(
            time
            for window, rows in breakdowns
            if (window.host, window.process.pid) in trainer_ids
            for time in phase_times(window, rows)
        ),
        operators=operator_rows(job),
        lines=line_rows([row for row in all_stacks if row.training and (row.host, row.pid) in trainer_ids]),
        threads=sorted(all_threads, key=lambda row: (-row.cpu_ms, row.host, row.pid, row.tid, row.name)),
        gpus=gpu_rows(totals),
        tracing=traced.tracing(job),
        gpu_time=traced.gpu_time(job),
        kernels=traced.kernel_rows(job),
        ranges=traced.range_rows(job),
        collectives=traced.collective_rows(job, totals),
        allocations=traced.allocation_rows(job),
        kept_tensors=kept_rows(job),
        gpu_memory=gpu_memory_rows(totals),
        recompilations=recompilations(job),
        calls=traced.call_rows(job),
        stacks=all_stacks,
        timeline=timeline(history, covered[0][0], only.steps) if covered and only else [],
    )


def reports_by_job(
    totals: Sequence[Window], history: Sequence[Window] = (), verdict: Verdict | None = None
) -> dict[JobKey, Report]:
    """What `build_report` would give if each job had been profiled alone. There is always one."""
    jobs = by_job(totals) or {UNNAMED: []}
    whose = {process_key(window): key for key, own in jobs.items() for window in own}
    histories = group_by(history, lambda window: whose.get(process_key(window)))
    return {
        key: build_report(jobs[key], histories.get(key, ()), verdict_of(key, verdict or Verdict()))
        for key in sorted(jobs)
    }


def iso_time(unix_ns: int) -> str:
    moment = datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(microseconds=unix_ns // 1000)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _has_breakdown(window: Window, trainer_ids: set[tuple[str, int]]) -> bool:
    return window.process.role == ROLE_WORKER or (window.host, window.process.pid) in trainer_ids


def _process_order(window: Window) -> tuple[int, int, str, int]:
    rank = rank_of(window)
    return window.process.role, -1 if rank is None else rank, window.host, window.process.pid


def _job_wide_part(window: Window) -> Window:
    """The tables that are summed over processes."""
    native = NativeSamples(operators=window.native.operators, packages=window.native.packages)
    if not (window.HasField("traced") or window.agent_figures.recompilations):
        return Window(native=native)
    figures = AgentFigures(recompilations=window.agent_figures.recompilations)
    return Window(native=native, traced=window.traced, agent_figures=figures, stack_table=window.stack_table)
