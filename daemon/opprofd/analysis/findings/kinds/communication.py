"""Every rank loses time to collectives, even the one for which the others wait."""

from collections.abc import Callable

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.gpu_load import uses_gpu
from opprofd.analysis.classify.user_code import user_frame
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.claims import described, finding, is_steady
from opprofd.analysis.findings.commands import opprofd_command
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.evidence.ranks.waits import (
    DeviceShares,
    device_shares,
    in_collectives,
    in_traced_collectives,
    is_trace_file,
    only_waits,
    unobserved,
)
from opprofd.analysis.findings.wording import call_path, of_the_time, who
from opprofd.analysis.window.communication import bandwidth, best_bandwidth, late_ns
from opprofd.analysis.window.stacks import Frame, decode_stacks
from opprofd.common.grouping import sum_by_key
from opprofd.common.units import MS, SECOND, format_bytes, format_ms, format_share, ratio
from opprofd.protos.v1.traced_pb2 import Collective
from opprofd.protos.v1.verdict_pb2 import Finding

_LISTED = 4
_MANY_CALLS = 10  # a step. A few small ones that take long are waiting for something else.
_LESS = "Or send less for each sample: use larger batches, accumulate gradients under no_sync(), or compress them."
_NETWORK = f"Compare that rate with what the link should give. {_LESS}"
_NCCL = " NCCL_DEBUG=INFO logs which links NCCL uses."
_SMALL = "The messages are small, so their number is the cost: join them into fewer calls, or make them less often."
_UNEVEN = "The ranks arrive at different times. Give them equal work in every step, as by batching by length."


def find(peers: list[ProcessStats], job: JobStats) -> Finding | None:
    seen = [one for one in peers if one.duration_ns >= thresholds.LEAST_OBSERVED_NS or is_trace_file(one)]
    traced = {one: shares for one in seen if (shares := device_shares(one))}
    if traced:
        return _on_gpus(traced, peers)
    return _on_hosts(seen, job) if seen else None


def _on_gpus(traced: dict[ProcessStats, DeviceShares], peers: list[ProcessStats]) -> Finding | None:
    idle = max(shares.idle for shares in traced.values())
    ours = {one: min(_our_stalls(one, own.span_ns, idle), own.exposed) for one, own in traced.items()}
    exposed = {one: ratio(own.exposed - ours[one], 1 - ours[one]) for one, own in traced.items()}
    one = min(exposed, key=exposed.__getitem__)
    share, step_ns = exposed[one], traced[one].step_ns
    is_sliver = traced[one].span_ns < thresholds.SHORT_TRACE_NS
    if share < (1 / 2 if is_sliver else thresholds.LOST_TIME):
        return None
    step_ms = step_ns and share * step_ns * (1 - ours[one]) / MS
    collectives = _collectives(one, lambda row: row.gpu_ns)
    how, advice = _cause(
        one, next(iter(collectives), Collective()), ours[one] * traced[one].span_ns, peers, len(traced)
    )
    message = f"{of_the_time(share, step_ms)} goes to exposed communication{how}"
    evidence = [_exposure(each, traced[each]) for each in _extremes(exposed)]
    evidence += map(_rates, collectives[:_LISTED])
    advice += _NCCL * (_NETWORK in advice)
    return finding("communication", one, share, message, _launching_line(one), evidence, advice, step_ms)


def _our_stalls(one: ProcessStats, traced_ns: int, idle: float = 0) -> float:
    """The share of the traced time in which it waited for a rank that started or saved a window, or was slowed by one.

    That shows as calls which took longer than the quickest of their size, in steps that are longer than usual.
    """
    if is_trace_file(one):
        return 0
    usual_ms = min((third.steps.mean_ms for third in one.thirds if third.steps), default=0)
    longer = 1 - ratio(usual_ms * MS * one.traced.traced.steps, traced_ns)
    return min(ratio(late_ns(one.traced), traced_ns), max(longer, 0) + idle)


