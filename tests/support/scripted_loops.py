"""Windows of a scripted loop, sampled at random moments as py-spy does, for what real jobs would take hours to show."""

import random
from collections import Counter
from itertools import chain, pairwise, repeat
from typing import NamedTuple

from opprofd.analysis.classify.phases import phase_of
from opprofd.analysis.window import add_duration, add_reading
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import Plan
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from tests.support.made_windows import INTERVAL_NS, START_NS, blank

_LIBRARY = "/env/lib/python3.12/"


def library(file, function):
    return Frame(function, _LIBRARY + (f"site-packages/{file}" if "/" in file else file), 1)


def own(function, line):
    return Frame(function, "/w/train.py", line)


class Piece(NamedTuple):
    """A part of a step. Without `operator` the thread sleeps."""

    ms: float
    stack: tuple
    operator: str | None = None
    waits_for: str | None = None


_MODULE = library("torch/nn/modules/module.py", "_call_impl")
_LOADER = library("torch/utils/data/dataloader.py", "__next__")


def forward(ms, line=11):
    return Piece(ms, (own("main", line), _MODULE, own("forward", 40)), "aten::addmm")


def backward(ms, line=12, operator="aten::mm"):
    return Piece(ms, (own("main", line), library("torch/_tensor.py", "backward")), operator)


def optimizer(ms):
    return Piece(ms, (own("main", 13), library("torch/optim/sgd.py", "step")), "aten::add_")


def loading(ms):
    return Piece(ms, (own("main", 10), _LOADER, own("decode", 70)), "(python)")


def waiting_for_workers(ms):
    return Piece(ms, (own("main", 10), _LOADER, library("queue.py", "get"), library("threading.py", "wait")))


def saving(ms):
    return Piece(
        ms, (own("main", 20), own("keep", 80), library("torch/serialization.py", "save")), "(kernel)"
    )


def collective(ms, name="all_reduce", line=14):
    return Piece(ms, (own("main", line), library("torch/distributed/distributed_c10d.py", name)))


def plain(ms, operator=None, function="extra", line=15):
    return Piece(ms, (own("main", line), own(function, 90)), operator)


def healthy(ms):
    return [forward(0.35 * ms), backward(0.55 * ms), optimizer(0.1 * ms)]


def steps(step, seconds):
    """As many whole steps as take about that long."""
    return step * max(round(seconds * 1000 / sum(piece.ms for piece in step)), 1)


def _count(draft, ends_ms, since_ms):
    """A step for each backward pass that ended after `since_ms`, as a watchpoint gives them."""
    loop = draft.window.steps.loops.add(unit="optimizer step", stack=draft.stacks.index((own("main", 13),)))
    loop.times.observed_ns = draft.window.duration_ns
    for before_ms, end_ms in pairwise(ends_ms):
        if since_ms < end_ms <= since_ms + draft.window.duration_ns / MS:
            step_ns = int((end_ms - before_ms) * MS)
            add_duration(loop.times.durations, step_ns)
            loop.times.run_series.add(end_unix_ns=START_NS + int(end_ms * MS), duration_ns=step_ns, steps=1)


