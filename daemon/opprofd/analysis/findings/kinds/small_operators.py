"""So many operators, each so small, that calling them costs more than what they compute."""

from opprofd.analysis.classify.labels import GIL_WAIT, NO_WORK, POOL_WORK, is_operator
from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.rules import MODEL_PHASES, OPERATOR, Activity, Mark
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import Hotspot, at, call_path, finding, hottest
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats, share_of_line
from opprofd.analysis.findings.evidence.unclassified import interpreting, unclassified_spot
from opprofd.common.units import format_ms, format_share
from opprofd.protos.v1.verdict_pb2 import Finding

_ADVICE = "Replace the loop with operations on whole tensors, raise the batch size, or compile the function."
_OF_POOLS = (*NO_WORK, POOL_WORK)
_UNSEEN = 0.01
_NUMPY_CORE = "(in _multiarray_umath)"


def find(trainer: ProcessStats, job: JobStats) -> Finding | None:
    return _sampled(trainer) or _tight_loop(trainer) or _traced(trainer)


def _sampled(trainer: ProcessStats) -> Finding | None:
    loop = unclassified_spot(trainer)
    # The backward pass mirrors a loop of operators, beside which the optimizer's few calls vanish.
    unrolled = trainer.phases["backward"] > thresholds.UNROLLED * max(trainer.phases["optimizer"], _UNSEEN)
    in_loop = max(loop.share if loop else 0, thresholds.DISPATCH[1][0] * unrolled)
    _, least_around, least_per_call = next(row for row in thresholds.DISPATCH if row[0] <= in_loop)
    per_call, around = trainer.steady(_per_call, least_per_call), trainer.steady(_dispatching, least_around)
    if per_call is None or around is None or per_call < around * thresholds.PER_CALL:
        return None
    share = max(around, loop.share * (1 - (trainer.asleep or 0))) if loop else around
    # The backward pass only repeats what the forward pass set up.
    sites = trainer.sites(Activity.UNCLASSIFIED, Activity.FRAMEWORK)
    spot = hottest({site: part for site, part in sites.items() if site.phase != "backward"})
    operators = _named(trainer)
    common = ", ".join(sorted(operators, key=operators.__getitem__, reverse=True)[:3])
    evidence = [
        f"{format_share(around)} of the time is spent around operators, not computing",
        f"mostly {common}",
    ]
    return _finding(trainer, share, spot, evidence)


def _tight_loop(trainer: ProcessStats) -> Finding | None:
    """One line that calls an operator on a few numbers: most of the call's cost then lies inside the operator."""
    loop = unclassified_spot(trainer)
    if not loop or not loop.line:
        return None
    share = trainer.steady(
        lambda one: share_of_line(one.sites(Activity.UNCLASSIFIED), loop.line), thresholds.TIGHT_LOOP
    )
    if share is None:
        return None
    # Whatever the rest of the step could account for is not this line's.
    elsewhere = sum(
        part
        for site, part in trainer.training.items()
        if site.line != loop.line
        and site.activity is not Activity.FRAMEWORK
        and site.phase not in MODEL_PHASES
    )
    rows = trainer.operators or {}
    bookkeeping = _per_call(trainer) - trainer.as_wall(rows.get(GIL_WAIT, 0.0))
    python = interpreting(trainer) - thresholds.PYTHON_PER_CALL * bookkeeping - elsewhere
    # A pool's threads are in operators too, so those are what the training thread's other rows leave.
    outside = (cores for name, cores in rows.items() if not is_operator(name) and name not in _OF_POOLS)
    computing = share - (trainer.asleep or 0) - trainer.as_wall(sum(outside))
    in_operators = trainer.as_wall(sum(_named(trainer).values()))
    if min(python, computing, in_operators) < thresholds.TIGHT_LOOP_PART * share:
        return None
    evidence = [f"{format_share(min(python / share, 1))} of that line's time is Python between operators"]
    return _finding(trainer, share, loop, evidence)


def _named(one: ProcessStats) -> dict[str, float]:
    return {name: cores for name, cores in (one.operators or {}).items() if is_operator(name)}


def _per_call(one: ProcessStats) -> float:
    operators = one.operators or {}
    # In a stripped NumPy this row holds the large loops too, but those release the GIL.
    held = one.gil(training=True)
    in_numpy = min(operators.get(_NUMPY_CORE, 0.0), 1.0 if held is None else sum(held.values()))
    rows = (cores for name, cores in operators.items() if Mark.PER_CALL in meaning_of(OPERATOR, name).marks)
    return one.as_wall(in_numpy + sum(rows))


def _dispatching(one: ProcessStats) -> float:
    in_step = one.share(Activity.UNCLASSIFIED, Activity.FRAMEWORK) if one.training else 1 - one.phases["data"]
    # A loader in the trainer interprets too, and that is another finding.
    return max(_per_call(one) + interpreting(one) - (1 - in_step) * (1 - (one.asleep or 0)), 0.0)


def _traced(trainer: ProcessStats) -> Finding | None:
    traced = trainer.traced.traced
    calls = sum(row.cpu.count for row in traced.operators)
    if calls < thresholds.SMALL_OPERATOR_CALLS * max(traced.steps, traced.captures, 1):
        return None
    # With a GPU the host only launches, so an operator's size is that of its kernels.
    launches = sum(kernel.gpu.count for kernel in traced.kernels)
    if launches:
        calls, work_ns = launches, sum(kernel.gpu.total_ns for kernel in traced.kernels)
    else:
        work_ns = sum(row.self_ns for row in traced.operators)
    small_ns = sum(
        row.self_ns for row in traced.operators if row.self_ns < thresholds.SMALL_OPERATOR_NS * row.cpu.count
    )
    share = small_ns / max(traced.duration_ns, small_ns, 1)
    if work_ns >= thresholds.SMALL_OPERATOR_NS * calls or share < thresholds.SMALL_OPERATOR_TRACED:
        return None
    spot = hottest(trainer.traced_sites(lambda call: call.cpu.count))
    mean = format_ms(work_ns / calls / 1e6)
    return _finding(trainer, share, spot, [f"{calls:,} traced calls took {mean} each on average"])


def _finding(trainer: ProcessStats, share: float, spot: Hotspot | None, evidence: list[str]) -> Finding:
    message = f"{format_share(share)} of the time goes to calling tiny operators{at(spot)}"
    return finding("small_operators", trainer, share, message, spot, [*evidence, call_path(spot)], _ADVICE)
