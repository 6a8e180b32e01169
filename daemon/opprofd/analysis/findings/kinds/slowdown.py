"""Steps take longer than they did: since when, and which rows grew."""

from typing import NamedTuple

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.places import place_of
from opprofd.analysis.breakdown.wording import activity_text
from opprofd.analysis.classify.rules import Activity, Phase
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.claims import finding
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.evidence.progress.growth import Growth
from opprofd.analysis.findings.evidence.progress.slow_period import Period, SlowPeriod, slow_periods
from opprofd.analysis.findings.evidence.ranks.waits import waiting
from opprofd.analysis.findings.evidence.workers import Worker, busiest_worker, cores_used
from opprofd.analysis.findings.wording import at, call_path, clock, who
from opprofd.analysis.window.stacks import Frame, decode_stacks
from opprofd.common.grouping import group_by
from opprofd.common.units import MS, format_ms
from opprofd.protos.v1.traced_pb2 import Call
from opprofd.protos.v1.verdict_pb2 import Finding
from opprofd.protos.v1.window_pb2 import Window

_SUDDEN = "Look at what changed for this line at that time: its inputs, a schedule, or whatever it waits for."
_GRADUAL = "Look for something that this line works through and that grows with every step, such as a list or a graph."
_ON_GPU = "The GPU's work takes longer, and the line is only where the host waits for it."
_SHAPES = " --trace adds the input shapes."
_RANKS_TRIED = 3  # ranks step together, so a few speak for all
_MORE_CORES = 0.25
# These take longer whenever another of the job's threads lacks a core.
_WAIT_FOR_THREADS = (
    activities.OPERATOR,
    activities.COLLECTIVE,
    activities.GIL,
    activities.LOCK,
    activities.UNKNOWN,
)


class Slowdown(NamedTuple):
    finding: Finding | None
    """None if other processes took its cores, which is no slowdown of the job's code."""
    period: SlowPeriod


class _Sides(NamedTuple):
    before: ProcessStats
    after: ProcessStats


def find(peers: list[ProcessStats], job: JobStats) -> Slowdown | None:
    crowded = None
    for period in next(filter(None, map(slow_periods, peers[:_RANKS_TRIED])), []):
        known = {one: sides for one in peers if (sides := _sides(one, period))}
        if not known:
            continue
        culprit = (
            min(known, key=lambda one: waiting(known[one].after)) if len(known) > 1 else next(iter(known))
        )
        sides = known[culprit]
        growth = Growth.of(sides.before.rows, period.before_ns, sides.after.rows, period.after_ns)
        helpers = [during for helper in job.helpers(culprit) if (during := period.after.of(helper))]
        awaited = growth.cause.doing(activities.DATA, activities.LOCK).part_of(growth.cause) > 1 / 2
        worker = busiest_worker(sides.after, helpers) if awaited else None
        least = _least_factor(period, growth, sides)
        if _own_factor(period, growth, culprit, worker, job) >= least:
            return Slowdown(_describe(period, growth, culprit, worker, job), period)
        if period.factor >= thresholds.SLOWDOWN and not period.over:
            crowded = crowded or Slowdown(None, period)
    return crowded


def change(period: SlowPeriod) -> str:
    times = f"from {format_ms(period.before_ns / MS)} to {format_ms(period.after_ns / MS)}"
    began, ended = clock(period.began_unix_ns), clock(period.after.end_unix_ns)
    if period.over:
        return f"steps went {times} between {began} and {ended}"
    return (
        f"steps have grown steadily {times} since {began}"
        if period.gradual
        else f"steps went {times} at about {began}"
    )


def _sides(one: ProcessStats, period: SlowPeriod) -> _Sides | None:
    before, after = period.before.of(one), period.after.of(one)
    return _Sides(before, after) if before and after else None


def _samples(one: ProcessStats) -> int:
    """Those that say what its own time is made of."""
    window, tid = one.window, one.training_tid
    running = sum(row.samples for row in window.native.lines if row.tid == tid)
    asleep = sum(row.samples for row in window.waits)
    return running + asleep if running else sum(row.samples for row in window.python.stacks if row.training)


def _least_factor(period: SlowPeriod, growth: Growth, sides: _Sides) -> float:
    """For a while, a shared host can slow alike all rows that run, or wait for a process that does."""
    if period.after.end_unix_ns - period.before.start_unix_ns >= 2 * thresholds.LONG_NS:
        is_long = period.gradual or min(side.duration_ns for side in period[:2]) >= thresholds.LONG_NS
        return thresholds.SLOWDOWN_SLIGHT if is_long else thresholds.SLOWDOWN
    if growth.has_shifted(*map(_samples, sides)):
        return thresholds.SLOWDOWN_SLIGHT if period.gradual else thresholds.SLOWDOWN
    waits = growth.where(lambda row: row.activity == activities.SLEEP or row.waits_for in ("file", "socket"))
    return thresholds.SLOWDOWN if waits.ns > growth.ns / 2 else thresholds.SLOWDOWN_ALIKE


