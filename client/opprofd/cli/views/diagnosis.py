"""What `opprofd diagnose` prints: the verdict in full, and little else."""

from collections.abc import Sequence

from rich.console import Console

from opprofd.analysis.dumps import group_dumps
from opprofd.analysis.findings.evidence.hotspots import clock
from opprofd.analysis.report import Report
from opprofd.analysis.tables.layout import Layout
from opprofd.cli.views import sections
from opprofd.cli.views.dump import print_dump
from opprofd.cli.views.layout import WIDEST, print_blocks, wrapped
from opprofd.protos.v1.inspect_pb2 import JobDump


def print_diagnosis(report: Report, dumps: Sequence[JobDump], console: Console) -> None:
    width = min(console.width, WIDEST)
    blocks = [
        [sections.header(report, width)],
        [*map(wrapped, sections.verdict(report)), *sections.findings(report, width)],
        sections.figures(report, width, Layout("summary")),
        sections.source_notes(report, with_remedies=True),
    ]
    print_blocks(console, width, blocks)
    if dumps:
        console.print(f"\nstacks saved by --on-hang at {clock(dumps[-1].unix_ns)}", style="bold")
        print_dump(group_dumps(dumps[-1:]), console)
