"""The typed report that every view and export reads, and that `--json` prints."""

from opprofd.analysis.report.document import Report, build_report

__all__ = ["Report", "build_report"]