def _own_factor(
    period: SlowPeriod, growth: Growth, one: ProcessStats, worker: Worker | None, job: JobStats
) -> float:
    """How much longer a step would have become if other processes had left it its cores."""
    family = [one, *job.helpers(one)]
    asked = [
        one,
        *job.peers(one)[:_RANKS_TRIED],
        *(own for own in family if worker and own.key == worker.process.key),
    ]
    was, now = (
        max(during.rows.doing(activities.CORE).share for each in asked if (during := side.of(each)))
        for side in (period.before, period.after)
    )
    used = [cores_used(family, during) for side in (period.before, period.after) if (during := side.of(one))]
    if now <= was or used[1] >= used[0] + _MORE_CORES:
        return period.factor
    own = growth.where(lambda row: row.activity != activities.CORE)
    largest = next(iter(own.by(lambda row: row.activity)), activities.UNKNOWN)
    if now - was >= thresholds.SLOWDOWN_SHIFT and largest in _WAIT_FOR_THREADS:
        return 1
    return period.factor * (1 - now) / (1 - was)


def _describe(
    period: SlowPeriod, growth: Growth, one: ProcessStats, worker: Worker | None, job: JobStats
) -> Finding:
    rows, evidence, blamed = growth.cause, growth.described(_samples(period.after.of(one) or one)), one
    doing = next(iter(growth.where(rows.shares.__contains__).by(activity_text)), "")
    cause = f"more time goes to {doing}{at(rows.line)}" if rows.line else ""
    advice = _GRADUAL if period.gradual else _SUDDEN
    if worker:
        rows, blamed = _of_worker(period, worker, one, job).cause or worker.rows, worker.process
        cause = f"it waits longer for {worker.name}, whose time grew{at(rows.line)}"
    elif rows.doing(activities.GPU).part_of(rows) > 1 / 2:
        cause, advice = f"it waits longer for the GPU{at(rows.line)}", _ON_GPU
    line, stack = rows.line, call_path(rows.stack)
    if shape := _shape_change(one, period):
        line, cause, stack = shape[0] or line, shape[1], stack * (shape[0] in (None, line))
    elif (
        rows.doing(activities.OPERATOR, activities.GPU).part_of(rows) > 1 / 2 and not one.traced.traced.calls
    ):
        advice += _SHAPES
    where = f"on {who(one)}, " * (len(job.peers(one)) > 1)
    message = change(period) + f": {where}{cause}" * bool(cause)
    lost_ms = (period.after_ns - period.before_ns) / MS
    evidence = evidence or ["no samples show which rows grew"]
    during = period.began_unix_ns, period.after.end_unix_ns
    return finding(
        "slowdown", blamed, 1 - 1 / period.factor, message, line, [*evidence, stack], advice, lost_ms, during
    )


def _of_worker(period: SlowPeriod, worker: Worker, one: ProcessStats, job: JobStats) -> Growth:
    """Its busiest line now may have been as busy before."""
    whole = next((each for each in job.helpers(one) if each.key == worker.process.key), None)
    before = period.before.of(whole) if whole else None
    was = before.rows * period.before_ns if before else worker.rows * 0
    return Growth(was.where(lambda row: row.activity != activities.DATA), worker.rows * period.after_ns)


def _shape_change(one: ProcessStats, period: SlowPeriod) -> tuple[Frame | None, str] | None:
    """The call that takes most among those whose inputs are new, or the costliest if none was traced before."""
    before, after = Period(0, period.before.end_unix_ns).of(one), period.after.of(one)
    if not after or not after.traced.traced.calls:
        return None
    earlier = before.traced if before else Window()
    old_places, places = (list(map(place_of, decode_stacks(w.stack_table))) for w in (earlier, after.traced))
    known = group_by(earlier.traced.calls, lambda old: (old.operator, old_places[old.stack].line))

    def at_same_line(call: Call) -> list[Call]:
        return known[call.operator, places[call.stack].line]

    shaped = (call for call in after.traced.traced.calls if call.shapes)
    new = [call for call in shaped if all(old.shapes != call.shapes for old in at_same_line(call))]
    # A backward call's shapes are derived from those of the forward call, which the user wrote.
    call = max(
        new, key=lambda call: _cost_ns(call) * (1 if call.phase == Phase.BACKWARD else 3), default=None
    )
    if not call or sum(map(_cost_ns, new)) < after.traced.traced.duration_ns * (1 - 1 / period.factor) / 2:
        return None
    if places[call.stack].site.activity is Activity.COLLECTIVE:
        return None
    line, old = places[call.stack].line, max(at_same_line(call), key=_cost_ns, default=None)
    inputs = f"went from {old.shapes} to {call.shapes}" if old else f"now takes most, on {call.shapes}"
    return line, f"{call.operator}{at(line)} {inputs}"


def _cost_ns(call: Call) -> int:
    return max(call.self_ns, call.gpu_ns)
