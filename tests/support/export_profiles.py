"""Made-up profiles with known totals, for the tests of exports."""

import random

from opprofd.analysis.profile import InMemory, Profile
from opprofd.analysis.window import add_duration, add_reading
from opprofd.analysis.window.merge import merge
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import MS
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OFF
from tests.support.made_windows import INTERVAL_NS, blank

MODULE = Frame("<module>", "/w/train.py", 2)
FORWARD = Frame("forward", "/w/train.py", 22)
LOAD = Frame("load", "/w/data.py", 7)
CALL = Frame("_call_impl", "/env/site-packages/torch/nn/module.py", 1500)
LINEAR = Frame("linear", "/env/site-packages/torch/nn/linear.py", 130)
TOTAL_MS = {"wall": 18_000, "cpu": 5_400, "operator": 130, "gpu": 80}
"""Of `training_windows`."""

HOSTILE_NAMES = (
    "semi;colon 12",
    '"quo\'tes", `and` \\ $data',
    "new\nline\r\u2028",
    "前向传播",
    "\x1b[31mred\x1b]0;title\x07\u202e\x00",
    "</script><script>window.harmed=1</script><!--<script>",
    "<img src=x onerror=window.harmed=1>",
    "=1+1",
    " @SUM(A1)",
    "__proto__",
)


def profile_of(windows):
    return Profile([("", InMemory(windows))], "made.opprof")


def add_stack(draft, frames, wall_ms, thread="MainThread", **more):
    draft.window.python.stacks.add(
        thread=thread,
        training=thread == "MainThread",
        stack=draft.stacks.index(tuple(frames)),
        samples=1,
        wall_ns=round(wall_ms * MS),
        **more,
    )


def add_call(draft, name, frames, self_ms, calls=1, kernel=None, gpu_ms=None, **site):
    traced, stack = draft.window.traced, draft.stacks.index(tuple(frames))
    traced.captures = 1
    for row in traced.operators.add(name=name), traced.calls.add(operator=name, stack=stack, **site):
        row.self_ns = self_ms * MS
        for _ in range(calls):
            add_duration(row.cpu, self_ms * MS // calls)
    if kernel:
        row.gpu_ns = gpu_ms * MS
        add_duration(traced.operators[-1].gpu, gpu_ms * MS)
        add_duration(
            traced.kernels.add(name=kernel, kind="kernel", operator=name, stack=stack).gpu, gpu_ms * MS
        )


def training_windows():
    """Three intervals of a trainer with a second thread and a worker. The last was traced."""
    windows = []
    for sequence in (1, 2, 3):
        draft, worker = blank(sequence, rank=0), blank(sequence, pid=200 + sequence, rank=0, role=ROLE_WORKER)
        window = draft.window
        add_stack(draft, [MODULE, CALL, FORWARD, CALL, LINEAR], 1500, cpu_ns=1500 * MS)
        add_stack(draft, [MODULE, LOAD], 500, cpu_ns=100 * MS)
        add_stack(draft, [], 2000, thread="pin_memory")
        add_stack(worker, [LOAD], 2000, cpu_ns=200 * MS)
        window.python.phases.add(name="forward", wall_ns=1500 * MS)
        window.python.phases.add(name="data", wall_ns=500 * MS)
        for name, ms in ("aten::mm", 1000), ("aten::add", 300), ("(python)", 200):
            window.native.operators.add(name=name, samples=ms // 10, self_ns=ms * MS, total_ns=ms * MS)
        add_duration(window.steps.counted, 100 * sequence * MS)
        gpu = window.gpus.add(uuid="GPU-1", name="H100", used_by_process=True)
        add_reading(gpu.utilization, 0.9, INTERVAL_NS, window.start_unix_ns)
        window.sources.add(name="host", state=SOURCE_STATE_OFF, reason="/proc is hidden", remedy="remount it")
        windows += [window, worker.window]
    line = MODULE, CALL, FORWARD
    add_call(draft, "aten::mm", line, 40, 2, "gemm", 30, phase="forward", shapes="[[256,768],[768,512]]")
    add_call(draft, "aten::mm", line, 60, 4, "gemm", 50, phase="backward", shapes="[[768,256],[256,512]]")
    add_call(draft, "aten::add", (), 20, 50)
    add_duration(window.traced.operators.add(name="(cudaLaunchKernel)", self_ns=10 * MS).cpu, 10 * MS)
    return windows


def hostile_windows():
    """Each name stands in every place that a job can name, with 1 ms of each measure."""
    draft = blank(1)
    window = draft.window
    window.host = window.process.name = window.process.framework = "".join(HOSTILE_NAMES)
    for name in HOSTILE_NAMES:
        frames = [Frame(name, f"/w/{name}.py", 1)]
        add_stack(draft, frames, 0.5)
        add_stack(draft, frames, 0.5, thread=name)
        add_call(draft, name, frames, 1, 1, name, 1, module=name, shapes='[["</script>"]]')
        add_duration(window.traced.ranges.add(name=name).cpu, MS)
        window.python.phases.add(name=name, wall_ns=MS)
        window.host_figures.threads.add(name=name, cpu_ns=MS)
        window.gpus.add(uuid=name, name=name)
        window.sources.add(name=name, state=SOURCE_STATE_OFF, reason=name, remedy=name)
    return merge([window])


def crowded_windows(stacks, depth=30, deepest=5000):
    """That many distinct stacks of 1 ms each, one of them very deep."""
    draft, chance = blank(1), random.Random(1)
    frames = [Frame(f"function_{n}", f"/w/module_{n % 40}.py", n) for n in range(1, 2000)]
    for number in range(stacks - 1):
        shared = [frames[level * 5 + chance.randrange(1 + level // 8)] for level in range(depth - 1)]
        add_stack(draft, [*shared, Frame("leaf", "/w/leaf.py", number + 1)], 1)
    add_stack(draft, [Frame("recurse", "/w/deep.py", 1)] * deepest, 1)
    return [draft.window]
