"""From streamed windows to a report."""

from collections.abc import Iterable

from opprofd.analysis.findings import diagnose
from opprofd.analysis.report import Report, build_report
from opprofd.analysis.window.history import History
from opprofd.analysis.window.running_totals import RunningTotals
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window


class Collector:
    """Adds up the messages of one or many streams."""

    def __init__(self, messages: Iterable[StreamWindowsResponse] = ()) -> None:
        self.totals = RunningTotals()
        self.history = History()
        self.dropped_windows = 0
        for message in messages:
            self.add(message)

    def add(self, message: StreamWindowsResponse) -> None:
        self.dropped_windows += message.dropped_windows
        for window in message.windows:
            self.add_window(window)

    def add_window(self, window: Window) -> None:
        self.totals.add(window)
        self.history.add(window)

    def report(self) -> Report:
        """All that was seen so far, with its verdict."""
        history = self.history.windows()
        report = build_report(self.totals.windows(), history, diagnose(history))
        report.cost.dropped_windows = self.dropped_windows
        return report
