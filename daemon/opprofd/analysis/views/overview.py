"""What is said of the job above and below the tables: what it is, its main figures, and what is missing."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from opprofd.analysis.classify.rules import Phase
from opprofd.analysis.classify.user_code import package_of
from opprofd.analysis.report import Report
from opprofd.analysis.report.processes import SourceRow
from opprofd.analysis.steps.counts import BY_BACKWARD_PASSES
from opprofd.analysis.steps.summary import HOW_TO_COUNT, InnerSteps, StepSummary
from opprofd.analysis.views.hardware.load import limit_name
from opprofd.analysis.views.job import main_processes
from opprofd.analysis.views.traced_part import missed_by_tracing
from opprofd.analysis.window.stacks import Frame
from opprofd.analysis.window.wording import counted, file_and_line
from opprofd.common.grouping import group_by
from opprofd.common.units import format_bytes, format_ms, format_share, ratio

_SOURCE_TITLES = {"python": "stacks", "native": "operators", "nvml": "GPU", "trace": "tracing"}


class SourceNote(NamedTuple):
    state: str
    """The source's, or `lost` or `partial`."""
    name: str
    cause: str
    remedy: str | None = None


def facts(report: Report, detailed: bool = False) -> list[str]:
    """What is profiled. The detailed form stands under the job's name, and leaves that out."""
    if not (trainers := main_processes(report)):
        return []
    first, hosts = trainers[0], {process.host for process in report.processes}
    if len(report.jobs) > 1:
        return [f"{counted(len(report.jobs), 'job')} on {counted(len(hosts), 'node')}"]
    workers = sum(process.role == "worker" for process in report.processes)
    sizes = (("node", len(hosts), 1), ("rank", len(trainers), 1), ("worker", workers, 0))
    size = ", ".join(counted(count, noun) for noun, count, usual in sizes if count > usual)
    version = first.framework_version or ""
    version = version if detailed else ".".join(version.split("+")[0].split(".")[:2])
    framework = f"{first.framework or ''} {version}".strip()
    pid = f"pid {first.pid}" * (len(trainers) == 1 and first.pid > 0)
    python, host = first.python_version and f"Python {first.python_version}", first.host * (len(hosts) == 1)
    return list(
        filter(None, [framework, python, pid, size, host] if detailed else [pid, first.name, framework, size])
    )


def cost(report: Report) -> str:
    """The share of the job's time that went to tracing and to ptrace stops."""
    if report.cost.trace_share is None and not report.cost.pauses:
        return "no pauses" if any(source.name != "trace" for source in report.sources) else ""
    paused = ratio(report.cost.paused_ms, sum(process.duration_ms for process in main_processes(report)))
    return f"cost {(report.cost.trace_share or 0) + paused:.1%}"


def lost(report: Report) -> int:
    """Windows, samples and events."""
    events = sum(report.tracing.losses.values()) if report.tracing else 0
    return report.cost.dropped_windows + sum(source.dropped for source in report.sources) + events


def _cores(report: Report) -> float | None:
    cpu_ms = [process.cpu * process.duration_ms for process in report.processes if process.cpu is not None]
    return sum(cpu_ms) / report.duration_ms if cpu_ms and report.duration_ms else None


def step_unit(steps: StepSummary | InnerSteps) -> str:
    """Such as `optimizer step, train.py:15`. A library's line would mean nothing to the user."""
    line = None
    if frame := steps.frame:
        line = file_and_line(Frame("", frame.file, frame.line))
        if line != steps.unit and (package := package_of(frame.file)):
            line = f"in {package}"
    is_estimated = isinstance(steps, StepSummary) and steps.method == "estimated"  # in an old recording
    return ", ".join(dict.fromkeys(filter(None, (steps.unit, line, "estimated" * is_estimated))))


def step_remarks(report: Report, steps: StepSummary | None, show_ms: Callable[[float], str]) -> list[str]:
    """What else it takes to read the step time, or to get one."""
    if steps is None:
        return [_why_no_steps(report)] if report.sources else []
    remarks = []
    if (inner := steps.inner) and inner.per_step:
        mean = f"one for every {show_ms(steps.mean_ms / inner.per_step)}"
        remarks.append(
            f"each has a burst of {round(inner.per_step, 1):g} updates ({step_unit(inner)}), {mean}"
        )
    elif inner:
        remarks.append(f"each has a burst of updates ({step_unit(inner)}), {inner.count:,} in all")
    if steps.overdue_ms and steps.ms_a_step() is None:
        remarks.append(f"{show_ms(steps.overdue_ms)} lay in no finished step, so the rows are shares")
    elif steps.startup_ms and steps.scale_ms:
        remarks.append(f"the rows include {show_ms(steps.startup_ms)} of start-up, spread over the steps")
    return remarks


def _why_no_steps(report: Report) -> str:
    if report.verdict and report.verdict.outcome == "hung":
        return "no step has ended"
    main = {(process.host, process.pid) for process in main_processes(report)}
    counters = [row for row in report.sources if row.name == "steps" and (row.host, row.pid) in main]
    compiles = any(phase.name == Phase.COMPILE for phase in report.phases)
    if compiles and any(row.method == BY_BACKWARD_PASSES for row in counters):
        return "no steps counted: compiling runs backward passes of its own; attach with --trace"
    if any(row.state == "ok" for row in counters):
        return "no steps counted yet; --step FILE:LINE names the line that makes one"
    return f"no steps counted: {next((row.remedy for row in counters if row.remedy), HOW_TO_COUNT)}"


