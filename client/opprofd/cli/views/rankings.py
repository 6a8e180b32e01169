"""The largest operators, lines and stacks, and the ranks, cut to a given room."""

from collections import defaultdict
from collections.abc import Sequence

from rich.text import Text

from opprofd.analysis.classify.user_code import user_frames
from opprofd.analysis.report import Report
from opprofd.analysis.report.operators import OperatorRow
from opprofd.analysis.report.traced import CallRow
from opprofd.analysis.stacks import Frame, Stack
from opprofd.analysis.units import format_bytes, format_ms, format_share
from opprofd.cli.views.layout import ShowMs, grid, line, main_processes, place

_DEEPEST = 8


def operators(report: Report, width: int, rows: int, show_ms: ShowMs = format_ms) -> list[Text]:
    """At most `rows` rows, the last of which sums up the rest."""
    sampled = any(row.sampled for row in report.operators)
    shown = report.operators if len(report.operators) <= rows else report.operators[: max(rows - 1, 1)]
    rest = report.operators[len(shown) :]
    kind = "traced" if not sampled else "sampled host" if report.gpus else "sampled"
    headings = ["OPERATOR", f">{kind} self", ">share"]
    headings += [">total"] * (not report.tracing or not sampled)
    if report.tracing:
        calls = "calls/step" if report.tracing.steps else "calls"
        headings += [
            f">{'traced ' * sampled}{calls}",
            *[">GPU"] * bool(report.kernels),
            "shapes",
            "called from",
        ]
    by_operator: dict[str, list[CallRow]] = {}
    for call in report.calls:
        by_operator.setdefault(call.operator, []).append(call)
    table = []
    for row in shown:
        time = row.sampled if sampled else row.traced
        cells = [row.name, *((show_ms(time.self_ms), format_share(time.share)) if time else ("-", "-"))]
        cells += [show_ms(time.total_ms) if time else "-"] * (">total" in headings)
        table.append(cells + _traced_cells(report, row, by_operator.get(row.name, []), show_ms))
    if rest:
        times = [time for row in rest if (time := row.sampled if sampled else row.traced)]
        cells = [
            f"({len(rest)} more)",
            show_ms(sum(t.self_ms for t in times)),
            format_share(sum(t.share for t in times)),
        ]
        table.append(cells + [""] * (len(headings) - len(cells)))
    return grid(width, headings, table)


def _traced_cells(report: Report, row: OperatorRow, calls: list[CallRow], show_ms: ShowMs) -> list[str]:
    if report.tracing is None:
        return []
    if row.traced is None:
        return ["", *[""] * bool(report.kernels), "", ""]
    shapes = list(dict.fromkeys(filter(None, map(_shapes, calls))))
    sites = list(dict.fromkeys(place(call.user_frame) for call in calls if call.user_frame))
    return [
        f"{round(row.traced.calls / (report.tracing.steps or 1), 1):,g}",
        *["" if row.traced.gpu_ms is None else show_ms(row.traced.gpu_ms)] * bool(report.kernels),
        *(f"{items[0]} +{len(items) - 1}" if items[1:] else "".join(items) for items in (shapes, sites)),
    ]


def _shapes(call: CallRow) -> str:
    return "x".join(str(shape).replace(" ", "") for shape in call.shapes if shape)


def user_lines(report: Report, width: int, rows: int, show_ms: ShowMs = format_ms) -> list[Text]:
    shown = report.lines if len(report.lines) <= rows else report.lines[: max(rows - 1, 1)]
    table = [
        (row.frame.function, place(row.frame), show_ms(row.wall_ms), format_share(row.share)) for row in shown
    ]
    if rest := report.lines[len(shown) :]:
        wall_ms, share = sum(row.wall_ms for row in rest), sum(row.share for row in rest)
        table.append((f"({len(rest)} more)", "", show_ms(wall_ms), format_share(share)))
    return grid(width, ["YOUR CODE", "", ">wall", ">share"], table)


def ranks(
    report: Report, width: int, rows: int, with_workers: bool, show_ms: ShowMs = format_ms
) -> list[Text]:
    processes = report.processes if with_workers else main_processes(report)
    shown = processes if len(processes) <= rows else processes[: max(rows - 1, 1)]
    table: list[Sequence[str]] = [
        (
            "-" if process.rank is None else str(process.rank),
            process.host,
            str(process.pid),
            process.role,
            "-" if process.cpu is None else f"{process.cpu:.0%}",
            "-" if process.rss_bytes is None else format_bytes(process.rss_bytes),
            show_ms(process.steps.mean_ms) if process.steps else "-",
            ", ".join(
                f"{phase.name} {phase.share:.0%}" for phase in process.phases[:3] if process.role == "trainer"
            ),
        )
        for process in shown
    ]
    if len(shown) < len(processes):
        table.append((f"({len(processes) - len(shown)} more)", *[""] * 7))
    return grid(width, [">RANK", "host", ">pid", ">role", ">CPU", ">RSS", ">step", "phases"], table)


def stacks(report: Report, most: int, show_ms: ShowMs = format_ms) -> list[Text]:
    """The training threads' largest stacks: the user's frames, then the library frames folded into one line."""
    trainers = {(process.host, process.pid) for process in main_processes(report)}
    rows = [row for row in report.stacks if row.training and (row.host, row.pid) in trainers] or report.stacks
    wall: dict[tuple[Stack, Stack], float] = defaultdict(float)
    for row in rows:
        own = user_frames(row.frames)
        wall[own, () if own[-1:] == row.frames[-1:] else row.frames[-1:]] += row.wall_ms
    total_ms = sum(wall.values()) or 1
    time_width = max(len(show_ms(total_ms)), 8)
    lines = [line(("STACKS", "bold"), ("  wall time; your frames, then the library's innermost", "dim"))]
    for (own, innermost), wall_ms in sorted(wall.items(), key=lambda item: -item[1])[:most]:
        figures = f"{format_share(wall_ms / total_ms):>5} {show_ms(wall_ms):>{time_width}}"
        shown = [(_titled(frame), "") for frame in own[-_DEEPEST:]]
        shown += [(f"[{_titled(frame)}]", "dim") for frame in innermost]
        for depth, (text, style) in enumerate(shown):
            lines.append(
                line((f"{' ' * len(figures) if depth else figures}  ", "bold"), (" " * depth + text, style))
            )
    return lines


def _titled(frame: Frame) -> str:
    return f"{frame.function}  {place(frame)}".rstrip()
