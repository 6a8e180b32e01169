"""What traced windows cost, by the job's own clock: ours, and those of torch.profiler."""

import statistics
import time

from opprofd.client import make_settings
from opprofd.daemon.sources.trace.tracer import DEFAULT_STEPS
from tests.benchmarks.overhead.profilers import ON_REQUEST, attached, opprofd
from tests.benchmarks.overhead.twins import take_turns, train_until

_TURNS_BEFORE = 6
_TURNS_AFTER = 2
"""These count as the window's, since it leaves cold caches and freed memory behind."""
_PAIRS_IN_ATTACHMENT = 4
_LONGEST_SPACING_S = 300


def pairs(client, twins, random):
    """Windows of ours in one twin and of torch.profiler in the other, and what opprofd says that ours cost."""
    ours, theirs = random.sample(twins, 2)
    found = {"ours": [], "torch": []}
    with opprofd(ON_REQUEST, client, ours) as attachment:
        take = {"ours": lambda: _our_window(client, attachment, ours), "torch": lambda: torch_window(theirs)}
        for _ in range(_PAIRS_IN_ATTACHMENT):
            for name in random.sample(list(take), 2):
                found[name].append(take[name]())
    traced = [window.traced for window in attachment.totals]
    reasons = {status.reason for status in attachment.statuses("trace")}
    assert all(each.captures == _PAIRS_IN_ATTACHMENT for each in traced), f"windows were lost: {reasons}"
    return {**found, "shown_ns": max(each.cost_ns for each in traced)}


def _our_window(client, attachment, twin):
    with twin.running():
        twin.train()
        rows = twin.train(_TURNS_BEFORE * twin.steps_in_turn)
    client.trace(attachment.id)
    return _cost_of_window(rows + _through_window(twin), twin)


def _through_window(twin):
    after = _TURNS_AFTER * twin.steps_in_turn

    def over(rows):
        opened = [traced for _, _, traced in rows[-after - 1 - 2 * twin.steps_in_turn :]]
        return any(opened) and not any(opened[-after - 1 :])

    return train_until(twin, over, "a traced window", _LONGEST_SPACING_S)


def _cost_of_window(rows, twin):
    first = [traced for _, _, traced in rows].index(True)
    own = rows[first : first + 1 + DEFAULT_STEPS]
    affected = rows[first : first + len(own) + _TURNS_AFTER * twin.steps_in_turn]
    before = rows[max(0, first - _TURNS_BEFORE * twin.steps_in_turn) : first]
    return {"stall_ns": sum(hooks_ns for _, hooks_ns, _ in own), "cost_ns": _excess_ns(affected, before)}


def _excess_ns(rows, usual):
    usual_ns = statistics.fmean(duration_ns for duration_ns, _, _ in usual)
    return round(sum(duration_ns - usual_ns for duration_ns, _, _ in rows))


def torch_window(twin):
    with twin.running():
        twin.train()
        before = twin.train(_TURNS_BEFORE * twin.steps_in_turn)
        start_ns = max(twin.call("start_profiler"))
        rows = twin.train(DEFAULT_STEPS)
        stall_ns, freeing_ns = max(twin.call("stop_profiler", True))
        rows += twin.train(_TURNS_AFTER * twin.steps_in_turn)
    return {"stall_ns": stall_ns, "cost_ns": start_ns + stall_ns + freeing_ns + _excess_ns(rows, before)}


def spacing(client, twin):
    """The time from one window's end to the next one's, under a plain --trace, and the cost shown between."""
    with attached(client, twin, make_settings(trace=True)) as attachment:
        _through_window(twin)
        began_ns = time.monotonic_ns()
        _through_window(twin)
        spacing_ns = time.monotonic_ns() - began_ns
    counting = max(window.steps.cost_ns / window.duration_ns for window in attachment.totals)
    return {"spacing_ns": spacing_ns, "shown_between": counting}


def first_and_detach(client, twins, seconds, random):
    """For twins that were never watched: their turns before and after one of them has had a window."""
    traced, untouched = twins
    before = take_turns(traced, untouched, seconds, random)
    with attached(client, traced, make_settings(trace=True)):
        rows = _through_window(traced)
    train_until(traced, lambda _: not any(traced.call("is_hooked")), "the agent's hooks to go")
    after = take_turns(traced, untouched, seconds, random)
    return {"before": before, "after": after, "first_stall_ns": sum(hooks_ns for _, hooks_ns, _ in rows)}
