"""The lines on the state of a job: its cost, verdict, phases, gauges, and what is not measured."""

import textwrap

from rich.text import Text

from opprofd.analysis.report import Report
from opprofd.analysis.report.processes import ProcessRow
from opprofd.analysis.views import breakdown, overview
from opprofd.analysis.views.hardware import gpu_work
from opprofd.analysis.views.hardware.load import gpu_gauges, gpu_shares, limit_name
from opprofd.analysis.views.layout import Layout
from opprofd.cli.views.console import hanging, line, wrapped
from opprofd.common.text import printable

VERDICT_LOOKS = {
    "no_bottleneck": ("OK", "bold green"),
    "finding": ("SLOW", "bold yellow"),
    "hung": ("HUNG", "bold red"),
    "cannot_tell": ("UNSURE", "bold"),
}
_BAR_COLOURS = {
    "GPU busy": "green",
    "GPU computes": "green",
    "waiting for it": "green",
    "forward": "cyan",
    "backward": "blue",
    "optimizer": "magenta",
    "data": "yellow",
    "communication": "red",
    "checkpoint": "green",
    "evaluation": "bright_cyan",
    "compile": "bright_red",
    "host": "white",
    "idle": "white",
    "other": "white",
}
"""In the order of the bar."""
_MAY_BE_COMMUNICATION = "a GPU is also busy while it waits for other ranks; --trace tells the two apart"
_NOTE_LABELS = {"off": "not measured", "ok": "note"}


def header(report: Report, width: int) -> Text:
    """What is profiled, for how long, and what that has cost the job."""
    minutes, seconds = divmod(round(report.duration_ms / 1000), 60)
    clock = f"{minutes // 60}:" * (minutes >= 60) + f"{minutes % 60:02}:{seconds:02}"
    lost = overview.lost(report)
    right = line(clock, "  ", overview.cost(report), "  ", (f"lost {lost}", "yellow" if lost else ""))
    left = line(("opprofd", "bold"), "  ", "  ".join(overview.facts(report)))
    left.truncate(max(width - right.cell_len - 2, 8), overflow="ellipsis", pad=True)
    return left + "  " + right


def down_nodes(report: Report) -> list[Text]:
    down = [
        line(("DOWN", "bold red"), f"  {node.address}: {node.error}") for node in report.nodes if not node.up
    ]
    if len(down) > 3:
        down[2:] = [line(("DOWN", "bold red"), f"  and {len(down) - 2} more nodes")]
    return down


def verdict(report: Report) -> list[Text]:
    down = down_nodes(report)
    if report.verdict is None:
        return down
    return [line(VERDICT_LOOKS[report.verdict.outcome], "  ", report.verdict.headline), *down]


def short_verdict(report: Report, width: int) -> list[Text]:
    """The headline may take a second line, since it often ends with the line to change."""
    lines = verdict(report)
    if report.verdict is None or lines[0].cell_len <= width:
        return lines
    label = VERDICT_LOOKS[report.verdict.outcome]
    margin = len(label[0]) + 2
    rows = textwrap.wrap(printable(report.verdict.headline), max(width - margin, 20), break_on_hyphens=False)
    return [line(label, "  ", *rows[:1]), line(" " * margin, " ".join(rows[1:])), *lines[1:]]


def findings(report: Report, width: int) -> list[Text]:
    """In full. The first one's message is already in the verdict's line."""
    lines = []
    for index, finding in enumerate(report.findings):
        if index or report.verdict is None or finding.message not in report.verdict.headline:
            lines.append(wrapped(line(("ALSO" if index else "", "bold yellow"), "  ", finding.message)))
        if frame := finding.frame:
            lines += hanging("  where  ", f"{frame.file}:{frame.line} in {frame.function}", width)
        for evidence in finding.evidence:
            lines += hanging("  why    ", evidence, width)
        if finding.advice and all(finding.advice != other.advice for other in report.findings[:index]):
            lines += hanging("  try    ", finding.advice, width)
    if report.verdict and report.verdict.summary not in report.verdict.headline:
        lines += hanging("  time   ", report.verdict.summary, width)
    return lines