def _on_hosts(peers: list[ProcessStats], job: JobStats) -> Finding | None:
    shares = {one: _host_share(one) for one in peers}
    one = min(shares, key=shares.__getitem__)
    share, rows = shares[one], in_collectives(one.rows)
    if share < thresholds.HOST_COMMUNICATION:
        return None
    evidence = [f"{who(each)} spends {format_share(shares[each])} in them" for each in _extremes(shares)]
    if not is_trace_file(one):
        # While one rank is kept from running, the others wait for it.
        held_up = max(each.rows.doing(activities.CORE, activities.PROFILER).share for each in peers)
        is_large = ratio(share - held_up, 1 - held_up) >= thresholds.HOST_COMMUNICATION
        if not is_large or only_waits(one) or not is_steady(rows, one):
            return None
        evidence += [described(rows), call_path(rows.stack)]
    collectives, step_ms = _collectives(one, lambda row: row.transfer_ns), one.ms_a_step(share)
    traced_ns = one.traced.traced.duration_ns
    how, advice = _cause(
        one, next(iter(collectives), Collective()), _our_stalls(one, traced_ns) * traced_ns, peers, len(peers)
    )
    if not collectives:
        advice += f" {opprofd_command('diagnose', one, job, '--trace')} gives their sizes and rates."
    message = f"{of_the_time(share, step_ms)} goes to collectives{rows.at}{how}"
    evidence += map(_rates, collectives[:_LISTED])
    return finding("communication", one, share, message, rows.line, evidence, advice, step_ms)


def _host_share(one: ProcessStats) -> float:
    share = in_traced_collectives(one) if is_trace_file(one) else in_collectives(one.rows).share
    if uses_gpu(one.window):  # a wait costs only as much as the GPU then sits out
        return 0 if one.gpu_busy is None else min(share, 1 - one.gpu_busy)
    return share


def _cause(
    one: ProcessStats, main: Collective, our_stalls_ns: float, peers: list[ProcessStats], measured: int
) -> tuple[str, str]:
    """The end of the message, and the advice."""
    taken_ns = max(main.transfer_ns - our_stalls_ns, main.quickest_ns)
    size, calls = ratio(main.transfer_bytes, main.cpu.count), ratio(main.cpu.count, one.traced.traced.steps)
    is_small = 0 < size < thresholds.SMALL_MESSAGE_BYTES
    how, advice = "", f"Look at the network, and see that the ranks have equal work in every step. {_LESS}"
    if is_small and calls >= _MANY_CALLS:
        how, advice = f"; a step makes {calls:.0f} calls of {main.name}, of {format_bytes(size)} each", _SMALL
    elif is_small or taken_ns > 2 * main.quickest_ns:
        how, advice = f"; {main.name} mostly waits for ranks that come late", _UNEVEN
    elif taken_ns > 0:
        how, advice = (
            f"; {main.name} moves {format_bytes(main.transfer_bytes * SECOND / taken_ns)} a second",
            _NETWORK,
        )
    if absent := unobserved(peers) or "the other ranks" * (measured < len(peers)):
        unseen = f"This may be a wait for {absent}, so look at all ranks together."
        return f", perhaps waiting for other ranks{how}", f"{unseen} {advice}"
    return ", on every rank" * (measured > 1) + how, advice


def _extremes(shares: dict[ProcessStats, float]) -> list[ProcessStats]:
    """All of a few ranks, and of many those with the least and the most."""
    ordered = sorted(shares, key=shares.__getitem__)
    return list(shares) if len(shares) <= _LISTED else [ordered[0], ordered[-1]]


def _exposure(one: ProcessStats, own: DeviceShares) -> str:
    exposed, hidden, span = (format_ms(share * own.span_ns / MS) for share in (own.exposed, own.hidden, 1))
    return f"traced on {who(one)}: {exposed} of {span} exposed, and {hidden} hidden behind computing"


def _collectives(one: ProcessStats, time_ns: Callable[[Collective], int]) -> list[Collective]:
    return sorted(
        (row for row in one.traced.traced.collectives if time_ns(row) > 0), key=time_ns, reverse=True
    )


def _rates(row: Collective) -> str:
    text = f"{row.name}: {format_ms((row.gpu_ns or row.transfer_ns) / MS)}"
    rate, best = bandwidth(row), best_bandwidth(row)
    if rate and best:
        text += f" for {format_bytes(row.transfer_bytes)}, {format_bytes(rate)} a second"
        text += f" and {format_bytes(best)} at best" * (best > rate)
    return text


def _launching_line(one: ProcessStats) -> Frame | None:
    stacks = decode_stacks(one.traced.stack_table)
    parts = (part for part in one.traced.traced.gpu_parts if part.activity == "communication")
    lines = sum_by_key((user_frame(stacks[part.stack]), part.wall_ns) for part in parts)
    return max(lines, key=lines.__getitem__, default=None)
