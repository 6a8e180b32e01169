"""Whether a window shows progress, and for how long none has. The on-hang trigger asks the same."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.places import place_of
from opprofd.analysis.breakdown.slices.work import activity_of
from opprofd.analysis.classify.agent import TRACING
from opprofd.analysis.classify.matching import is_marked
from opprofd.analysis.classify.rules import Mark, Phase
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.process_stats import ProcessStats
from opprofd.analysis.findings.evidence.progress.step_times import last_step_unix_ns
from opprofd.analysis.steps.counts import OPTIMIZER_STEP, Origin, StepCount, counts_in, watched_loops
from opprofd.analysis.window import end_unix_ns
from opprofd.analysis.window.stacks import Stack, decode_stacks
from opprofd.common.grouping import sum_by_key
from opprofd.common.units import SECOND
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OFF
from opprofd.protos.v1.window_pb2 import Window

Location = frozenset[Stack]
"""The user's frames of the few lines that hold the time. Empty if it slept, and there are no stacks to say where."""

STUB_NS = SECOND // 2
_UPDATING = {Phase.BACKWARD, Phase.OPTIMIZER}


def stall_location(window: Window) -> Location | None:
    """None if a step ended, or the training thread did more than stay in a few lines."""
    if steps_ended(window) and not _only_polls(window):
        return None
    phases = {row.name for row in window.python.phases}
    if phases & _UPDATING and (len(phases) > 1 or runs_operators(window)):
        return None
    wall = training_stacks(window)
    if not wall:
        return frozenset() if len(phases) <= 1 and _slept(window, thresholds.ASLEEP_CPU) else None
    ours_ns = sum(ns for stack, ns in wall.items() if place_of(stack).stack[-1:] == (TRACING,))
    if 2 * ours_ns > sum(wall.values()) and not _slept(window, thresholds.IDLE_CPU):
        return None  # we are saving a traced window, after which the job goes on
    # Operators are progress, unless a step would have been counted. So is a model that returns.
    if runs_operators(window) and (not is_watched(window) or len(set(map(model_call, wall))) > 1):
        return None
    paths = Counter(sum_by_key((place_of(stack).site.path, ns) for stack, ns in wall.items()))
    few = dict(paths.most_common(thresholds.FEW_LINES))
    return frozenset(few) if sum(few.values()) >= thresholds.NEARLY_ALL * paths.total() else None


def same_location(one: Location | None, other: Location | None) -> bool:
    return one is not None and other is not None and (bool(one & other) or not (one and other))


def time_stalled(one: ProcessStats, windows: Sequence[Window]) -> ProcessStats | None:
    """The last of `windows`, for as long as they show one location."""
    # The stub that a detach leaves may hold no sample at all.
    if windows[-1].last and not windows[-1].python.stacks and windows[-1].duration_ns < STUB_NS:
        windows = windows[:-1]
    location: Location = frozenset()
    count = 0
    for here in map(stall_location, reversed(windows)):
        if here is None or not same_location(here, location):
            break
        location, count = location | here, count + 1
    return one.during(windows[-count:]) if count else None


def time_without_step_ns(windows: Sequence[Window]) -> int:
    """At their end, if it is known to have had steps and another would have been counted. Else 0."""
    last = windows[-1]
    since_ns = last_step_unix_ns(windows) or windows[0].start_unix_ns
    if awaits_step(last):
        return end_unix_ns(last) - since_ns
    passes = [row.passes_ever for window in windows[-2:] for row in window.steps.no_steps_series]
    if not (len(passes) == 2 and 0 < passes[0] == passes[1] and not last.gpus):
        return 0
    # Steps that are too long to have been counted yet still show in the number of backward passes.
    read = [(end_unix_ns(w), row.passes_ever) for w in windows for row in w.steps.no_steps_series]
    rises_ns = (at_ns for (_, was), (at_ns, now) in pairwise(read) if now > was)
    return end_unix_ns(last) - max([since_ns, *rises_ns])


