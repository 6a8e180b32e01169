"""The lines on the state of a job: its cost, verdict, phases, gauges, and what is not measured."""

from rich.text import Text

from opprofd.analysis.report import Report
from opprofd.analysis.units import format_bytes, format_ms
from opprofd.analysis.wording import counted
from opprofd.cli.views.layout import ShowMs, hanging, line, main_processes, wrapped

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
_SPARKS = "▁▂▃▄▅▆▇█"


def header(report: Report, width: int) -> Text:
    """What is profiled, for how long, and what that has cost the job."""
    trainers, about = main_processes(report), []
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
    paused = cost.paused_ms / (sum(process.duration_ms for process in main_processes(report)) or 1)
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
        lines += hanging("  try    ", finding.advice, width)
    return lines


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
    if sizes := [process.rss_bytes for process in main_processes(report) if process.rss_bytes]:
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


def gaps(report: Report, with_remedies: bool) -> list[Text]:
    """What is not measured, or not in the usual way."""
    main = {(process.host, process.pid) for process in main_processes(report)}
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
