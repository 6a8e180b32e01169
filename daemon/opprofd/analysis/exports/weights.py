"""Stacks with a weight each: what pprof, speedscope, folded stacks and the flame graph all draw.

There are four measures, two sampled and two traced, and no export adds one to another. The thread that has
a breakdown is drawn from it, with operators and waits beneath their lines.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from opprofd.analysis.breakdown import Slice, activities, slices_of
from opprofd.analysis.breakdown.model import rounded
from opprofd.analysis.breakdown.thread import ThreadEvidence
from opprofd.analysis.breakdown.wording import activity_text
from opprofd.analysis.window import process_key, rank_of
from opprofd.analysis.window.jobs import by_job
from opprofd.analysis.window.names import FullNames
from opprofd.analysis.window.stacks import Frame, Stack, decode_stacks
from opprofd.common.errors import OpprofdError
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, ROLE_WORKER
from opprofd.protos.v1.window_pb2 import Window

TITLES = {
    "wall": "sampled wall time",
    "cpu": "sampled CPU time",
    "operator": "traced operator time",
    "gpu": "traced GPU time",
}
"""Of each measure, by the name that --weight takes."""

OPERATOR_FILE, KERNEL_FILE, WAIT_FILE, REMARK_FILE = NOT_PYTHON = "(operator)", "(GPU)", "(wait)", "(remark)"
"""What stands in place of a file in the frames that are not Python's."""

_NO_STACK = (Frame("(no Python stack)", "", 0),)
_BACKWARD = Frame("(backward)", OPERATOR_FILE, 0)
_ESTIMATED = Frame("(estimated)", REMARK_FILE, 0)
_UNNAMED_THREAD = "(unnamed thread)"


class Owner(NamedTuple):
    process: str
    thread: str
    """Empty for traced time, which is not kept by thread."""
    main: bool
    """A trainer's training thread, or anything traced."""
    role: str = "trainer"
    rank: int | None = None
    host: str = ""
    pid: int | None = None
    """None for workers, which share an owner."""
    job: str = ""

    @property
    def title(self) -> str:
        return f"{self.process}, {self.thread}" if self.thread else self.process


Measure = dict[Owner, Counter[Stack]]
"""Nanoseconds, all above zero."""
_Slicer = Callable[[Window], dict[Slice, int]]


def measures(
    totals: Sequence[Window], names: FullNames | None = None, sliced: _Slicer = slices_of
) -> dict[str, Measure]:
    """Those that have any time, from one merged window for each process. Training threads come first.

    `names` are those of the whole run, where the windows are only a part of it.
    """
    names = names or FullNames(totals)
    found: dict[str, Measure] = {name: {} for name in TITLES}
    jobs = {process_key(window): key.id for key, own in by_job(totals).items() for window in own}
    several_hosts = len({window.host for window in totals}) > 1
    for window in sorted(totals, key=lambda w: (w.process.role, w.process.rank, w.host, w.process.pid)):
        process = _process_title(window, several_hosts)
        is_worker = window.process.role == ROLE_WORKER
        role = "worker" if is_worker else "trainer" if window.process.role == ROLE_TRAINER else "other"
        pid = None if is_worker else window.process.pid
        identity = role, rank_of(window), window.host, pid, jobs[process_key(window)]
        threads: dict[tuple[str, str, bool], dict[Stack, int]] = defaultdict(dict)
        for name, thread, main, stack, ns in _weighted(window, sliced):
            if ns > 0:
                times, stack = threads[name, thread, main], names.of(stack)
                times[stack] = times.get(stack, 0) + ns
        for (name, thread, main), times in threads.items():
            found[name].setdefault(Owner(process, thread, main, *identity), Counter()).update(times)
    return {
        name: dict(sorted(measure.items(), key=lambda item: not item[0].main))
        for name, measure in found.items()
        if measure
    }


