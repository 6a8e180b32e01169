"""What is shown while profiling goes on: a live screen, plain text, JSON lines, or nothing."""

import contextlib
import select
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

from opprofd.analysis.report import Report, build_report
from opprofd.analysis.report.document import iso_time
from opprofd.analysis.window import spans_of, union
from opprofd.analysis.window.jobs import JobKey, by_job
from opprofd.analysis.window.merge import merge
from opprofd.cli.live.state import LiveState
from opprofd.cli.output import print_json, warn
from opprofd.common.units import MS
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window

_REPORT_CORES = 0.0015
_LONGEST_GAP_S = 10
_PLAIN_GAP_S, _PLAIN_GATHER_S = 30, 7
_JSONL_GATHER_S = 2

_MakeReport = Callable[[bool], Report]
"""With the tables of stacks and lines, or without."""


class Display:
    """Shows nothing but warnings."""

    def begin(self, state: LiveState) -> None:
        self._state = state

    def add(self, message: StreamWindowsResponse) -> None:
        pass

    def warn(self, text: str) -> None:
        warn(text)

    def announce(self, text: str) -> None:
        """News that the report also holds."""
        warn(text)

    def keep_in_view(self, text: str) -> None:
        """A line that was printed before, and that a full screen would hide."""

    def refresh(self, report: _MakeReport, changed: bool) -> bool:
        """Called several times a second. False if the user wants to quit."""
        return True

    def finish(self) -> None:
        pass


class _Throttled(Display):
    """Draws when there is news, and no more often than keeps its own CPU use small."""

    shortest_gap_s = 0.3
    needs_stacks = False

    def __init__(self) -> None:
        self._due_s = 0.0
        self._stale = False

    def refresh(self, report: _MakeReport, changed: bool) -> bool:
        self._stale |= changed
        if self._stale and time.monotonic() >= self._due_s:
            began_s = time.thread_time()
            if self._draw(report(self.needs_stacks)):
                cost_s = time.thread_time() - began_s
                self._due_s = time.monotonic() + max(
                    min(cost_s / _REPORT_CORES, _LONGEST_GAP_S), self.shortest_gap_s, 4 * cost_s
                )
            self._stale = False
        return True

    def _draw(self, report: Report) -> bool:
        """False if there was nothing to show yet."""
        raise NotImplementedError


class _Plain(_Throttled):
    """With `gather`, the first summary waits until every node has had the time to end a window."""

    shortest_gap_s = _PLAIN_GAP_S

    def __init__(self, gather: bool) -> None:
        from opprofd.cli.views.console import make_console

        super().__init__()
        self._console = make_console()
        self._due_s = time.monotonic() + _PLAIN_GATHER_S * gather

    def refresh(self, report: _MakeReport, changed: bool) -> bool:
        return not _reader_has_gone() and super().refresh(report, changed)

    def _draw(self, report: Report) -> bool:
        from opprofd.cli.views.jobs import job_list
        from opprofd.cli.views.sections import down_nodes, header
        from opprofd.cli.views.summary import print_summary

        if len(jobs := self._state.jobs()) > 1:
            width = self._console.width
            listed = job_list(report, jobs, 2 * len(jobs), with_keys=False)
            for text in header(report, width), *down_nodes(report), *listed:
                self._console.print(text)
        elif report.processes:
            print_summary(report, self._console, top=5, brief=True)
        if report.processes:
            self._console.print()
        return bool(report.processes)


