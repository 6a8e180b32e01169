"""The parts from which the live view and the summary are put together. Every name passes through `printable`."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from rich.table import Column, Table
from rich.text import Text

from opprofd.analysis.report import Report
from opprofd.analysis.report.operators import OperatorRow
from opprofd.analysis.report.processes import ProcessRow
from opprofd.analysis.report.traced import CallRow
from opprofd.analysis.stacks import Frame, Stack
from opprofd.analysis.text import printable
from opprofd.analysis.units import format_bytes, format_ms, format_share
from opprofd.analysis.user_code import user_frames
from opprofd.analysis.wording import counted

ShowMs = Callable[[float], str]

_VERDICT_LOOKS = {
    "no_bottleneck": ("OK", "bold green"),
    "finding": ("SLOW", "bold yellow"),
    "hung": ("HUNG", "bold red"),
    "cannot_tell": ("UNSURE", "bold"),
}
_PHASE_COLOURS = {"forward": "cyan", "backward": "blue", "optimizer": "magenta", "data": "yellow"}
_PHASE_ORDER = ("forward", "backward", "optimizer", "data", "communication", "checkpoint", "other")
_SOURCE_TITLES = {
    "python": "stacks",
    "native": "operators",
    "host": "host",
    "nvml": "GPU",
    "trace": "tracing",
}
_DEEPEST = 8
_SPARKS = "▁▂▃▄▅▆▇█"


def line(*parts: str | tuple[str, str]) -> Text:
    """One line that is cut off rather than wrapped. A part is text, or text and its style."""
    styled = (printable(part) if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts)
    return Text.assemble(*styled, no_wrap=True, overflow="ellipsis")


def wrapped(text: Text) -> Text:
    text.no_wrap, text.overflow = False, "fold"
    return text


def place(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line}"


def _grid(width: int, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A heading that begins with > is of figures, which are never cut; text columns share the rest."""
    cells = [[printable(cell) for cell in row] for row in rows]
    titles = [heading.removeprefix(">") for heading in headings]
    widths = [max(Text(row[index]).cell_len for row in [titles, *cells]) for index in range(len(titles))]
    texts = [index for index, heading in enumerate(headings) if not heading.startswith(">")]
    for _ in range(sum(widths) + 2 * len(widths) - 2 - width):
        widest = max(texts, key=widths.__getitem__)
        widths[widest] = max(widths[widest] - 1, 6)
    columns = [
        Column(Text(title), justify="left" if index in texts else "right", no_wrap=True, width=widths[index])
        for index, title in enumerate(titles)
    ]
    table = Table(*columns, box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="bold")
    for row in cells:
        table.add_row(*(Text(cell, style="dim" if row[0].startswith("(") else "") for cell in row))
    return table


def _main_processes(report: Report) -> list[ProcessRow]:
    return [process for process in report.processes if process.role == "trainer"] or report.processes


def header(report: Report, width: int) -> Text:
    """What is profiled, for how long, and what that has cost the job."""
    trainers, about = _main_processes(report), []
    if trainers:
        first, hosts = trainers[0], {process.host for process in report.processes}
        workers = sum(process.role == "worker" for process in report.processes)
        sizes = [counted(len(hosts), "node")] * (len(hosts) > 1) + [counted(len(trainers), "rank")] * (
            len(trainers) > 1
        )
        version = ".".join((first.framework_version or "").split("+")[0].split(".")[:2])
        about = [
            f"pid {first.pid}" * (len(trainers) == 1 and first.pid > 0),
            first.name,
            f"{first.framework or ''} {version}".strip(),
        ]
        about.append(", ".join(sizes + [counted(workers, "worker")] * bool(workers)))
    minutes, seconds = divmod(round(report.duration_ms / 1000), 60)
    clock = (
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes:02}:{seconds:02}"
    )
    lost = report.cost.dropped_windows + sum(source.dropped for source in report.sources)
    lost += sum(report.tracing.losses.values()) if report.tracing else 0
    right = line(clock, "  ", _cost(report), "  ", (f"lost {lost}", "yellow" if lost else ""))
    left = line(("opprofd", "bold"), "  ", "  ".join(filter(None, about)))
    left.truncate(max(width - right.cell_len - 2, 8), overflow="ellipsis", pad=True)
    return left + "  " + right