def _bars(shares: dict[str, float], width: int) -> list[Text]:
    shares = {name: share for name, share in shares.items() if share > 0.005 and name in _BAR_COLOURS}
    if shares.keys() <= {"other"}:
        return []
    while (room := width - sum(len(name) + 8 for name in shares) + 2) < 0 and len(shares) > 1:
        del shares[min(shares, key=shares.__getitem__)]
    parts = []
    for name in filter(shares.__contains__, _BAR_COLOURS):
        bar = "█" * int(shares[name] * min(room, 60))
        parts.append(line(f"{name} ", (bar + " " * bool(bar), _BAR_COLOURS[name]), f"{shares[name]:.0%}"))
    return parts


def _limit(report: Report, process: ProcessRow, owner: Text, width: int) -> list[Text]:
    """Beside it stand the GPU's time, or else the host's phases."""
    limit = report.limit
    parts = [line((f"limit: {limit_name(limit)}", "bold"))] if limit else []
    shares = gpu_shares(report, process)
    owner = line() if shares else owner
    room = width - owner.cell_len - sum(part.cell_len + 3 for part in parts)
    if bars := _bars(shares or {row.name: row.share for row in process.phases}, room):
        parts += [owner + bars[0], *bars[1:]]
    is_said = report.verdict and "--trace" in report.verdict.headline
    doubt = [line((_MAY_BE_COMMUNICATION, "dim"))] * bool(
        limit and limit.may_be_communication and not is_said
    )
    return [line("   ").join(parts), *doubt] if parts else []


def _device(figures: list[str], width: int) -> Text:
    """Without the last figures, where there is no room for all."""
    while len(figures) > 2 and len("  ".join(figures)) > width:
        figures = figures[:-1]
    return line((figures[0], "bold"), "  ", "  ".join(figures[1:]))


def figures(report: Report, width: int, layout: Layout, most_gpus: int = 8, timer: bool = True) -> list[Text]:
    """The step and the phases are those of the process whose breakdown is shown."""
    if (process := breakdown.shown_process(report)) is None:
        return []
    steps, gpus = process.steps or report.steps, gpu_gauges(report)
    name = breakdown.whose(report, process)
    owner = line((f"{name}  " * bool(name), "bold"))
    gauges = line("   ".join(overview.gauges(report, layout.show_ms)))
    lines = [gauges]
    if steps:
        step = line((f"step {layout.show_ms(steps.mean_ms)}", "bold"), f" ({overview.step_unit(steps)})")
        step = owner + step if process.steps else step
        together = step + "   " + gauges
        lines = [together] if together.cell_len <= width else [step, gauges]
    for remark in overview.step_remarks(report, steps, layout.show_ms):
        lines += hanging("", remark, width)
    lines = [text for text in lines if text]
    lines += _limit(report, process, owner, width)
    lines += [_device(gpu, width) for gpu in gpus[:most_gpus]]
    if len(gpus) > most_gpus:
        lines[-1] = line(f"{len(gpus) - most_gpus + 1} more GPUs: see `opprofd report --view gpu`")
    return [*lines, *map(line, overview.timer(report, layout.show_ms))] if timer else lines


def gpu_notes(report: Report, width: int) -> list[Text]:
    return [text for note in gpu_work.notes(report) for text in hanging("note  ", note, width)]


def source_notes(report: Report, with_remedies: bool) -> list[Text]:
    """Without the remedies, each is cut to one line."""
    lines = []
    for state, name, cause, remedy in overview.source_notes(report):
        style = "dim" if state == "ok" or (name, state) == ("GPU", "off") else "yellow"
        remedy = f" -> {remedy}" if remedy and with_remedies and style != "dim" else ""
        text = (
            f"{name} {cause}" if state == "partial" else f"{_NOTE_LABELS.get(state, state)}: {name} ({cause})"
        )
        lines.append(line((text + remedy, style)))
    return list(map(wrapped, lines)) if with_remedies else lines