def choose(found: Collection[str], weight: str | None) -> str:
    """Where nothing was sampled, as in a trace file, the operators' time is the only wall or CPU time."""
    wanted = weight or "wall"
    if wanted in found:
        return wanted
    if wanted in ("wall", "cpu") and "wall" not in found and "operator" in found:
        return "operator"
    if weight is None and found:
        return next(iter(found))
    remedy = (
        f"it has --weight {' and '.join(found)}" if found else "`opprofd report` says what was not measured"
    )
    if wanted in ("operator", "gpu"):
        remedy = f"that takes --trace{' on a job that uses a GPU' if wanted == 'gpu' else ''}; {remedy}"
    raise OpprofdError(f"this profile holds no {TITLES[wanted]}", remedy)


def frame_title(frame: Frame) -> str:
    if frame.file in ("", *NOT_PYTHON):
        return frame.function
    return f"{frame.function} ({frame.file}:{frame.line})"


def _process_title(window: Window, several_hosts: bool) -> str:
    """A trainer's workers share one, since each epoch may bring new ones."""
    process, rank = window.process, rank_of(window)
    words = [process.name, "" if rank is None else f"rank {rank}"]
    words.append("workers" if process.role == ROLE_WORKER else f"pid {process.pid}")
    words.append(f"on {window.host}" if several_hosts and window.host else "")
    return " ".join(filter(None, words))


def _with_leaf(one: Slice) -> Stack:
    """The interpreter's own time is the line's own, and so is time of which only the line is known."""
    if one.stack and one.activity in (activities.PYTHON, activities.UNKNOWN):
        return one.stack
    name = activity_text(one)
    if one.activity == activities.OPERATOR and one.operator:
        leaf = Frame(name, OPERATOR_FILE, 0)
    elif one.activity == activities.NATIVE and one.package:
        leaf = Frame(f"(in {one.package})", OPERATOR_FILE, 0)
    else:
        leaf = Frame(f"({name})", WAIT_FILE if one.activity in activities.WAITS else REMARK_FILE, 0)
    if not one.stack:
        return (leaf,) if one.activity in (activities.CORE, activities.UNKNOWN) else (*_NO_STACK, leaf)
    return *one.stack, *(_ESTIMATED,) * one.estimated, leaf


def _weighted(window: Window, sliced: _Slicer) -> Iterator[tuple[str, str, bool, Stack, int]]:
    stacks = decode_stacks(window.stack_table)
    is_trainer = window.process.role == ROLE_TRAINER
    others = list(window.python.stacks)
    if window.native.lines or window.waits:
        thread = ThreadEvidence(window)
        own = [row for row in others if thread.owns(row)]
        others = [row for row in others if not thread.owns(row)]
        owner = (own[0].thread if own else "") or _UNNAMED_THREAD, is_trainer
        slices = sliced(window)
        # Stacks begin a moment after a window does. All threads cover that same time, so that they compare.
        sampled_ns = sum(row.wall_ns for row in own)
        for one, ns in (rounded(slices, sampled_ns) if sampled_ns > 0 else slices).items():
            yield "wall", *owner, _with_leaf(one), ns
        for one, ns in slices.items():
            if one.state == activities.RUNNING:
                yield "cpu", *owner, _with_leaf(one), ns
    for row in others:
        sampled = row.thread or _UNNAMED_THREAD, row.training and is_trainer, stacks[row.stack] or _NO_STACK
        yield "wall", *sampled, row.wall_ns
        yield "cpu", *sampled, row.cpu_ns
    for call in window.traced.calls:
        # A backward call has the stack of its forward call, from which it must still be told apart.
        marker = (_BACKWARD,) if call.phase == "backward" else ()
        stack = (*stacks[call.stack], *marker, Frame(call.operator, OPERATOR_FILE, 0))
        yield "operator", "", True, stack, call.self_ns
    # Rows such as (cudaLaunchKernel) have no call sites, but are part of the operator table's total.
    called = {call.operator for call in window.traced.calls}
    for operator in window.traced.operators:
        if operator.name.startswith("(") and operator.name not in called:
            yield "operator", "", True, (Frame(operator.name, OPERATOR_FILE, 0),), operator.self_ns
    for kernel in window.traced.kernels:
        leaves = Frame(kernel.operator, OPERATOR_FILE, 0), Frame(kernel.name, KERNEL_FILE, 0)
        yield "gpu", "", True, (*stacks[kernel.stack], *leaves), kernel.gpu.total_ns