def gauges(report: Report, show_ms: Callable[[float], str]) -> list[str]:
    """The whole job's figures in few characters."""
    figures = []
    if (cores := _cores(report)) is not None:
        figures.append(f"CPU {cores:.0%}")
    if size := sum(process.rss_bytes or 0 for process in main_processes(report)):
        figures.append(f"RSS {format_bytes(size)}")
    # A sum over ranks would read as that of the rank whose step stands beside it.
    if (time := report.gpu_time) and len(main_processes(report)) == 1:
        figures.append(f"traced GPU busy {show_ms(time.busy_ms)}, idle {show_ms(time.idle_ms)}")
    return figures


def timer(report: Report, show_ms: Callable[[float], str]) -> list[str]:
    """Paddle's timer figures, for a run that counts steps and traces none."""
    if not (times := report.steps and report.steps.timer) or report.tracing:
        return []
    lines = [
        f"{name:<12} avg {show_ms(cost.avg)}  max {show_ms(cost.max)}  min {show_ms(cost.min)}"
        for name, cost in (("reader_cost", times.reader_cost), ("batch_cost", times.batch_cost))
        if cost
    ]
    return [
        *lines,
        f"{'ips':<12} avg {times.ips.avg:.2f}  max {times.ips.max:.2f}  min {times.ips.min:.2f} steps/s",
    ]


def tiles(report: Report) -> list[tuple[str, str, str]]:
    """The main figures where there is room: a label, a figure and a note each."""
    traced = counted(report.tracing.windows, "traced window") if report.tracing else "sampled only"
    tiles = [("Profiled", format_ms(report.duration_ms), traced)]
    if steps := report.steps:
        tiles.append(
            ("Step time", format_ms(steps.mean_ms), f"{counted(steps.count, 'step')} ({step_unit(steps)})")
        )
    if found := report.limit:
        tiles.append(("Limit", limit_name(found), f"{format_share(found.share)} of the time"))
    if loads := [gpu.utilization for gpu in report.gpus if gpu.utilization is not None]:
        devices = f"{len(loads)} x {report.gpus[0].name}"
        tiles.append(("GPU load", format_share(sum(loads) / len(loads)), devices))
    elif (time := report.gpu_time) and time.busy_ms:
        busy = ratio(time.busy_ms, time.busy_ms + time.idle_ms)
        tiles.append(("GPU busy", format_share(busy), f"{format_ms(time.busy_ms)}, traced"))
    if (cores := _cores(report)) is not None:
        tiles.append(("CPU", f"{cores:.2f} cores", "the whole job"))
    if peak := max((process.max_rss_bytes or 0 for process in report.processes), default=0):
        tiles.append(("Peak memory", format_bytes(peak), "the largest process"))
    if report.cost.cpu:
        tiles.append(("Profiler's CPU", format_share(report.cost.cpu), "of a core"))
    if report.cost.trace_share:
        tiles.append(("Tracing's cost", format_share(report.cost.trace_share), "of the job's time"))
    return tiles


def source_notes(report: Report, detailed: bool = False) -> list[SourceNote]:
    """What is not measured, or not in the usual way."""
    main = {(process.host, process.pid) for process in main_processes(report)}
    affected: dict[tuple[str, str, str], list[SourceRow]] = defaultdict(list)
    for source in sorted(report.sources, key=lambda source: (source.state != "off", source.name == "nvml")):
        # A worker that is sampled less is no news; a source that fails on it is.
        is_news = source.reason and ((source.host, source.pid) in main or source.state == "off")
        if is_news or (detailed and (source.reason or source.state != "ok")):
            affected[source.state, source.name, source.reason or source.state].append(source)
    notes = []
    for (state, name, cause), rows in affected.items():
        if detailed and len(rows) != len(report.processes):
            cause += f" ({len(rows)} of {len(report.processes)} processes)"
        notes.append(SourceNote(state, _SOURCE_TITLES.get(name, name), cause, rows[0].remedy))
    if missed := missed_by_tracing(report):
        cause = f"saw at most {format_share(1 - missed[0])} of the loop's time, and not {missed[1]}"
        notes.insert(0, SourceNote("partial", "tracing", cause, "a larger --trace-steps sees more"))
    if report.tracing and report.tracing.losses:
        losses = ", ".join(f"{count:,} {kind}" for kind, count in report.tracing.losses.items())
        notes.append(SourceNote("lost", "tracing", losses))
    return notes + _also_missing(report) if detailed else notes


def _also_missing(report: Report) -> list[SourceNote]:
    notes = []
    for name, rows in group_by(report.sources, lambda source: source.name).items():
        if failed := sum(row.failed + row.dropped for row in rows):
            taken = sum(row.samples for row in rows)
            cause = f"{counted(failed, 'sample')} failed or dropped, beside {taken:,} taken"
            notes.append(SourceNote("lost", _SOURCE_TITLES.get(name, name), cause))
    if not report.sources:
        remedy = "record the job with `opprofd attach PID`"
        notes.append(SourceNote("off", "sampled figures", "a trace file holds none", remedy))
    if not report.tracing:
        notes.append(
            SourceNote("off", "calls, shapes and kernels", "nothing was traced", "attach with --trace")
        )
    if not report.steps:
        notes.append(SourceNote("off", "step time", "no steps were counted", HOW_TO_COUNT))
    return notes
