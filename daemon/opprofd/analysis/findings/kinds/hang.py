"""No rank makes progress. That is a hang if it has lasted too long for what they do, and else a doubt."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.claims import finding
from opprofd.analysis.findings.commands import opprofd_command
from opprofd.analysis.findings.evidence.missing_rank import among_ranks, waits_for_ranks
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.evidence.progress.awaited import account_of
from opprofd.analysis.findings.evidence.progress.stalled import SERVING, Doing, Stalled
from opprofd.analysis.findings.evidence.progress.stalls import (
    STUB_NS,
    awaits_step,
    is_watched,
    runs_operators,
    same_location,
    stall_location,
    steps_ended,
    time_stalled,
    time_without_step_ns,
)
from opprofd.analysis.findings.evidence.progress.step_times import last_step_unix_ns, long_step_ns
from opprofd.analysis.findings.wording import clock, who
from opprofd.analysis.window import end_unix_ns
from opprofd.common.units import MS, SECOND, format_ms
from opprofd.protos.v1.verdict_pb2 import Finding, Verdict
from opprofd.protos.v1.window_pb2 import Window

# A process's last window may be this much older than another's, beyond its own length, and it has not left the job.
_LAG_NS = 7 * SECOND
_PASSES_A_STEP = 10
_TEARDOWN_NS = 10 * SECOND
"""In which a watchdog may have been ending a hung job."""


class Stall(NamedTuple):
    """The time in which none of a group of peers made progress."""

    by_trainer: dict[ProcessStats, Stalled]
    since_unix_ns: int
    duration_ns: int
    hung: bool
    is_long: bool
    """Too long to say that all is well."""

    @property
    def hides_steps(self) -> bool:
        """Most of what was seen is a step that did not end, so its rows say nothing of what a step costs."""
        first = next(iter(self.by_trainer.values()))
        is_certain = first.doing is Doing.SLEEPS or is_watched(first.during.windows[-1])
        unexplained = not any(one.has_own_finding for one in self.by_trainer.values())
        return self.is_long and is_certain and unexplained and 2 * self.duration_ns > first.whole.duration_ns


def final_stall(peers: Sequence[ProcessStats], job: JobStats) -> Stall | None:
    latest = max(peers, key=lambda one: end_unix_ns(one.windows[-1])).windows
    end_ns = end_unix_ns(latest[-1])
    found = _stall(peers, job, end_ns)
    if latest[-1].last and not (found and found.hung):
        for window in takewhile(
            lambda later: later.start_unix_ns >= end_ns - _TEARDOWN_NS - later.duration_ns, latest[:0:-1]
        ):
            earlier = _stall(peers, job, window.start_unix_ns + STUB_NS // 2)
            if earlier and earlier.hung and earlier.duration_ns >= thresholds.HANG_UNTIMED_NS:
                return earlier
    return found


def describe(stall: Stall, peers: Sequence[ProcessStats], job: JobStats) -> Finding:
    stalled = {one: own.during for one, own in stall.by_trainer.items()}
    account = among_ranks(stalled, peers, lambda one: account_of(stall.by_trainer[one]))
    message = f"{_for_how_long(stall.duration_ns)}: {account.cause}"
    evidence = [_since_when(stall.since_unix_ns), *account.evidence]
    dump = opprofd_command("dump", account.culprit, job)
    advice = account.advice + f" {dump} shows every thread's stack." * account.culprit.is_alive
    during = stall.since_unix_ns, stall.since_unix_ns + stall.duration_ns
    return finding("hang", account.culprit, 1.0, message, account.line, evidence, advice, during=during)


def backdated(hung: Verdict, since_unix_ns: int) -> Verdict:
    """For a hang that is known to have begun before the windows from which it was found."""
    verdict = Verdict()
    verdict.CopyFrom(hung)
    found = verdict.findings[0]
    if 0 < since_unix_ns < found.since_unix_ns:
        was, now = (_for_how_long(found.until_unix_ns - ns) for ns in (found.since_unix_ns, since_unix_ns))
        verdict.headline, found.message = (
            text.replace(was, now, 1) for text in (hung.headline, found.message)
        )
        found.since_unix_ns, found.evidence[0] = since_unix_ns, _since_when(since_unix_ns)
    return verdict


def _for_how_long(duration_ns: int) -> str:
    return f"no progress for {format_ms(duration_ns / MS)}"


def _since_when(unix_ns: int) -> str:
    return f"it has made no progress since {clock(unix_ns)} at the latest"


def find_earlier(peers: Sequence[ProcessStats], job: JobStats) -> list[Finding]:
    """The last one that made the on-hang trigger save stacks, if the job went on afterwards."""
    saved_ns = max((end_unix_ns(w) for one in peers for w in one.windows if w.dump_series), default=math.inf)
    later = [window for window in peers[0].windows if end_unix_ns(window) >= saved_ns]
    if not later:
        return []
    location = stall_location(later[0])
    still = takewhile(lambda window: same_location(stall_location(window), location), later)
    stall = _stall(peers, job, max(map(end_unix_ns, still), default=int(saved_ns)))
    # Unlike a hang at the end, it counts also if an earlier one lasted as long.
    if not stall or stall.duration_ns < _patience_ns(list(stall.by_trainer.values())):
        return []
    found = describe(stall, peers, job)
    found.message = f"earlier, {found.message}"
    found.share = min(stall.duration_ns / max(one.duration_ns for one in peers), 1)
    return [found]


def doubt(stall: Stall | None, one: ProcessStats) -> str:
    """Why it cannot be said that a job which is not hung makes progress, or nothing."""
    if stall and stall.is_long:
        stalled = min(
            stall.by_trainer.values(), key=lambda own: (not own.long_task, waits_for_ranks(own.during))
        )
        duration = format_ms(stall.duration_ns / MS)
        if stalled.long_task == SERVING:
            return f"{who(stalled.whole)} has been idle for {duration}, {SERVING}{stalled.rows.at}"
        counted = is_watched(stalled.during.windows[-1]) or any(map(steps_ended, stalled.before))
        lack = "no step has ended" if counted else "no progress has been seen"
        cause = account_of(stalled).cause
        return f"{lack} for {duration}: {cause}. It may be hung, or {stalled.long_task or 'in a long step'}"
    overdue_ns = time_without_step_ns(one.windows)
    if overdue_ns < thresholds.HANG_NS or overdue_ns < _too_long_ns(one.windows):
        return ""
    rows = one.during(one.windows[-2:]).rows
    if (
        one.windows[-1].ended and not rows.at
    ):  # its script was over, and a framework can take long to shut down
        return ""
    return f"no step has ended for {format_ms(overdue_ns / MS)}: {who(one)} is at work{rows.at}"


def _stall(peers: Sequence[ProcessStats], job: JobStats, until_unix_ns: int) -> Stall | None:
    during = {}
    for one in peers:
        windows = [window for window in one.windows if end_unix_ns(window) <= until_unix_ns]
        if windows and end_unix_ns(windows[-1]) + windows[-1].duration_ns >= until_unix_ns - _LAG_NS:
            if not (own := time_stalled(one, windows)):
                return None
            during[one] = own
    if not during:
        return None
    by_trainer = {one: Stalled(one, own, job) for one, own in during.items()}
    shortest = min(by_trainer.values(), key=lambda one: one.during.duration_ns)
    # It came to this location in the window before, and the last step may have ended early in that.
    start_ns = shortest.during.windows[0].start_unix_ns
    just_before = [window for window in shortest.before[-1:] if awaits_step(window)]
    since_ns = min(last_step_unix_ns(just_before) or start_ns, start_ns)
    duration_ns = shortest.during.duration_ns + sum(
        end_unix_ns(window) - since_ns for window in just_before if since_ns < start_ns
    )
    is_long = duration_ns >= max(thresholds.PAUSE_NS, _too_long_ns(shortest.before))
    least_ns = thresholds.HANG_UNTIMED_NS * any(one.may_end for one in by_trainer.values())
    hung = is_long and duration_ns >= max(least_ns, _patience_ns(list(by_trainer.values())))
    return Stall(by_trainer, since_ns, duration_ns, hung, is_long)


def _too_long_ns(windows: Sequence[Window]) -> float:
    usual_ns, longest_ns = long_step_ns(windows)
    # The longest may itself have been a hang.
    return max(thresholds.HANG_STEPS * usual_ns, min(thresholds.HANG_STEPS * longest_ns, thresholds.LONG_NS))


def _patience_ns(group: list[Stalled]) -> float:
    """The surer it is that nothing is getting done, the sooner it is a hang."""
    if occupied := [one for one in group if one.long_task]:
        is_stuck = all(one.is_overdue and one.loads_nothing for one in occupied)
        return max(thresholds.HANG_UNTIMED_NS, _earlier_steps_ns(group)) if is_stuck else math.inf
    doing = {one.doing for one in group}
    waiting = sum(waits_for_ranks(one.during) for one in group)
    one_is_missing = 0 < waiting < len(group)
    if not doing & {Doing.COMPUTES, Doing.IN_ONE_CALL} and (Doing.SLEEPS in doing or one_is_missing):
        return thresholds.HANG_NS if any(one.before for one in group) else thresholds.PAUSE_NS
    latest = [one.during.windows[-1] for one in group]
    if Doing.IN_ONE_CALL not in doing and all(one.is_overdue for one in group):
        return max(thresholds.HANG_NS, _earlier_steps_ns(group))
    if all(one.is_overdue and not any(map(runs_operators, one.during.windows)) for one in group):
        return max(thresholds.HANG_UNTIMED_NS, _earlier_steps_ns(group))
    if doing == {Doing.WAITS_FOR_GPU} and all(map(is_watched, latest)):
        return thresholds.HANG_UNTIMED_NS
    has_stepped = all(any(map(steps_ended, one.before)) for one in group)
    return thresholds.LONG_NS if waiting or (has_stepped and all(map(_is_counted, latest))) else math.inf


def _earlier_steps_ns(group: list[Stalled]) -> float:
    return _PASSES_A_STEP * max(one.earlier_pass_ns or 0 for one in group)


def _is_counted(window: Window) -> bool:
    """Backward passes are not, in a loop that replays a CUDA graph."""
    return awaits_step(window) or (window.steps.HasField("backward_passes") and not window.gpus)
