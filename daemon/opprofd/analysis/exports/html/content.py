"""What the page says, as data. Names are made printable here, and the scripts only ever set them as text."""

from collections import defaultdict
from pathlib import PurePath
from typing import Any

import msgspec

from opprofd.analysis.exports.html.charts import charts
from opprofd.analysis.exports.html.flame import flame_data
from opprofd.analysis.exports.weights import choose, measures
from opprofd.analysis.profile import Profile
from opprofd.analysis.report import Report
from opprofd.analysis.report.fields import ratio
from opprofd.analysis.report.traced import CallRow
from opprofd.analysis.tables import table
from opprofd.analysis.text import printable
from opprofd.analysis.units import format_bytes, format_ms, format_share

_MORE_VIEWS = ("kernels", "gpu", "ranks", "communication", "memory", "ranges", "threads")
_MAX_ROWS = 2000
_MAX_SITES = 200
_SOURCES = {
    "python": "Python stacks",
    "native": "Sampled operators",
    "host": "Host figures",
    "nvml": "GPU load",
    "trace": "Tracing",
}


def page_content(profile: Profile, weight: str | None) -> dict[str, Any]:
    report, found = profile.report, measures(profile.totals)
    more = [one for view in _MORE_VIEWS for one in table(report, view) if one.rows]
    text = {
        "title": _title(profile),
        "facts": _facts(report),
        "start": report.start,
        "tiles": _tiles(report),
        "verdict": report.verdict,
        "findings": report.findings,
        "phases": report.phases,
        "operators": report.operators,
        "sites": _sites(report),
        "lines": report.lines[:_MAX_ROWS],
        "charts": charts(report, profile.history),
        "tables": [
            {**msgspec.structs.asdict(one), "rows": one.rows[:_MAX_ROWS], "cut": len(one.rows[_MAX_ROWS:])}
            for one in more
        ],
        "gaps": _gaps(report) + [("Files", note, "") for note in profile.notes],
    }
    return {
        **_printable(msgspec.to_builtins(text)),
        "flame": flame_data(found),
        "weight": choose(found, weight) if found else None,
    }


def _title(profile: Profile) -> str:
    names = (process.name for process in profile.report.processes if process.name)
    return next(names, None) or ", ".join(PurePath(file).name for file in profile.name.split(", "))


def _printable(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    return list(map(_printable, value)) if isinstance(value, list | tuple) else value


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}" if number else ""


def _facts(report: Report) -> list[str]:
    if not report.processes:
        return []
    first, hosts = report.processes[0], {process.host for process in report.processes}
    trainers = sum(process.role == "trainer" for process in report.processes)
    facts = [
        " ".join(filter(None, [first.framework, first.framework_version])),
        f"Python {first.python_version}" if first.python_version else "",
        _count(trainers, "rank") if trainers > 1 else f"pid {first.pid}",
        _count(sum(process.role == "worker" for process in report.processes), "worker"),
        first.host if len(hosts) == 1 else _count(len(hosts), "host"),
    ]
    return list(filter(None, facts))


def _tiles(report: Report) -> list[tuple[str, str, str]]:
    """A label, a figure and a note each."""
    traced = _count(report.tracing.windows, "traced window") if report.tracing else "sampled only"
    tiles = [("Profiled", format_ms(report.duration_ms), traced)]
    if steps := report.steps:
        tiles.append(
            ("Step time", format_ms(steps.mean_ms), f"{_count(steps.count, 'step')}, {steps.method}")
        )
    if loads := [gpu.utilization for gpu in report.gpus if gpu.utilization is not None]:
        tiles.append(
            ("GPU load", format_share(sum(loads) / len(loads)), f"{len(loads)} x {report.gpus[0].name}")
        )
    elif (time := report.gpu_time) and time.busy_ms:
        busy = ratio(time.busy_ms, time.busy_ms + time.idle_ms)
        tiles.append(("GPU busy", format_share(busy), f"{format_ms(time.busy_ms)}, traced"))
    measured = [process for process in report.processes if process.cpu is not None]
    if measured and report.duration_ms:
        cores = sum((process.cpu or 0) * process.duration_ms for process in measured) / report.duration_ms
        tiles.append(("CPU", f"{cores:.2f} cores", "the whole job"))
    if peak := max((process.max_rss_bytes or 0 for process in report.processes), default=0):
        tiles.append(("Peak memory", format_bytes(peak), "the largest process"))
    if report.cost.cpu:
        tiles.append(("Profiler's CPU", format_share(report.cost.cpu), "of a core"))
    if report.cost.trace_share:
        tiles.append(("Tracing's cost", format_share(report.cost.trace_share), "of the job's time"))
    return tiles


