"""Windows of a scripted loop, sampled at random moments as py-spy does, for what real jobs would take hours to show."""

import random
from collections import Counter
from itertools import chain, repeat
from typing import NamedTuple

from opprofd.analysis.classify.labels import AUTOGRAD, Label, LabelKind
from opprofd.analysis.classify.phases import phase_of
from opprofd.analysis.steps.estimate import StepEstimator
from opprofd.analysis.window import add_reading
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import Plan
from opprofd.daemon.sources.native.perf.backward_passes import BackwardPasses
from opprofd.daemon.sources.native.unwind.walk import NativeStack
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from tests.support.made_windows import INTERVAL_NS, START_NS, blank

_IN_BACKWARD = (Label(LabelKind.OPERATOR, "MmBackward0"), Label(LabelKind.AREA, AUTOGRAD))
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


class _Perf:
    """Samples at even steps of the thread's CPU time."""

    def __init__(self, chance):
        self.ended, self.cpu_ms = [], 0.0
        self._passes = BackwardPasses(self.ended)
        self._second_ms = 1000 * chance.uniform(0.97, 1.03)
        self._due_ms = chance.uniform(0, self._second_ms / Plan().native_hz)

    def run(self, piece, start_ms, end_ms, hz):
        if not piece.operator:
            return
        period_ms = self._second_ms / hz
        labels = _IN_BACKWARD if phase_of(piece.stack) == "backward" else ()
        while self._due_ms < end_ms - start_ms:
            self._passes.add(
                NativeStack(labels, True), int((start_ms + self._due_ms) * MS), int(period_ms * MS)
            )
            self._due_ms += period_ms
        self._due_ms -= end_ms - start_ms
        self.cpu_ms += end_ms - start_ms

    def write(self, window):
        window.native.backward_series.extend(self.ended)
        window.host_figures.threads[0].cpu_ns = int(self.cpu_ms * MS)
        self.ended.clear()
        self.cpu_ms = 0.0


def sample(
    script,
    seconds,
    *,
    then=None,
    seed=0,
    without=(),
    rss=lambda _: 2**30,
    perf=False,
    **identity,
):
    """The windows of a process that runs `script`, and after it `then` (by default, the same) again and again."""
    chance, estimator = random.Random(f"{seed} {identity}"), StepEstimator()
    pieces = chain(script, chain.from_iterable(repeat(then or script)))
    now_ms, piece_end_ms, piece = 0.0, 0.0, None
    windows, sampler = [], _Perf(chance) if perf else None
    end_ns, plan, duration_ns = 0, Plan(), INTERVAL_NS
    while end_ns + INTERVAL_NS / 2 < seconds * SECOND:
        seen, end_ns = [], end_ns + duration_ns
        while now_ms < end_ns / MS:
            while piece_end_ms <= now_ms:
                piece, start_ms = next(pieces), piece_end_ms
                piece_end_ms += piece.ms * chance.uniform(0.97, 1.03)
                if sampler:
                    sampler.run(piece, start_ms, piece_end_ms, plan.native_hz)
            seen.append(piece)
            now_ms += chance.expovariate(plan.python_hz / 1000)
        draft = blank(len(windows) + 1, **identity)
        draft.window.start_unix_ns, draft.window.duration_ns = START_NS + end_ns - duration_ns, duration_ns
        window = _filled(draft, seen, rss(now_ms / 1000))
        if sampler:
            sampler.write(window)
        estimator.update(window)
        for part in without:
            (window.python if part == "stacks" else window).ClearField(part)
        if "stacks" in without:
            window.python.ClearField("stack_series")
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
    taken = sum(row.samples for row in window.native.operators)
    window.sources.add(name="native", state=SOURCE_STATE_OK, duration_ns=duration_ns, samples=taken)
    host.observed_ns, host.user_cpu_ns = duration_ns, sum(row.self_ns for row in window.native.operators)
    host.threads.add(tid=tid, cpu_ns=host.user_cpu_ns, run_queue_ns=0)
    add_reading(host.rss_bytes, rss_bytes, duration_ns, window.start_unix_ns)
    return window


def together(*processes):
    return sorted(chain(*processes), key=lambda window: window.sequence)
