"""Made-up windows with lines, waits and counted steps, whose breakdown is known."""

from opprofd.analysis.window import add_duration
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import MS
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from tests.support.made_windows import INTERVAL_NS, blank

TORCH = "/env/site-packages/torch"
FORWARD = (Frame("<module>", "/w/train.py", 16), Frame("forward", "/w/train.py", 7))
BATCH = (
    Frame("<module>", "/w/train.py", 15),
    Frame("_BaseDataLoaderIter.__next__", f"{TORCH}/utils/data/dataloader.py", 700),
    Frame("_MultiProcessingDataLoaderIter._try_get_data", f"{TORCH}/utils/data/dataloader.py", 1200),
    Frame("Queue.get", "/usr/lib/python3.11/multiprocessing/queues.py", 113),
    Frame("_PollLikeSelector.select", "/usr/lib/python3.11/selectors.py", 415),
)
REDUCE = (
    Frame("<module>", "/w/train.py", 18),
    Frame("all_reduce", f"{TORCH}/distributed/distributed_c10d.py", 2900),
)
DECODE = (Frame("decode", "/w/data.py", 31),)
USUAL = (("aten::mm", FORWARD, 1000), ("(python)", FORWARD, 200), ("poll", BATCH, 800))


def stepping(parts=USUAL, step_ms=100, updates=0, **identity):
    """A draft. Each part is an operator's row or a kind of wait, a stack, and its milliseconds of the 2,000."""
    draft = blank(1, **identity)
    window = draft.window
    tid, window.process.python_version = window.process.pid, "3.11.7"
    window.host_figures.observed_ns = INTERVAL_NS
    thread = window.host_figures.threads.add(tid=tid, name="python", run_queue_ns=0)
    for name, frames, ms in parts:
        stack, ns, samples = draft.stacks.index(frames), round(ms * MS), round(ms / 10) + 1
        sampled = {"tid": tid, "stack": stack, "samples": samples}
        window.python.stacks.add(thread="MainThread", training=True, wall_ns=ns, **sampled)
        if name.isalpha():
            window.waits.add(kind=name, wall_ns=ns, **sampled)
        else:
            window.native.lines.add(name=name, self_ns=ns, **sampled)
            window.native.operators.add(name=name, samples=samples, self_ns=ns, total_ns=ns)
            thread.cpu_ns += ns
    window.sources.add(name="python", state=SOURCE_STATE_OK, duration_ns=INTERVAL_NS, samples=200)
    update = "optimizer step", Frame("<module>", "/w/train.py", 19)
    outer = "train.py:15", BATCH[0]
    loops = [(outer, False, 1), (update, True, updates)] if updates else [(update, False, 1)]
    for (unit, frame), inner, each in loops if step_ms else ():
        loop = window.steps.loops.add(unit=unit, stack=draft.stacks.index((frame,)), inner=inner)
        loop.times.observed_ns = INTERVAL_NS
        for _ in range(round(INTERVAL_NS / MS / step_ms) * each):
            add_duration(loop.times.durations, round(step_ms * MS / each))
    return draft


def worker(pid, parent=100, frames=DECODE, **identity):
    window = stepping([("(in _imaging)", frames, 2000)], None, pid=pid, role=ROLE_WORKER, **identity).window
    window.process.parent_pid = parent
    window.native.packages.add(name="(in _imaging)", package="PIL")
    return window
