"""Which rank a hung job waits for. The others may spin at full CPU and GPU, so their load says nothing."""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from opprofd.analysis.breakdown import activities
from opprofd.analysis.classify.rules import MODEL_PHASES
from opprofd.analysis.findings.evidence.process_stats import ProcessStats
from opprofd.analysis.findings.evidence.progress.account import Account
from opprofd.analysis.findings.evidence.progress.stalled import is_stopped
from opprofd.analysis.findings.evidence.ranks.flight_records import (
    UnfinishedCall,
    groups_of,
    unfinished_collectives,
)
from opprofd.analysis.findings.evidence.ranks.waits import collective_called, is_bare_wait, unobserved
from opprofd.analysis.findings.wording import MOST_LISTED, at, call_path, who_all
from opprofd.analysis.window.stacks import Frame, decode_stacks
from opprofd.common.grouping import group_by

_SAME_CALLS = "Every rank must make the same collective calls, with the same sizes, in the same order."
_SAME_BATCHES = (
    "Give every rank the same number of batches, as DistributedSampler does, or train inside DDP's join(). "
    "If they have, see that no rank skips a step, or makes a collective call that the others do not."
)
_ENDED = "See in its output why it ended. The others wait until their timeout, unless the launcher ends them."
_ELSEWHERE = "See whether they are still running, and diagnose all ranks together, on every host."
_NONE_MISSING = (
    "Look at the network between the ranks, and at their GPUs: NCCL_DEBUG=INFO logs the connections."
)
_RECORDER = " If --trace is on before it hangs, PyTorch's flight recorder shows what each rank called."


class _Waits(IntEnum):
    NO = 0
    PERHAPS = 1
    SURELY = 2


class _RanksAtLine(NamedTuple):
    """The ranks that stand at one line."""

    ranks: list[ProcessStats]
    stalled: ProcessStats
    waits: _Waits
    collective: str | None

    @property
    def line(self) -> Frame | None:
        return self.stalled.rows.line

    @property
    def in_step(self) -> bool:
        """It waits for gradients or for the GPU, and not in a call of its own."""
        rows = self.stalled.rows
        return rows.in_phase(*MODEL_PHASES).weight > 0.5 or not collective_called(rows.stack)

    def waiting(self, for_whom: str = "") -> str:
        """Such as "ranks 0-2 wait for it in barrier, in main (train.py:3)"."""
        subject = _subject(self.ranks, "waits", "wait") + for_whom
        return f"{subject} in {self.collective or 'a collective'}{',' * bool(self.line)}{at(self.line)}"


def waits_for_ranks(stalled: ProcessStats) -> bool:
    """A GPU's collective returns at once, so the wait for it is one for the device, at some later line."""
    rows = stalled.rows
    if not rows.stack:
        return stalled.phases["communication"] + stalled.phases["backward"] > 0
    on_device = (activities.GPU,) if stalled.rank is not None and stalled.process.world_size != 1 else ()
    return rows.doing(activities.COLLECTIVE, *on_device).weight > 0.5


def among_ranks(
    stalled: Mapping[ProcessStats, ProcessStats],
    peers: Sequence[ProcessStats],
    alone: Callable[[ProcessStats], Account],
) -> Account:
    """`stalled` has each live rank's time in its present place. `alone` gives the account of one stuck process."""
    recorded = unfinished_collectives(stalled)
    places = sorted(
        (
            _place(ranks, stalled[ranks[0]], recorded)
            for ranks in group_by(stalled, lambda one: standing_place(stalled[one])).values()
        ),
        key=lambda place: (not is_stopped(place.stalled), place.waits, len(place.ranks)),
    )
    odd, common = places[0], max(places, key=lambda place: (place.waits, len(place.ranks)))
    account = _all_wait(places, peers, recorded) if odd.waits is _Waits.SURELY else None
    if account is None:
        account = alone(odd.ranks[0])
        if len(odd.ranks) > 1:
            account.evidence.append(f"the same on {who_all(odd.ranks[1:])}")
        if common.waits > odd.waits:
            account = account._replace(cause=f"{account.cause}, and {common.waiting(' for it')}")
    stacks = [call_path(place.stalled.rows.stack, who_all(place.ranks)) for place in places[:MOST_LISTED]]
    if len(places) == 1 and odd.waits is not _Waits.SURELY:
        stacks = []
    rest = [text for text in account.evidence if not stacks or text != call_path(odd.stalled.rows.stack)]
    return account._replace(evidence=[*map(str, recorded[:MOST_LISTED]), *rest, *stacks])


def standing_place(stalled: ProcessStats) -> object:
    """From the stacks alone, since a breakdown for each of a thousand ranks takes seconds."""
    window = next((window for window in reversed(stalled.windows) if window.python.stacks), None)
    rows = [row for row in window.python.stacks if row.training] if window else []
    if not (window and rows):
        return None, waits_for_ranks(stalled), is_stopped(stalled)
    commonest = max(rows, key=lambda row: row.wall_ns)
    return decode_stacks(window.stack_table)[commonest.stack], is_stopped(stalled)


