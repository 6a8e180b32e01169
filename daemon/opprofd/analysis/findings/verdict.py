"""Asking every finding, and keeping the causes rather than their symptoms."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial

from opprofd.analysis.breakdown.limit import job_limit
from opprofd.analysis.classify.namesakes import files_of, telling_apart
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.claims import RowKind, claimed, episode, largest_parts
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats, longest_seen
from opprofd.analysis.findings.evidence.progress.slow_period import SlowPeriod
from opprofd.analysis.findings.evidence.ranks.waits import how_many_observed
from opprofd.analysis.findings.kinds import (
    communication,
    gpu_idle,
    gpu_sync,
    gpu_throttled,
    hang,
    io,
    memory_growth,
    out_of_memory,
    recompilation,
    slowdown,
    straggler,
)
from opprofd.analysis.findings.kinds.host import (
    checkpoint,
    cpu_contention,
    data_loading,
    gc,
    gil,
    python_overhead,
    small_operators,
)
from opprofd.analysis.findings.kinds.waste import (
    debug_mode,
    evaluation,
    growing_cost,
    respawned_workers,
    slow_path,
    upkeep,
)
from opprofd.analysis.findings.no_finding import cannot_tell, conclude
from opprofd.analysis.findings.several_jobs import combined
from opprofd.analysis.findings.wording import who, who_all
from opprofd.analysis.window.jobs import UNNAMED, by_job
from opprofd.protos.v1.verdict_pb2 import OUTCOME_FINDING, OUTCOME_HUNG, Finding, Verdict
from opprofd.protos.v1.window_pb2 import Window

Finder = Callable[[ProcessStats, JobStats], Finding | None]

# These claim rows, and the first to claim a row keeps it.
_CLAIMS: tuple[RowKind, ...] = (recompilation.claim, evaluation.claim)
# The same, after those, but only where the host or its data is the limit.
_HOST_CLAIMS: tuple[RowKind, ...] = (
    debug_mode.claim,
    checkpoint.claim,
    gc.claim,
    gil.claim,
    growing_cost.claim,
    slow_path.claim,
    slow_path.claim_conversions,
    respawned_workers.claim,
    data_loading.claim,
    gpu_sync.claim,
    small_operators.claim,
    io.claim,
    upkeep.claim_optimizer,
    upkeep.claim_copies,
    upkeep.claim_bookkeeping,
    growing_cost.claim_long_graph,
    *[python_overhead.claim] * 3,  # one for each of the largest few
    cpu_contention.claim,
)
_ALWAYS: tuple[Finder, ...] = (
    gpu_throttled.find,
    gpu_throttled.find_fault,
)


def diagnose(windows: Sequence[Window], unread_ranks: Collection[int] = ()) -> Verdict:
    """`windows` are of any processes and hosts, in the order in which they ended. Each job is judged alone.

    Where they are of a few ranks that speak for one job, `unread_ranks` are the others that are observed.
    """
    jobs = by_job(windows) or {UNNAMED: []}
    return combined({key: _diagnose_job(JobStats(own, unread_ranks)) for key, own in jobs.items()})


def _diagnose_job(job: JobStats) -> Verdict:
    with telling_apart(_files(job)):
        verdict = _verdict_on(job)
    if limit := job_limit([one.limit for one in job.trainers], verdict):
        verdict.limit.by, verdict.limit.share = limit.by, limit.share
        verdict.limit.may_be_communication = limit.may_be_communication
    return verdict


def _files(job: JobStats) -> set[str]:
    """Ranks run the same code, so one of them and its workers speak for the rest."""
    return files_of(
        one.window for trainer in job.trainers[:1] for one in (trainer, *longest_seen(job.helpers(trainer)))
    )


def _verdict_on(job: JobStats) -> Verdict:
    if not job.trainers:
        return cannot_tell("nothing has been sampled")
    findings: list[Finding] = []
    hangs: list[Finding] = []
    doubts: list[str] = []
    for peers in job.peer_groups:
        stall = hang.final_stall(peers, job)
        if stall and stall.hung:
            hangs.append(hang.describe(stall, peers, job))
            findings += filter(None, (gpu_throttled.find_fault(one, job) for one in peers))
            continue
        doubts += filter(None, [hang.doubt(stall, peers[0])])
        findings += hang.find_earlier(peers, job)
        if not (stall and stall.hides_steps):
            findings += _judge_peers(peers, job) + memory_growth.find(peers, job)
    findings = (
        hangs + out_of_memory.find(job) + sorted(findings, key=partial(_importance, findings), reverse=True)
    )
    if any(finding.kind != "cpu_contention" for finding in findings):
        outcome = OUTCOME_HUNG if hangs else OUTCOME_FINDING
        verdict = Verdict(outcome=outcome, headline=findings[0].message, findings=findings)
    else:
        one = job.trainers[0]
        doubts += filter(None, [episode(_row_kinds(one), one, job)])
        verdict = conclude(job, doubts, findings)
    verdict.summary = verdict.summary or _summary(job, findings)
    if partly := next(filter(None, map(how_many_observed, job.peer_groups)), ""):
        verdict.headline += f"; {partly}"
    return verdict


def _summary(job: JobStats, findings: list[Finding]) -> str:
    """Of the rank that the first finding blames."""
    ranks = [first.rank for first in findings[:1] if first.HasField("rank")]
    one = next((one for one in job.trainers if one.rank in ranks), job.trainers[0])
    parts = largest_parts(one.rows)
    return f"on {who(one)}, {parts}" if parts and len(job.trainers) > 1 else parts


def _importance(findings: list[Finding], finding: Finding) -> tuple[bool, float, bool]:
    """A busy host slows any job, so what is wrong with the job itself comes first."""
    cause = gpu_idle.cause_of(finding, findings)
    return finding.kind != "cpu_contention", (cause or finding).share, cause is None


def _judge_peers(peers: list[ProcessStats], job: JobStats) -> list[Finding]:
    slower = slowdown.find(peers, job)
    if not slower:
        return _steady_findings(peers, job)
    grown, period = slower
    if grown and period.gradual:
        return _with_growth(_steady_findings(peers, job), grown)
    before, after = (
        [part for one in peers if (part := side.of(one))] for side in (period.before, period.after)
    )
    if not grown:
        return _with_contention(_steady_findings(peers, job), _steady_findings(after, job), period)
    # What was wrong before is still wrong, but is a smaller part of a longer step. What is new is the cause.
    old = {(finding.kind, finding.function) for finding in _steady_findings(before, job)}
    findings = [grown]
    for finding in _steady_findings(after, job):
        is_new = finding.HasField("share") and (finding.kind, finding.function) not in old
        if is_new and finding.function == grown.function:
            grown.evidence.append(f"since then, {finding.message}")
            grown.advice = finding.advice or grown.advice
        else:
            findings.append(_during(period, finding))
    return findings


def _during(period: SlowPeriod, finding: Finding) -> Finding:
    """Its figures are of that time alone."""
    finding.since_unix_ns, finding.until_unix_ns = period.began_unix_ns, period.after.end_unix_ns
    return finding


def _with_growth(findings: list[Finding], grown: Finding) -> list[Finding]:
    """A finding about the function that grows is about the same time, and is told once."""
    same = next((one for one in findings if one.function == grown.function and one.HasField("share")), None)
    if not same or not grown.function or same.kind == "memory_growth":
        return [grown, *findings]
    if same.kind == "costly_operator":
        same.evidence.append(grown.message)
        return findings
    grown.evidence.append(same.message)
    return [grown, *(one for one in findings if one is not same)]


def _with_contention(findings: list[Finding], lately: list[Finding], period: SlowPeriod) -> list[Finding]:
    """The whole time's findings, but for a busy host, which is told as it has been since steps grew."""
    for crowded in (finding for finding in lately if finding.kind == "cpu_contention"):
        crowded.message = f"{slowdown.change(period)}, and since then {crowded.message}"
        return [_during(period, crowded), *(finding for finding in findings if finding.kind != crowded.kind)]
    return findings