def _cost(report: Report) -> str:
    cost = report.cost
    if cost.trace_share is None and not cost.pauses:
        return "no pauses" if any(source.name != "trace" for source in report.sources) else ""
    paused = cost.paused_ms / (sum(process.duration_ms for process in _main_processes(report)) or 1)
    return f"cost {(cost.trace_share or 0) + paused:.1%}"


def verdict(report: Report) -> list[Text]:
    down = [
        line(("DOWN", "bold red"), f"  {node.address}: {node.error}") for node in report.nodes if not node.up
    ]
    if len(down) > 3:
        down[2:] = [line(("DOWN", "bold red"), f"  and {len(down) - 2} more nodes")]
    if report.verdict is None:
        return down
    return [line(_VERDICT_LOOKS[report.verdict.outcome], "  ", report.verdict.headline), *down]


def findings(report: Report) -> list[Text]:
    """In full. The first one's message is already in the verdict's line."""
    lines = []
    for index, finding in enumerate(report.findings):
        if index or report.verdict is None or finding.message not in report.verdict.headline:
            lines.append(line(("ALSO" if index else "", "bold yellow"), "  ", finding.message))
        if finding.frame:
            lines.append(
                line(
                    ("  where  ", "dim"),
                    f"{finding.frame.file}:{finding.frame.line} in {finding.frame.function}",
                )
            )
        lines += [line(("  why    ", "dim"), evidence) for evidence in finding.evidence]
        lines += [line(("  try    ", "dim"), finding.advice)] * bool(finding.advice)
    return [wrapped(text) for text in lines]


def phases(report: Report, width: int) -> list[Text]:
    shares = {phase.name: phase.share for phase in report.phases if phase.share >= 0.005}
    if shares.keys() <= {"other"}:
        return []
    names = [name for name in _PHASE_ORDER if name in shares]
    room = min(width - sum(len(name) + 9 for name in names), 60)
    parts: list[str | tuple[str, str]] = []
    for name in names:
        bar = "█" * int(shares[name] * max(room, 0))
        parts += [
            f"{name} ",
            (bar + " " * bool(bar), _PHASE_COLOURS.get(name, "white")),
            f"{shares[name]:.0%}   ",
        ]
    return [line(*parts)]


def gauges(report: Report, most_gpus: int, show_ms: ShowMs = format_ms) -> list[Text]:
    figures = []
    if steps := report.steps:
        figures.append(f"step {show_ms(steps.mean_ms)}" + " (estimated)" * (steps.method == "estimated"))
    measured = [process for process in report.processes if process.cpu is not None]
    if measured and report.duration_ms:
        figures.append(f"CPU {sum((p.cpu or 0) * p.duration_ms for p in measured) / report.duration_ms:.0%}")
    if sizes := [process.rss_bytes for process in _main_processes(report) if process.rss_bytes]:
        figures.append(f"RSS {format_bytes(sum(sizes))}")
    if time := report.gpu_time:
        figures.append(f"traced GPU busy {show_ms(time.busy_ms)}, idle {show_ms(time.idle_ms)}")
    loads = [point.gpu_utilization for point in report.timeline if point.gpu_utilization is not None][-12:]
    sparks = "".join(_SPARKS[min(int(load * len(_SPARKS)), len(_SPARKS) - 1)] for load in loads)
    lines = [line("   ".join(figures))] * bool(figures)
    for index, gpu in enumerate(report.gpus[:most_gpus]):
        memory = "/".join(
            format_bytes(size) for size in (gpu.memory_used_bytes, gpu.memory_total_bytes) if size is not None
        )
        parts = [
            ""
            if gpu.utilization is None
            else f"{gpu.utilization:.0%} {sparks * (len(report.gpus) == 1)}".strip(),
            memory,
            "" if gpu.power_watts is None else f"{gpu.power_watts:.0f} W",
            "LOST" * gpu.lost,
            "(whole device)" * gpu.device_level_only,
        ]
        lines.append(line((f"GPU {index}", "bold"), f"  {gpu.name}  ", "  ".join(filter(None, parts))))
    if len(report.gpus) > most_gpus:
        lines[-1] = line(f"{len(report.gpus) - most_gpus + 1} more GPUs: see `opprofd report --view gpu`")
    return lines


