"""The report's tables of sampled Python stacks: phases, stacks, the user's own lines, and threads."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from opprofd.analysis.breakdown import Row
from opprofd.analysis.classify.user_code import user_frame
from opprofd.analysis.window import present_ms, rank_of
from opprofd.analysis.window.stacks import Frame, Stack, decode_stacks
from opprofd.common.grouping import group_by, sum_by_key
from opprofd.common.units import ms, ratio
from opprofd.protos.v1.window_pb2 import Window


class PhaseRow(Struct):
    name: str
    wall_ms: float
    share: float


class StackRow(Struct):
    host: str
    pid: int
    rank: int | None
    thread: str
    training: bool
    wall_ms: float
    cpu_ms: float | None
    frames: Stack
    user_frame: Frame | None
    """The innermost frame that is the user's own, not a library's."""


class LineRow(Struct):
    """The training threads' time, charged to the innermost line of the user's own code."""

    frame: Frame
    wall_ms: float
    share: float


class ThreadRow(Struct):
    host: str
    pid: int
    tid: int
    name: str
    cpu_ms: float
    run_queue_ms: float | None
    gil_share: float | None


def phase_times(window: Window, breakdown: Sequence[Row]) -> list[tuple[str, int]]:
    """The breakdown's. Without the tables that tell more than py-spy's stacks, those that the window holds."""
    if window.python.phases and breakdown and (window.native.lines or window.waits or window.breakdown):
        return [(row.phase, row.wall_ns) for row in breakdown]
    return [(phase.name, phase.wall_ns) for phase in window.python.phases]


def phase_rows(times: Iterable[tuple[str, int]]) -> list[PhaseRow]:
    wall = sum_by_key(times)
    total = sum(wall.values())
    rows = [PhaseRow(name, ms(ns), ratio(ns, total)) for name, ns in wall.items()]
    return sorted(rows, key=lambda row: (-row.wall_ms, row.name))


def stack_rows(window: Window) -> list[StackRow]:
    """Threads that share a name share a row."""
    stacks = decode_stacks(window.stack_table)
    owner = window.host, window.process.pid, rank_of(window)
    rows = []
    groups = group_by(window.python.stacks, lambda row: (row.thread, row.training, row.stack))
    for (thread, training, index), same in groups.items():
        cpu_ns = [row.cpu_ns for row in same if row.HasField("cpu_ns")]
        wall_ms, cpu_ms = ms(sum(row.wall_ns for row in same)), ms(sum(cpu_ns)) if cpu_ns else None
        rows.append(
            StackRow(*owner, thread, training, wall_ms, cpu_ms, stacks[index], user_frame(stacks[index]))
        )
    return rows


def line_rows(stacks: Sequence[StackRow]) -> list[LineRow]:
    """`stacks` are those of the training threads, in a fixed order so that the sums come out the same."""
    wall = sum_by_key((row.user_frame, row.wall_ms) for row in stacks if row.user_frame is not None)
    total = sum(row.wall_ms for row in stacks)
    rows = [LineRow(frame, wall_ms, ratio(wall_ms, total)) for frame, wall_ms in wall.items()]
    return sorted(rows, key=lambda row: (-row.wall_ms, row.frame))


def thread_rows(window: Window) -> list[ThreadRow]:
    python = window.python
    python_names = dict(sorted((row.tid, row.thread) for row in python.stacks if row.tid))
    gil = sum_by_key((row.tid, row.wall_ns) for row in python.gil_stacks)
    return [
        ThreadRow(
            host=window.host,
            pid=window.process.pid,
            tid=thread.tid,
            name=python_names.get(thread.tid) or thread.name,
            cpu_ms=ms(thread.cpu_ns),
            run_queue_ms=present_ms(thread, "run_queue_ns"),
            gil_share=gil[thread.tid] / python.gil_observed_ns
            if python.gil_observed_ns and thread.tid in python_names
            else None,
        )
        for thread in window.host_figures.threads
    ]