class _Live(_Throttled):
    def __init__(self, on_stderr: bool) -> None:
        from opprofd.cli.live.screen import LiveScreen
        from opprofd.cli.views.console import make_console

        super().__init__()
        self.screen = LiveScreen(make_console(stderr=on_stderr))
        self.warnings: list[str] = []
        self._kept_in_view = ""
        self._draws = 0
        self._job: JobKey | None = None
        self._found: dict[str, set[str]] = {}

    def add(self, message: StreamWindowsResponse) -> None:
        """A new kind of finding, such as a hang, is shown at once."""
        kinds = {finding.kind for finding in message.verdict.findings}
        if kinds - self._found.get(message.attachment_id, kinds):
            self._due_s = 0
        self._found[message.attachment_id] = kinds
        if message.end_reason:
            del self._found[message.attachment_id]

    def warn(self, text: str) -> None:
        self.warnings = [*self.warnings[-4:], text]
        self._stale = True

    def announce(self, text: str) -> None:
        self._due_s = 0

    def keep_in_view(self, text: str) -> None:
        self._kept_in_view = text

    def refresh(self, report: _MakeReport, changed: bool) -> bool:
        goes_on = self.screen.poll()
        if (self.screen.needs_stacks and not self.needs_stacks) or self.screen.job != self._job:
            changed, self._due_s = True, 0
        self.needs_stacks, self._job = self.screen.needs_stacks, self.screen.job
        if self._job is not None:
            report = partial(self._state.report, job=self._job)
        return goes_on and super().refresh(report, changed or not self._draws)

    def _draw(self, report: Report) -> bool:
        self.screen.show(report, "".join(self.warnings[-1:]) or self._kept_in_view, self._state.jobs())
        self._draws += 1
        return self._draws > 4  # the first screens come as fast as the data


class _JsonLines(Display):
    """With `gather`, the intervals of several jobs or nodes, which do not end together, share a line."""

    def __init__(self, gather: bool, top: int | None) -> None:
        self._gather_s = _JSONL_GATHER_S if gather else 0
        self._top = top
        self._state = LiveState()
        self._messages: list[StreamWindowsResponse] = []
        self._due_s = 0.0

    def add(self, message: StreamWindowsResponse) -> None:
        if not self._messages:
            self._due_s = time.monotonic() + self._gather_s
        self._messages.append(message)
        if not self._gather_s:
            self.finish()

    def refresh(self, report: _MakeReport, changed: bool) -> bool:
        if self._messages and time.monotonic() >= self._due_s:
            self.finish()
        return True

    def finish(self) -> None:
        messages, self._messages = self._messages, []
        windows: list[Window] = [window for message in messages for window in message.windows]
        if any(window.duration_ns for window in windows):
            totals = merge(windows)
            report = build_report(totals, windows, self._state.verdict(by_job(totals)))
            report.nodes = self._state.collector.nodes
            if sum(self._state.jobs().values()) > 1:  # or they would be now one job's and now another's
                report.steps, report.limit, report.timeline = None, None, []
            report.cost.dropped_windows = sum(message.dropped_windows for message in messages)
            print_json(_as_one_interval(report, windows).top(self._top))


def _as_one_interval(report: Report, windows: list[Window]) -> Report:
    """A worker's long window reaches back over earlier lines, which must still add up to the whole time."""
    trainers = [window for window in windows if window.process.role == ROLE_TRAINER]
    covered = union(span for window in trainers for span in spans_of(window))
    if duration_ms := sum(end - start for start, end in covered) / MS:
        report.cost.cpu *= report.duration_ms / duration_ms
        report.start, report.duration_ms = iso_time(covered[0][0]), duration_ms
    return report


@contextlib.contextmanager
def open_display(
    *, json: bool, jsonl: bool = False, gather: bool = False, top: int | None = None
) -> Iterator[Display]:
    """With --json, stdout is the document's alone."""
    display: Display
    if jsonl:
        display = _JsonLines(gather, top)
    elif _can_draw_on(on_stderr=json):
        live = _Live(on_stderr=json)
        try:
            with live.screen:
                yield live
        finally:
            for warning in live.warnings:
                warn(warning)
        return
    else:
        display = Display() if json else _Plain(gather)
    yield display
    display.finish()


def _reader_has_gone() -> bool:
    """As `head` does. The next write would tell, but that may be half a minute away."""
    if sys.platform != "linux":
        return False
    poll = select.poll()
    poll.register(1, 0)
    return any(events & select.POLLERR for _, events in poll.poll(0))


def _can_draw_on(on_stderr: bool) -> bool:
    if not (sys.stderr if on_stderr else sys.stdout).isatty():
        return False
    from opprofd.cli.live.screen import in_foreground
    from opprofd.cli.views.console import make_console

    return in_foreground() and not make_console(stderr=on_stderr).is_dumb_terminal
