"""The verdict when nothing was found: all is well, or there was no way to know."""

from opprofd.analysis.breakdown import Slice, activities
from opprofd.analysis.breakdown.gpu_load import KEPT_BUSY, uses_gpu
from opprofd.analysis.breakdown.limit import GPU
from opprofd.analysis.breakdown.places import place_of
from opprofd.analysis.classify import gpu_work
from opprofd.analysis.classify.rules import Activity, Phase
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.claims import largest_parts
from opprofd.analysis.findings.commands import opprofd_command
from opprofd.analysis.findings.evidence.evaluating import evaluation_rows
from opprofd.analysis.findings.evidence.failed_samples import too_many_failures
from opprofd.analysis.findings.evidence.model import user_path
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats, longest_seen
from opprofd.analysis.findings.evidence.ranks.waits import in_collectives, unobserved, waits_of
from opprofd.analysis.findings.wording import who
from opprofd.common.grouping import sum_by_key
from opprofd.common.units import SECOND, format_ms, format_share
from opprofd.protos.v1.verdict_pb2 import (
    OUTCOME_CANNOT_TELL,
    OUTCOME_FINDING,
    OUTCOME_NO_BOTTLENECK,
    Finding,
    Verdict,
)

_LONGER, _MINUTE_S = 3, 60


def cannot_tell(reason: str) -> Verdict:
    return Verdict(outcome=OUTCOME_CANNOT_TELL, headline=f"cannot tell, because {reason}")


def conclude(job: JobStats, doubts: list[str], contention: list[Finding]) -> Verdict:
    """A wait for a core is true of it anyway. But it must not hide a doubt about its progress or the samples."""
    verdict = _without_findings(job, doubts)
    verdict.findings.extend(contention)
    if contention and not doubts and not all(map(_failed_samples, longest_seen(job.trainers))):
        is_sure = verdict.outcome == OUTCOME_NO_BOTTLENECK
        rest = "no other cause was found" if is_sure else f"of other causes we {verdict.headline}"
        verdict.findings[0].evidence.append(rest)
        verdict.outcome, verdict.headline = OUTCOME_FINDING, contention[0].message
    return verdict


def _without_findings(job: JobStats, doubts: list[str]) -> Verdict:
    if doubts:
        return cannot_tell(doubts[0] + _longer(job.trainers[0], job))
    asked = longest_seen(job.trainers)
    one = next((one for one in asked if not _doubt(one, job)), None)
    if one is None:
        return cannot_tell(_doubt(asked[0], job))
    if waits := next(filter(None, (_wait_for_unobserved(each, job) for each in asked)), ""):
        return cannot_tell(waits)
    summary = largest_parts(one.rows)
    headline = "; ".join(filter(None, (f"no bottleneck found{_how_so(one)}", summary, _unseen(one))))
    return Verdict(outcome=OUTCOME_NO_BOTTLENECK, headline=headline, summary=summary)


def _wait_for_unobserved(one: ProcessStats, job: JobStats) -> str:
    """Whether all is well then depends on what those ranks do. A wait for its own GPU may be just that."""
    waits = in_collectives(one.rows) if uses_gpu(one.window) else waits_of(one)
    if waits.weight < thresholds.MOST or not unobserved(job.peers(one)):
        return ""
    return f"{who(one)} may be waiting for other ranks for {format_share(waits.share)} of the time{waits.at}"


def _longer(one: ProcessStats, job: JobStats) -> str:
    if one.windows[-1].ended:
        return "; it has ended"
    seconds = max(_LONGER * one.duration_ns // SECOND, _MINUTE_S)
    return f"; watch for longer, with {opprofd_command('diagnose', one, job, '-d', f'{seconds}s')}"


def _doubt(one: ProcessStats, job: JobStats) -> str:
    window, rows = one.window, one.rows
    if window.traced.operators and not window.python.phases:  # a trace file
        if window.traced.kernels and one.gpu_busy is None:
            return "the trace has too few kernels to show how busy the GPU is; trace several whole steps"
        return ""
    if one.duration_ns < thresholds.LEAST_OBSERVED_NS:
        return f"only {format_ms(one.duration_ns / 1e6)} of the job has been seen"
    if not window.python.phases:
        return f"no Python stacks were read{_trouble(one, 'python')}"
    if unreadable := _failed_samples(one):
        return unreadable
    for doing, own in (
        ("compiling or importing", rows.where(_is_starting)),
        ("evaluating", evaluation_rows(rows)),
        ("saving or loading", rows.in_phase(Phase.CHECKPOINT)),
    ):
        if (own - own.doing(activities.CORE)).weight >= thresholds.MOST:
            return f"it was {doing}{own.at} for {format_share(own.share)} of the time{_longer(one, job)}"
    waits = rows.doing(activities.COLLECTIVE)
    if waits.weight >= thresholds.ONE_PLACE and len(waits.by(user_path)) == 1:
        return f"{who(one)} waited for other ranks all the time{_longer(one, job)}"
    return _unexplained(one)


def is_unreadable(one: ProcessStats) -> bool:
    """Then watching for longer will not help."""
    return not one.window.python.phases or bool(_failed_samples(one) or _unexplained(one))


def _unexplained(one: ProcessStats) -> str:
    unknown = one.rows.in_phase(Phase.OTHER).doing(activities.UNKNOWN)
    if unknown.weight < thresholds.MOST or (one.gpu_busy or 0) >= KEPT_BUSY:
        return ""
    share = format_share(unknown.share)
    return f"no samples show what it does for {share} of the time{unknown.at}{_trouble(one, 'native')}"


def _failed_samples(one: ProcessStats) -> str:
    if (failures := too_many_failures(one.window)) is None:
        return ""
    what = "Python stacks" if failures.source == "python" else "native samples"
    return f"{format_share(failures.share)} of the {what} failed{_trouble(one, failures.source)}"


def _is_starting(row: Slice) -> bool:
    return row.phase == Phase.COMPILE or place_of(row.stack).site.activity is Activity.COMPILE


def _trouble(one: ProcessStats, source: str) -> str:
    status = next((row for row in one.window.sources if row.name == source and row.reason), None)
    return f": {status.reason}" + f" ({status.remedy})" * bool(status.remedy) if status else ""


def _how_so(one: ProcessStats) -> str:
    if (busy := one.gpu_busy or 0) >= KEPT_BUSY:
        return f": the GPU is busy {format_share(busy)} of the time{_on_gpu(one)}"
    return ": the GPU is the limit" if one.limit and one.limit.by == GPU else " of a known kind"


def _on_gpu(one: ProcessStats) -> str:
    parts = (part for part in one.window.traced.gpu_parts if part.activity in gpu_work.BUSY)
    work = sum_by_key(
        (part.operator if part.activity == gpu_work.COMPUTE else part.activity, part.wall_ns)
        for part in parts
    )
    if (total_ns := sum(work.values())) <= 0:
        return ""
    largest = max(work, key=work.__getitem__)
    return f", {format_share(work[largest] / total_ns)} of it in {largest}"


def _unseen(one: ProcessStats) -> str:
    if not one.window.python.phases:
        return "a trace cannot show all kinds, so attach to the job for the rest"
    if not one.window.native.operators:
        return "without native samples, garbage collection and tiny operators cannot be seen"
    if one.limit and one.limit.may_be_communication:
        return "only --trace tells computing from waiting for ranks"
    if one.limit and one.limit.by == GPU and not one.window.traced.kernels:
        return "--trace shows what the GPU does"
    return ""
