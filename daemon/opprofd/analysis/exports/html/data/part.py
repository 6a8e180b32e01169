"""What the page holds of one rank in one range of time. All of it comes from that range's own report."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from opprofd.analysis.breakdown import activities, breakdown_of, slices_of
from opprofd.analysis.exports.html.data.bars import bars_of
from opprofd.analysis.exports.html.data.stacks import Stacks, Tree
from opprofd.analysis.exports.html.data.tally import SourceLayout, Tally, tally_of
from opprofd.analysis.exports.weights import measures
from opprofd.analysis.findings.evidence.ranks.waits import waits_in
from opprofd.analysis.findings.rows import Rows
from opprofd.analysis.report import Report, build_report
from opprofd.analysis.report.jobs import trainers_among
from opprofd.analysis.views.catalogue import tables_on_page
from opprofd.analysis.views.hardware.load import limit_name
from opprofd.analysis.views.job import main_processes
from opprofd.analysis.window import process_key, spans_of, union
from opprofd.analysis.window.names import FullNames
from opprofd.common.units import ms, ratio
from opprofd.protos.v1.window_pb2 import Window

_OF_STEPS = ("method", "unit", "count", "mean_ms", "min_ms", "max_ms", "scale_ms", "startup_ms", "overdue_ms")


class Part(NamedTuple):
    figures: dict[str, Any]
    tallies: list[Tally]
    stacks: list[Stacks]


def part_of(
    totals: Sequence[Window], origin_unix_ns: int, tree: Tree, names: FullNames, most_rows: int
) -> Part:
    """`totals` has one window for each process. Its times count from the origin."""
    slices = {process_key(window): slices_of(window) for window in totals}
    report = build_report(totals, breakdown=lambda window: breakdown_of(window, slices[process_key(window)]))
    trainers = trainers_among(totals)
    spans = union(span for window in totals for span in spans_of(window) if span[0] < span[1])
    waits = (one.duration_ns * waits_in(Rows.of(slices[process_key(one)])).share for one in trainers)
    figures = _figures(report) | {
        "spans": [[ms(time - origin_unix_ns) for time in span] for span in spans],
        "waited_ms": ms(round(sum(waits))),
    }
    tables = tables_on_page(report, SourceLayout("page"))
    tallies = [*(tally_of(view, table, most_rows) for view, table in tables), *bars_of(report, most_rows)]
    found = measures(totals, names, lambda window: slices[process_key(window)])
    return Part(figures, tallies, list(tree.stacks(found, most_rows)))


def _figures(report: Report) -> dict[str, Any]:
    main = main_processes(report)
    ids = {(process.host, process.pid) for process in main}
    rows = [row for row in report.breakdown if (row.host, row.pid) in ids]
    loads = [gpu.utilization for gpu in report.gpus if gpu.utilization is not None]
    sm_loads = [
        gpu.gpm["sm_busy"] for gpu in report.gpus if "sm_busy" in gpu.gpm and not gpu.device_level_only
    ]
    cores = [process.cpu for process in main if process.cpu is not None]
    gpu_ms = sum(row.wall_ms for row in report.gpu_breakdown)
    return {
        "wall_ms": sum(process.duration_ms for process in main),
        "collective_ms": sum(row.wall_ms for row in rows if row.activity == activities.COLLECTIVE),
        "data_ms": sum(row.wall_ms for row in rows if row.activity == activities.DATA),
        "trainers": [
            {
                "pid": process.pid,
                "wall_ms": process.duration_ms,
                "steps": process.steps and {name: getattr(process.steps, name) for name in _OF_STEPS},
            }
            for process in main
        ],
        "limit": limit_data(report),
        "gpu_time": report.gpu_time,
        "gpu_steps": ratio(gpu_ms, sum(row.step_ms or 0 for row in report.gpu_breakdown)),
        "traced_steps": report.tracing.steps if report.tracing else 0,
        "traced_ms": report.tracing.duration_ms if report.tracing else 0,
        "gpu_load": fmean(loads) if loads else None,
        "sm_load": fmean(sm_loads) if sm_loads else None,
        "whole_devices": any(gpu.device_level_only for gpu in report.gpus),
        "cores": max(cores, default=None),
        "rss_bytes": max((process.rss_bytes or 0 for process in main), default=0) or None,
    }


def limit_data(report: Report) -> dict[str, Any] | None:
    found = report.limit
    return msgspec.structs.asdict(found) | {"name": limit_name(found)} if found else None