def sample(
    script,
    seconds,
    *,
    then=None,
    seed=0,
    without=(),
    rss=lambda _: 2**30,
    counted=True,
    hz=None,
    **identity,
):
    """The windows of a process that runs `script`, and after it `then` (by default, the same) again and again."""
    chance = random.Random(f"{seed} {identity}")
    pieces = chain(script, chain.from_iterable(repeat(then or script)))
    now_ms, piece_end_ms, piece = 0.0, 0.0, None
    windows, ends_ms = [], []
    end_ns, plan, duration_ns = 0, Plan(hz) if hz else Plan(), INTERVAL_NS
    while end_ns + INTERVAL_NS / 2 < seconds * SECOND:
        seen, end_ns = [], end_ns + duration_ns
        while now_ms < end_ns / MS:
            while piece_end_ms <= now_ms:
                piece = next(pieces)
                piece_end_ms += piece.ms * chance.uniform(0.97, 1.03)
                if piece.stack[-1].function == "backward":
                    ends_ms.append(piece_end_ms)
            seen.append(piece)
            now_ms += chance.expovariate(plan.python_hz / 1000)
        draft = blank(len(windows) + 1, **identity)
        draft.window.start_unix_ns, draft.window.duration_ns = START_NS + end_ns - duration_ns, duration_ns
        window = _filled(draft, seen, rss(now_ms / 1000))
        if counted and ends_ms:
            _count(draft, ends_ms, (end_ns - duration_ns) / MS)
            del ends_ms[: max(sum(end_ms <= end_ns / MS for end_ms in ends_ms) - 1, 0)]
        for part in without:
            (window.python if part == "stacks" else window).ClearField(part)
        if "stacks" in without:
            window.python.ClearField("stack_series")
        if {"stacks", "python"} & set(without):
            window.ClearField("waits")
            window.native.ClearField("lines")
        windows.append(window)
    return windows


def _filled(draft, seen, rss_bytes):
    window, duration_ns = draft.window, draft.window.duration_ns
    each_ns = duration_ns // len(seen)
    python, host, tid = window.python, window.host_figures, window.process.pid
    for stack, count in Counter(piece.stack for piece in seen).items():
        index = draft.stacks.index(stack)
        python.stacks.add(tid=tid, training=True, stack=index, samples=count, wall_ns=count * each_ns)
    for name, count in Counter(phase_of(piece.stack) for piece in seen).items():
        python.phases.add(name=name, wall_ns=count * each_ns)
    python.stack_series.extend(draft.stacks.index(piece.stack) for piece in seen)
    python.series_start_unix_ns, python.series_duration_ns = window.start_unix_ns, duration_ns
    for name, count in Counter(piece.operator for piece in seen if piece.operator).items():
        window.native.operators.add(
            name=name, samples=count, self_ns=count * each_ns, total_ns=count * each_ns
        )
    for (stack, name, kind), count in Counter(piece[1:] for piece in seen).items():
        figures = {"tid": tid, "stack": draft.stacks.index(stack), "samples": count}
        if name:
            window.native.lines.add(name=name, self_ns=count * each_ns, **figures)
        else:
            kind = kind or ("sleep" if stack[-1].file == own("", 0).file else "lock")
            window.waits.add(kind=kind, wall_ns=count * each_ns, **figures)
    taken = sum(row.samples for row in window.native.operators)
    window.sources.add(name="native", state=SOURCE_STATE_OK, duration_ns=duration_ns, samples=taken)
    host.observed_ns, host.user_cpu_ns = duration_ns, sum(row.self_ns for row in window.native.operators)
    host.threads.add(tid=tid, cpu_ns=host.user_cpu_ns, run_queue_ns=0)
    add_reading(host.rss_bytes, rss_bytes, duration_ns, window.start_unix_ns)
    return window


def together(*processes):
    return sorted(chain(*processes), key=lambda window: window.sequence)


def crowded(windows, part, cores=2):
    """That part of the running time becomes a wait for a core."""
    for window in windows:
        figures = window.host_figures
        figures.threads[0].run_queue_ns = round(part * figures.user_cpu_ns)
        figures.threads[0].cpu_ns = figures.user_cpu_ns = (
            figures.user_cpu_ns - figures.threads[0].run_queue_ns
        )
        add_reading(figures.usable_cores, cores, window.duration_ns, window.start_unix_ns)
    return windows


def seconds_of(finding):
    """When it began and ended, from the start, or None if it holds throughout."""
    times = finding.since_unix_ns, finding.until_unix_ns
    return tuple((ns - START_NS) / SECOND for ns in times) if finding.HasField("since_unix_ns") else None