def _sites(report: Report) -> list[dict[str, Any]]:
    """For each operator in turn: its calls by inputs and by place, and its kernels."""
    calls: dict[str, list[CallRow]] = defaultdict(list)
    for call in report.calls:
        calls[call.operator].append(call)
    kernels: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0, 0.0]))
    for kernel in report.kernels:
        for launcher in kernel.launchers:
            sums = kernels[launcher.operator][kernel.name]
            sums[:] = sums[0] + launcher.calls, sums[1] + launcher.gpu_ms
    return [
        {
            **_grouped_calls(calls[operator.name]),
            "kernels": [(name, *sums) for name, sums in kernels[operator.name].items()],
        }
        for operator in report.operators
    ]


def _grouped_calls(calls: list[CallRow]) -> dict[str, Any]:
    """Calls that differ only in frames that the page does not show share a row."""
    rows: dict[object, dict[str, Any]] = {}
    for call in calls:
        shown = {
            "shapes": msgspec.json.encode(call.shapes).decode()[1:-1].replace("],[", "] ["),
            "dtypes": ", ".join(dict.fromkeys(str(dtype) for dtype in call.dtypes if dtype)),
            "frame": call.user_frame or (call.frames[-1] if call.frames else None),
            "module": call.module,
            "phase": call.phase,
        }
        row = rows.setdefault(tuple(shown.values()), {**shown, "calls": 0, "total_ms": 0.0, "gpu_ms": None})
        row["calls"] += call.calls
        row["total_ms"] += call.total_ms
        if call.gpu_ms is not None:
            row["gpu_ms"] = (row["gpu_ms"] or 0) + call.gpu_ms
    ordered = sorted(rows.values(), key=lambda row: -row["total_ms"])
    return {"calls": ordered[:_MAX_SITES], "cut": len(ordered[_MAX_SITES:])}


def _gaps(report: Report) -> list[tuple[str, str, str]]:
    """What was not measured: its name, the cause and the remedy."""
    affected: dict[tuple[str, str, str], int] = defaultdict(int)
    for source in report.sources:
        if source.reason or source.state != "ok":
            name = _SOURCES.get(source.name, source.name)
            affected[name, source.reason or source.state, source.remedy or ""] += 1
    everyone = len(report.processes)
    gaps = [
        (name, cause if count == everyone else f"{cause} ({count} of {everyone} processes)", remedy)
        for (name, cause, remedy), count in affected.items()
    ]
    for source_name, name in _SOURCES.items():
        if lost := sum(row.failed + row.dropped for row in report.sources if row.name == source_name):
            taken = sum(row.samples for row in report.sources if row.name == source_name)
            gaps.append((name, f"{_count(lost, 'sample')} failed or dropped, beside {taken:,} taken", ""))
    if not report.sources:
        gaps.append(("Sampled figures", "a trace file holds none", "record the job with `opprofd attach`"))
    if report.tracing is None:
        gaps.append(("Calls, shapes and kernels", "nothing was traced", "attach with --trace"))
    else:
        gaps += [("Tracing", f"{kind}: {count:,}", "") for kind, count in report.tracing.losses.items()]
    if report.steps is None:
        gaps.append(("Step time", "no steps were counted, and the samples show no rhythm", ""))
    return gaps