def timer(report: Report, show_ms: ShowMs = format_ms) -> list[Text]:
    """Paddle's timer figures, for a run that counts steps and traces none."""
    if report.steps is None or report.steps.timer is None or report.tracing:
        return []
    times = report.steps.timer
    costs = {"reader_cost": times.reader_cost, "batch_cost": times.batch_cost}
    lines = [
        line(f"{name:<12} avg {show_ms(cost.avg)}  max {show_ms(cost.max)}  min {show_ms(cost.min)}")
        for name, cost in costs.items()
        if cost
    ]
    return [
        *lines,
        line(
            f"{'ips':<12} avg {times.ips.avg:.2f}  max {times.ips.max:.2f}  min {times.ips.min:.2f} steps/s"
        ),
    ]


def operators(report: Report, width: int, rows: int, show_ms: ShowMs = format_ms) -> Table:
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
    return _grid(width, headings, table)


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


def user_lines(report: Report, width: int, rows: int, show_ms: ShowMs = format_ms) -> Table:
    shown = report.lines if len(report.lines) <= rows else report.lines[: max(rows - 1, 1)]
    table = [
        (row.frame.function, place(row.frame), show_ms(row.wall_ms), format_share(row.share)) for row in shown
    ]
    if rest := report.lines[len(shown) :]:
        wall_ms, share = sum(row.wall_ms for row in rest), sum(row.share for row in rest)
        table.append((f"({len(rest)} more)", "", show_ms(wall_ms), format_share(share)))
    return _grid(width, ["YOUR CODE", "", ">wall", ">share"], table)


def ranks(report: Report, width: int, rows: int, with_workers: bool, show_ms: ShowMs = format_ms) -> Table:
    processes = report.processes if with_workers else _main_processes(report)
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
    return _grid(width, [">RANK", "host", ">pid", ">role", ">CPU", ">RSS", ">step", "phases"], table)


def stacks(report: Report, most: int, show_ms: ShowMs = format_ms) -> list[Text]:
    """The training threads' largest stacks: the user's frames, then the library frames folded into one line."""
    trainers = {(process.host, process.pid) for process in _main_processes(report)}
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
        shown = [(f"{frame.function}  {place(frame)}", "") for frame in own[-_DEEPEST:]]
        shown += [(f"[{frame.function}  {place(frame)}]", "dim") for frame in innermost]
        for depth, (text, style) in enumerate(shown):
            lines.append(
                line((f"{' ' * len(figures) if depth else figures}  ", "bold"), (" " * depth + text, style))
            )
    return lines


def gaps(report: Report, with_remedies: bool) -> list[Text]:
    """What is not measured, or not in the usual way."""
    main = {(process.host, process.pid) for process in _main_processes(report)}
    notes: dict[tuple[str, str, str], str | None] = {}
    for source in sorted(report.sources, key=lambda source: (source.state != "off", source.name == "nvml")):
        # A worker that is sampled less is no news; a source that fails on it is.
        if source.reason and ((source.host, source.pid) in main or source.state == "off"):
            notes.setdefault((source.state, source.name, source.reason), source.remedy)
    lines = []
    for (state, name, reason), remedy in notes.items():
        label = {"off": "not measured", "degraded": "degraded"}.get(state, "note")
        style = "dim" if state == "ok" or (name, state) == ("nvml", "off") else "yellow"
        remedy = f" -> {remedy}" if remedy and with_remedies and style != "dim" else ""
        lines.append(line((f"{label}: {_SOURCE_TITLES.get(name, name)} ({reason}){remedy}", style)))
    if report.tracing and report.tracing.losses:
        losses = ", ".join(f"{count} {kind}" for kind, count in report.tracing.losses.items())
        lines.append(line((f"lost in tracing: {losses}", "yellow")))
    return lines
