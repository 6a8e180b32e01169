"""The views of collectives, and of what each rank loses to them."""

from opprofd.analysis.report import Report
from opprofd.analysis.report.processes import ProcessRow
from opprofd.analysis.report.traced import RangeRow
from opprofd.analysis.views.code import RANGE_FIELDS
from opprofd.analysis.views.empty import filled, why_not_traced
from opprofd.analysis.views.fields import CALLS, NAME, Field
from opprofd.analysis.views.job import EXPOSED, IDENTITY, phase_share
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.views.model import Table
from opprofd.common.grouping import sum_by_key
from opprofd.common.units import SECOND, ratio


def _transfer_ns(row: RangeRow) -> float:
    return SECOND * ratio(row.size_bytes or 0, row.bytes_per_second or 0)


_TRANSFER = (
    Field("size", "bytes", "size_bytes"),
    Field("per second", "bytes", "bytes_per_second", weight=_transfer_ns),
    Field("per second at best", "bytes", "best_bytes_per_second", combine="max"),
)


def communication(report: Report, layout: Layout) -> list[Table]:
    note = "A gather's rate is of its result. The best rate leaves out most waits for other ranks."
    tables = [
        layout.table("Collectives, traced", report.collectives, (*RANGE_FIELDS, *_TRANSFER), note),
        _on_gpus(report, layout),
        _on_hosts(report, layout),
    ]
    return filled(tables, why_not_traced(report, "collectives", "The job must be a distributed one."))


def summary(report: Report, layout: Layout) -> Table:
    rows = [row for row in report.collectives if row.bytes_per_second]
    return layout.table("Collectives", rows, (NAME._replace(name="collective"), CALLS, *_TRANSFER))


def _hidden_share(row: ProcessRow) -> float | None:
    return ratio(row.gpu_time.overlap_ms, row.gpu_time.communication_ms) if row.gpu_time else None


def _on_gpus(report: Report, layout: Layout) -> Table:
    fields = (
        *IDENTITY,
        Field("compute", "time", "gpu_time.compute_ms"),
        Field("hidden", "time", "gpu_time.overlap_ms"),
        Field("exposed", "time", "gpu_time.exposed_communication_ms"),
        Field("hidden of communication", "share", _hidden_share, weight="gpu_time.communication_ms"),
        EXPOSED._replace(name="exposed of all GPU time"),
    )
    ranks = [row for row in report.processes if row.gpu_time and row.gpu_time.communication_ms]
    note = (
        "Exposed: the GPU computes nothing. It includes waits for a late rank, even one that saves its trace."
    )
    return layout.table("Communication on each rank's GPU, traced", ranks, fields, note)


def _on_hosts(report: Report, layout: Layout) -> Table:
    waits = sum_by_key(
        ((row.host, row.pid), row.share) for row in report.breakdown if row.activity == "collective"
    )

    def waiting(row: ProcessRow) -> float:
        return waits.get((row.host, row.pid), 0.0)

    fields = (
        *IDENTITY,
        Field("waiting for collectives", "share", waiting),
        Field("in communication", "share", lambda row: phase_share(row, "communication")),
        Field("in backward", "share", lambda row: phase_share(row, "backward")),
    )
    # The rank that the others wait for may have no sample in communication, and must be listed too.
    ranks = [row for row in report.processes if row.role == "trainer" and row.phases]
    is_distributed = len(ranks) > 1 or any(waiting(row) or phase_share(row, "communication") for row in ranks)
    is_distributed |= layout.medium == "page" and any(row.rank is not None for row in ranks)  # one at a time
    note = "The rank that waits least holds the others up. Waits on a GPU show only under --trace."
    return layout.table("Where each rank may wait, sampled", ranks if is_distributed else [], fields, note)