def _place(ranks: list[ProcessStats], stalled: ProcessStats, recorded: list[UnfinishedCall]) -> _RanksAtLine:
    entered = next((collective.name for collective in recorded if ranks[0] in collective.waiting), None)
    waits = _Waits.NO
    if not is_stopped(stalled):
        if waits_for_ranks(stalled):
            waits = _Waits.SURELY
        elif stalled.rank is not None and stalled.rows.where(is_bare_wait).weight > 0.5:
            waits = _Waits.SURELY if entered else _Waits.NO if groups_of(stalled) else _Waits.PERHAPS
    return _RanksAtLine(ranks, stalled, waits, collective_called(stalled.rows.stack) or entered)


def _all_wait(
    places: list[_RanksAtLine], peers: Sequence[ProcessStats], recorded: list[UnfinishedCall]
) -> Account | None:
    odd, common = places[0], places[-1]
    live = [one for place in places for one in place.ranks]
    live_ranks = {one.rank for one in live} - {None}
    if ended := [one for one in peers if one not in live and one.rank not in live_ranks]:
        cause = f"{who_all(ended)} ended, and {common.waiting(' for it' if len(ended) == 1 else ' for them')}"
        return Account(ended[0], cause, None, [], _ENDED)
    if absent := unobserved(peers):
        cause = f"{common.waiting()}, probably for {absent}, which could not be observed"
        return Account(common.ranks[0], cause, common.line, [], _ELSEWHERE)
    if len(live) == 1:
        return None
    hint = "" if any(groups_of(place.stalled) for place in places) else _RECORDER
    if len(places) > 1:
        account = _at_different_lines(places)
        return account._replace(advice=account.advice + hint)
    if blamed := _by_records(recorded):
        culprit, cause = blamed
        return Account(
            culprit, cause + f"; all wait{at(odd.line)}" * bool(odd.line), odd.line, [], _SAME_CALLS
        )
    advice = (
        f"{_SAME_CALLS} If they do, the fault lies below. {_NONE_MISSING}{hint}" if hint else _NONE_MISSING
    )
    return Account(live[0], f"{odd.waiting()}, and no rank is anywhere else", odd.line, [], advice)


def _by_records(recorded: list[UnfinishedCall]) -> tuple[ProcessStats, str] | None:
    if recorded and (first := recorded[0]).missing:
        never = (
            f"{who_all(first.missing)} never entered the {first.name} that {who_all(first.waiting)} called"
        )
        return first.missing[0], never
    for calls in group_by(recorded, lambda collective: collective.position).values():
        may_differ = not calls[0].group.unfinished.number or all("all_to_all" in call.name for call in calls)
        if len(calls) > 1 and not may_differ:
            ranks = min((call.waiting for call in calls), key=len)
            return ranks[0], f"{who_all(ranks)} called another collective than the rest, or with other sizes"
    return None


def _at_different_lines(places: list[_RanksAtLine]) -> Account:
    """The ranks that are in a step need not stand together: a broadcast lets its sender go on."""
    inside, outside = ([place for place in places if place.in_step is wanted] for wanted in (True, False))
    if not inside or len(outside) != 1:
        odd, common = (outside or places)[0], places[-1]
        common = places[0] if common is odd else common
        cause = (
            f"the ranks wait for each other in different places: {odd.waiting()}, while {common.waiting()}"
        )
        return Account(odd.ranks[0], cause, odd.line, [], _SAME_CALLS)
    training = inside[-1]._replace(ranks=[one for place in reversed(inside) for one in place.ranks])
    beyond = outside[0]
    still = f"{_subject(training.ranks, 'is', 'are')} still in a step{',' * bool(training.line)}{at(training.line)}"
    # The first ranks get the odd batches, and the first rank is the one with work of its own.
    apart = f"{beyond.waiting()}, while {still}"
    if [one.rank for one in beyond.ranks] == [0]:
        cause = f"{apart}: only rank 0 makes that call, or it has a batch fewer"
        return Account(beyond.ranks[0], cause, beyond.line, [], _SAME_CALLS)
    if len(beyond.ranks) < len(training.ranks):
        cause = f"{_subject(beyond.ranks, 'seems', 'seem')} to have a batch fewer than the rest: {apart}"
        return Account(beyond.ranks[0], cause, beyond.line, [], _SAME_BATCHES)
    more = f"{still}, and seem{'s' * (len(training.ranks) == 1)} to have a batch more than the rest"
    return Account(training.ranks[0], f"{more}: {beyond.waiting()}", training.line, [], _SAME_BATCHES)


def _subject(ranks: list[ProcessStats], singular: str, plural: str) -> str:
    return f"{who_all(ranks)} {singular if len(ranks) == 1 else plural}"
