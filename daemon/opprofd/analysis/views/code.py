"""The views of Python code: stacks, the user's own lines, phases and named ranges."""

from collections import defaultdict

from opprofd.analysis.classify.user_code import user_frames
from opprofd.analysis.report import Report
from opprofd.analysis.report.stacks import StackRow
from opprofd.analysis.views.calls import call_groups
from opprofd.analysis.views.empty import filled, why_not_sampled, why_not_traced
from opprofd.analysis.views.fields import AVG, CALLS, GPU, MAX, MIN, NAME, SHARE, TOTAL, Field
from opprofd.analysis.views.job import main_processes
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.views.model import Table
from opprofd.analysis.window.stacks import Stack
from opprofd.analysis.window.wording import place
from opprofd.common.grouping import sum_by_key
from opprofd.common.units import ratio

RANGE_FIELDS = (NAME, CALLS, TOTAL, AVG, MIN, MAX, GPU)
_WALL = Field("wall", "time", "wall_ms", "total", additive=True)
_DEEPEST = 8


def _operator_time(report: Report) -> tuple[Field, ...]:
    """Of the traced calls that have something in common."""
    all_ms = sum(call.self_ms for call in report.calls)
    share = Field("share", "share", lambda row: ratio(row.self_ms, all_ms))
    return (
        CALLS._replace(name="operator calls"),
        Field("operator time", "time", "self_ms", "total"),
        share,
        GPU,
    )


def _why_empty(report: Report, what: str) -> str:
    how = "`opprofd attach PID` records them; PyTorch's own profiler needs with_stack=True."
    return why_not_sampled(report, "python", what) if report.sources else why_not_traced(report, what, how)


def _places(frames: Stack) -> tuple[str, ...]:
    return tuple(filter(None, map(place, frames)))


def stacks(report: Report, layout: Layout) -> list[Table]:
    thread_ms = sum_by_key(((row.host, row.pid, row.thread), row.wall_ms) for row in report.stacks)

    def share(row: StackRow) -> float:
        return ratio(row.wall_ms, thread_ms[row.host, row.pid, row.thread])

    fields = (
        _WALL,
        Field("of thread", "share", share),
        Field("CPU", "time", "cpu_ms", "self"),
        Field("pid", "id", "pid"),
        Field("rank", "id", "rank"),
        Field("thread", "text", "thread", "name"),
        Field("your line", "frame", "user_frame"),
        Field("stack", "stack", lambda row: _places(row.frames)),
    )
    # Idle helper threads each stay in one stack, and would fill the top of a single table.
    training = [row for row in report.stacks if row.training]
    others = [row for row in report.stacks if not row.training]
    sampled = [("Python stacks of the training threads", training), ("Other threads", others)]
    if not (layout.medium == "terminal" and training):
        sampled = [("Python stacks", report.stacks)]
    tables = [layout.table(f"{title}, sampled", rows, fields, usual_rows=5) for title, rows in sampled]
    if not report.stacks:
        traced = call_groups(lambda call: call.frames, report.calls)
        traced_fields = (*_operator_time(report), Field("stack", "stack", lambda row: _places(row.key)))
        tables.append(layout.table("Python stacks, traced", traced, traced_fields, usual_rows=5))
    return filled(tables, _why_empty(report, "Python stacks"))


def stack_summary(report: Report, layout: Layout) -> Table:
    """The training threads' largest stacks, with all library frames but the innermost left out."""
    trainers = {(process.host, process.pid) for process in main_processes(report)}
    rows = [row for row in report.stacks if row.training and (row.host, row.pid) in trainers] or report.stacks
    wall: dict[tuple[Stack, Stack], float] = defaultdict(float)
    for row in rows:
        own = user_frames(row.frames)
        wall[own, () if own[-1:] == row.frames[-1:] else row.frames[-1:]] += row.wall_ms
    all_ms = sum(wall.values())

    def frames(key: tuple[Stack, Stack]) -> tuple[str, ...]:
        return *_places(key[0][-_DEEPEST:]), *(f"[{text}]" for text in _places(key[1]))

    fields = (
        Field("share", "share", lambda key: ratio(wall[key], all_ms)),
        Field("wall", "time", wall.get),
        Field("stack", "stack", frames),
    )
    largest = sorted(wall, key=lambda key: -wall[key])[: layout.top]
    return layout.table("Stacks", largest, fields, "wall time; your frames, then the library's innermost")


def lines(report: Report, layout: Layout) -> list[Table]:
    def where(frame: str) -> tuple[Field, ...]:
        function = Field("function", "text", f"{frame}.function", "name")
        return function, Field("line", "id", f"{frame}.line"), Field("file", "text", f"{frame}.file")

    traced = call_groups(lambda call: call.user_frame, report.calls)
    tables = [
        layout.table(
            "Your lines, sampled on the training threads", report.lines, (_WALL, SHARE, *where("frame"))
        ),
        layout.table(
            "Your lines, by their traced operators", traced, (*_operator_time(report), *where("key"))
        ),
    ]
    return filled(tables, _why_empty(report, "lines of your own code"))


def line_summary(report: Report, layout: Layout) -> Table:
    fields = (Field("your code", "text", "frame.function"), Field("line", "line", "frame"), _WALL, SHARE)
    note = "Sampled wall time of the training threads, charged to the innermost line that is yours."
    return layout.table("Your code", report.lines, fields, note, usual_rows=5)


def phases(report: Report, layout: Layout) -> list[Table]:
    traced = call_groups(lambda call: call.phase, report.calls)
    name = Field("phase", "text", "name", "name")
    traced_fields = (name._replace(read="key"), *_operator_time(report))
    tables = [
        layout.table("Phases of the training threads, sampled", report.phases, (name, _WALL, SHARE)),
        layout.table("Phases, by their traced operators", traced, traced_fields),
    ]
    return filled(tables, _why_empty(report, "phases"))


def ranges(report: Report, layout: Layout) -> list[Table]:
    how = "Mark code with torch.profiler.record_function or paddle.profiler.RecordEvent."
    note = "" if report.ranges else why_not_traced(report, "user ranges", how)
    return [layout.table("User ranges, traced", report.ranges, RANGE_FIELDS, note)]
