"""From streamed windows to a report."""

from collections.abc import Iterable

from opprofd.analysis.findings import diagnose
from opprofd.analysis.report import Report, build_report
from opprofd.analysis.report.document import reports_by_job
from opprofd.analysis.report.processes import NodeRow
from opprofd.analysis.window.history import History
from opprofd.analysis.window.jobs import JobKey
from opprofd.analysis.window.running_totals import RunningTotals
from opprofd.client.fleet import FleetStream
from opprofd.client.jobs import choose_job
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window


class Collector:
    """Adds up the messages of one or many streams, or the windows of a history."""

    def __init__(self, messages: Iterable[StreamWindowsResponse | Window] = ()) -> None:
        self.totals = RunningTotals()
        self.history = History()
        self.dropped_windows = 0
        self.nodes: list[NodeRow] = []
        for message in messages:
            self.add(message)
        if isinstance(messages, FleetStream):
            self.nodes = [node.row() for node in messages.fleet.nodes]

    def add(self, message: StreamWindowsResponse | Window) -> None:
        if isinstance(message, Window):
            self.add_window(message)
            return
        self.dropped_windows += message.dropped_windows
        for window in message.windows:
            self.add_window(window)

    def add_window(self, window: Window) -> None:
        self.totals.add(window)
        self.history.add(window)

    def report(self, job: str | None = None) -> Report:
        """All that was seen so far, or all of one job, with its verdict."""
        if job is not None:
            reports = self.reports()
            return reports[choose_job([key for key in reports if key.id], job)]
        history = self.history.windows()
        return self.completed(build_report(self.totals.windows(), history, diagnose(history)))

    def reports(self) -> dict[JobKey, Report]:
        """One for each job."""
        history = self.history.windows()
        reports = reports_by_job(self.totals.windows(), history, diagnose(history))
        return {job: self.completed(report) for job, report in reports.items()}

    def completed(self, report: Report) -> Report:
        """With what only the streams know."""
        report.cost.dropped_windows, report.nodes = self.dropped_windows, self.nodes
        return report