def _steady_findings(peers: list[ProcessStats], job: JobStats) -> list[Finding]:
    late = straggler.find(peers, job)
    by_kind: dict[tuple[tuple[str, bool], int], list[tuple[Finding, ProcessStats]]] = defaultdict(list)
    for one in peers:
        seen: Counter[tuple[str, bool]] = Counter()
        for finding in _judge_trainer(one, job):
            kind = finding.kind, finding.HasField("share")
            seen[kind] += 1
            if not late or finding.kind == "gpu_throttled":
                by_kind[kind, seen[kind]].append((finding, one))
            elif (one.host, one.process.pid) == (late.host, late.pid):
                late.evidence.append(f"on that rank, {finding.message}")
    findings = list(filter(None, (late, communication.find(peers, job))))
    for found in by_kind.values():
        worst, its_trainer = max(found, key=lambda pair: pair[0].share)
        if others := [one for _, one in found if one is not its_trainer]:
            worst.evidence.append(f"also on {who_all(others)}")
        elif len(peers) > 1 and who(its_trainer) not in worst.message:
            worst.message = f"on {who(its_trainer)}, {worst.message}"
        findings.append(worst)
    return findings


def _row_kinds(one: ProcessStats) -> tuple[RowKind, ...]:
    return _CLAIMS + _HOST_CLAIMS * one.host_matters


def _judge_trainer(one: ProcessStats, job: JobStats) -> list[Finding]:
    if one.duration_ns < thresholds.LEAST_OBSERVED_NS and not one.traced.traced.operators:
        return []
    causes = list(claimed(_row_kinds(one), one, job))
    others = (gpu_idle.find(one, causes), *(finder(one, job) for finder in _ALWAYS))
    return [*causes, *filter(None, others)]