def steps_ended(window: Window) -> bool:
    # A watchpoint knows a step to be over when the next begins, or else when we detach, however much later.
    return any(not (window.last and _ended_before(count, window)) for count in _counts(window))


def _only_polls(window: Window) -> bool:
    """A loop comes round with no work done if it only sleeps, or whenever its wait for a connection times out."""
    if not _slept(window, thresholds.IDLE_CPU):
        return False
    if accepts(window):
        return True
    counters = (count.counter for count in _counts(window))
    if any(one.origin is not Origin.WATCHPOINT or one.unit == OPTIMIZER_STEP for one in counters):
        return False
    asleep = {row.stack for row in window.waits if row.kind == "sleep"}
    stacks = {row.stack for row in window.python.stacks if row.training}
    return bool(stacks) and stacks <= asleep and not runs_operators(window) and not _works_briefly(window)


def _works_briefly(window: Window) -> bool:
    """Samples can miss a millisecond of work in each round for many seconds, and the thread's CPU time cannot."""
    tids = {row.tid for row in window.python.stacks if row.training}
    cpu_ns = sum(row.cpu_ns for row in window.host_figures.threads if row.tid in tids)
    rounds = max(count.durations.count for count in _counts(window))
    return cpu_ns > max(thresholds.POLL_CPU * window.duration_ns, thresholds.POLL_CPU_NS * rounds)


def _counts(window: Window) -> list[StepCount]:
    counts = (*counts_in(window), *watched_loops(window, inner=True))
    return [count for count in counts if count.has_steps and count.counter.origin is not Origin.ESTIMATE]


def _ended_before(count: StepCount, window: Window) -> bool:
    return bool(count.series) and all(run.end_unix_ns < window.start_unix_ns for run in count.series)


def is_watched(window: Window) -> bool:
    """Whether a watchpoint counts the steps, or is looking for a loop to count."""
    statuses = (row for row in window.sources if row.name == "steps" and row.method == "watchpoint")
    return awaits_step(window) or any(row.state != SOURCE_STATE_OFF for row in statuses)


def awaits_step(window: Window) -> bool:
    """Whether a line that has had steps is still watched, which it is until the thread leaves its loop."""
    return any(count.observed_ns > 0 for count in watched_loops(window, inner=False))


def runs_operators(window: Window) -> bool:
    rows = window.native.operators
    return any(row.self_ns > 0 and activity_of(row.name) == activities.OPERATOR for row in rows)


def runs_model(window: Window) -> bool:
    return runs_operators(window) and all(map(model_call, training_stacks(window)))


def training_stacks(window: Window) -> dict[Stack, int]:
    stacks = decode_stacks(window.stack_table)
    rows = (row for row in window.python.stacks if row.training and row.wall_ns > 0)
    return sum_by_key((stacks[row.stack], row.wall_ns) for row in rows)


def model_call(stack: Stack) -> Stack | None:
    """The frames that lead to the outermost call of a module, if there is one."""
    depth = next((depth for depth, frame in enumerate(stack) if is_marked(Mark.PLUMBING, frame)), None)
    return None if depth is None else stack[:depth]


def accepts(window: Window) -> bool:
    return any(row.action == "accept" for row in window.blocker_series)


def _slept(window: Window, most_cores: float) -> bool:
    host = window.host_figures
    if host.observed_ns:
        return host.user_cpu_ns + host.system_cpu_ns < most_cores * host.observed_ns
    # A process that sleeps has no native samples. A status that counts some means that the table was left out.
    statuses = [row for row in window.sources if row.name == "native" and row.state != SOURCE_STATE_OFF]
    is_measured = bool(window.native.operators) or any(not row.samples for row in statuses)
    cpu_ns = sum(row.self_ns for row in window.native.operators)
    return is_measured and cpu_ns < thresholds.IDLE_CPU * window.duration_ns
