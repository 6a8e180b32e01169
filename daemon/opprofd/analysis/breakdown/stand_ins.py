"""Threads that do the training thread's work while it sleeps, and so stand in for it.

Each function takes the sleeping time by stack. It gives the slices, and the share of that time which they hold.
"""

from collections.abc import Callable, Mapping

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.activities import SLEEPING
from opprofd.analysis.breakdown.model import Slice, Times, add, shared_out
from opprofd.analysis.breakdown.thread import KernelTimes, Thread
from opprofd.analysis.breakdown.work import Work, activity_of, work_at
from opprofd.analysis.classify.labels import EXECUTOR, POOL_WORK, UNSAMPLED
from opprofd.analysis.window.stacks import Stack
from opprofd.common.grouping import sum_by_key

StandIn = Callable[[Thread, Mapping[Stack, float]], tuple[Times, float]]

_ENGINE_THREAD = "pt_autograd"
_OF_POOLS = (EXECUTOR, POOL_WORK)


def engine_work(thread: Thread, asleep: Mapping[Stack, float]) -> tuple[Times, float]:
    """PyTorch runs a device's backward pass on a thread of its own. Of several, the busiest stands in."""
    engines = [row for row in thread.window.host_figures.threads if row.name.startswith(_ENGINE_THREAD)]
    tid = max(engines, key=lambda row: row.cpu_ns).tid if engines and asleep else 0
    if not (kernel := thread.kernel_times(tid)):
        return {}, 0.0
    names = sum_by_key((row.name, float(row.self_ns)) for row in thread.window.native.lines if row.tid == tid)
    names[UNSAMPLED] += max(0, kernel.run_ns - sum(names.values()))
    return _stand_in(thread, asleep, kernel, dict.fromkeys(asleep, names), len(asleep) > 1)


def framework_work(thread: Thread, asleep: Mapping[Stack, float]) -> tuple[Times, float]:
    """OpenMP's, XLA's or an executor's threads, which run operators."""
    return _pool_work(
        thread, asleep, lambda name: activity_of(name) == activities.OPERATOR or name in _OF_POOLS
    )


def library_work(thread: Thread, asleep: Mapping[Stack, float]) -> tuple[Times, float]:
    """The threads of another package, such as a tokenizer's."""
    framework = thread.window.process.framework
    return _pool_work(thread, asleep, lambda name: thread.packages.get(name, framework) != framework)


def _pool_work(
    thread: Thread, asleep: Mapping[Stack, float], is_its_work: Callable[[str], bool]
) -> tuple[Times, float]:
    """A pool's threads have no Python stack.

    At a stack where the thread itself ran operators, it waits for the others to finish those.
    """
    if not asleep:
        return {}, 0.0
    lines = [row for row in thread.window.native.lines if is_its_work(row.name)]
    in_python = {row.tid for row in thread.window.python.stacks if row.tid} | {thread.tid}
    pool = [row for row in lines if row.tid not in in_python]
    anywhere = sum_by_key((row.name, float(row.self_ns)) for row in pool)
    others = [row for row in thread.window.host_figures.threads if row.tid not in in_python]
    run_ns, cpu_ns = max(0, round(sum(anywhere.values()))), sum(row.cpu_ns for row in others)
    queue_ns = max(0, sum(row.run_queue_ns for row in others)) * min(run_ns, cpu_ns) // max(1, cpu_ns)
    kernel = KernelTimes(run_ns, max(0, queue_ns), 0)
    own: dict[Stack, dict[str, float]] = {}
    for row in lines:
        if row.tid == thread.tid and thread.window.process.framework != "jax":
            names = own.setdefault(thread.stack(row.stack)[-1:], {})
            names[row.name] = names.get(row.name, 0) + row.self_ns
    return _stand_in(thread, asleep, kernel, {stack: own.get(stack[-1:], anywhere) for stack in asleep}, True)


def _stand_in(
    thread: Thread,
    asleep: Mapping[Stack, float],
    kernel: KernelTimes,
    names_at: Mapping[Stack, Mapping[str, float]],
    estimated: bool,
) -> tuple[Times, float]:
    """For no longer than they were busy. Their own wait for a core is the training thread's."""
    busy_ns = kernel.run_ns + kernel.queue_ns
    if not busy_ns or not any(asleep.values()):
        return {}, 0.0
    share, on_core = min(1.0, busy_ns / sum(asleep.values())), kernel.run_ns / busy_ns
    times: Times = {}
    for stack, ns in asleep.items():
        for name, part_ns in shared_out(ns * share * on_core, names_at[stack]).items():
            add(times, {work_at(thread, Work(name), SLEEPING, stack, estimated): part_ns})
        phase = thread.slice(activities.CORE, SLEEPING, stack).phase
        add(times, {Slice(activities.CORE, SLEEPING, phase=phase): ns * share * (1 - on_core)})
    return times, share
