"""Following daemons until the end: each window goes to the totals, the recording and the display."""

import contextlib
import signal
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opprofd.analysis.recording import RecordingWriter, default_path, tidy_recordings
from opprofd.analysis.report import Report
from opprofd.analysis.window import rank_of
from opprofd.analysis.window.jobs import JobKey
from opprofd.cli.live.displays import Display
from opprofd.cli.live.state import LiveState
from opprofd.cli.options import Reporting
from opprofd.cli.output import note, print_json, warn
from opprofd.client import Fleet
from opprofd.client.fleet import Update
from opprofd.client.jobs import FleetJob, JobEnd
from opprofd.common.errors import OpprofdError, UnreachableError
from opprofd.common.units import SECOND
from opprofd.protos.v1.service_pb2 import Part, Settings, StreamWindowsResponse
from opprofd.protos.v1.traced_pb2 import Capture
from opprofd.protos.v1.window_pb2 import Window

if TYPE_CHECKING:
    from opprofd.cli.config.handlers import WindowFiles
    from opprofd.cli.web.live import LivePage

_POLL_S = 0.2


@dataclass(frozen=True)
class Request:
    settings: Settings
    reporting: Reporting
    on_trace_ready: "WindowFiles | None"
    page: "LivePage | None" = None


class Interruptions:
    """Counts requests to stop. The first ends profiling in order; the second stops waiting for that."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, *_: object) -> None:
        self.count += 1

    def wait(self, most_ns: int = 0) -> None:
        """For the first one. 0 is no limit."""
        end_ns = time.monotonic_ns() + (most_ns or float("inf"))
        while not self.count and time.monotonic_ns() < end_ns:
            time.sleep(_POLL_S)

    @contextlib.contextmanager
    def from_signals(self) -> Iterator["Interruptions"]:
        numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
        # nohup asked for hang-ups to be ignored.
        numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
        earlier = [signal.signal(number, self.add) for number in numbers]
        try:
            yield self
        finally:
            for number, handler in zip(numbers, earlier, strict=True):
                signal.signal(number, handler)


class Session:
    """Leaving its `with` closes the recording. Without -o there is one only if it has a `default_name`."""

    def __init__(
        self, fleet: Fleet, interruptions: Interruptions, request: Request, default_name: str | None = None
    ) -> None:
        self.error: OpprofdError | None = None
        """Set if the daemon failed midway, and to be raised after the summary."""
        self._state = LiveState()
        self._collector = self._state.collector
        self._ranks = frozenset[int]()
        self._job_end = JobEnd(None)
        self._has_heard = False
        self._end_reason = ""
        self._fleet = fleet
        self._interruptions = interruptions
        self._reporting, self._on_trace_ready = request.reporting, request.on_trace_ready
        self._duration_s = request.settings.duration_ns / SECOND or float("inf")
        self._recording = _open_recording(request.reporting, default_name)
        self._display, self._page = Display(), request.page
        self._disk_failure: str | None = None
        self._nodes_due_s = 0.0
        self._down: set[str] = set()

    def follow_attachment(self, attachment_id: str, display: Display, joined: bool) -> None:
        """Until it ends; one that was only `joined` is left running."""
        self._show_on(display)
        node, detaching = self._fleet.nodes[0], False
        give_up_s = time.monotonic() + self._duration_s
        self._fleet.follow(attachment_id, from_start=not joined)
        while not self._end_reason and self._interruptions.count < 2:
            error = node.error  # read first: whatever came before the failure is then already in the queue
            if not self._step() and error:
                may_return = isinstance(error, UnreachableError) and node.client.daemon is None
                if not may_return or self._interruptions.count or time.monotonic() > give_up_s:
                    died = OpprofdError("the daemon died", "run it again with OPPROFD_DEBUG=1")
                    self.error = died if node.client.daemon else error
                    return
            if joined:
                # However short the duration, there must be a window to show.
                if self._interruptions.count or (self._has_heard and time.monotonic() > give_up_s):
                    break
            elif self._interruptions.count and not detaching:
                detaching = True
                threading.Thread(target=self._detach, args=(attachment_id,), daemon=True).start()

    def follow_all(
        self,
        display: Display,
        parts: Sequence[Part.ValueType] = (),
        job: FleetJob | None = None,
        recent_ns: int = 0,
        ranks: Collection[int] = (),
    ) -> None:
        """Every attachment, or those of one job until its end. They are left running."""
        self._show_on(display)
        self._job_end, self._ranks = JobEnd(job), frozenset(ranks)
        deadline_s = time.monotonic() + self._duration_s
        self._fleet.follow(parts=parts, job=job, recent_ns=recent_ns)
        while not (self._interruptions.count or self._job_end.has_come) and time.monotonic() < deadline_s:
            if not self._step(nodes_changed=self._notice_nodes()) and self._fleet.refusal():
                break
        while not self._interruptions.count and not self._fleet.has_tried_all():
            time.sleep(_POLL_S / 10)
        self._collector.nodes = [node.row() for node in self._fleet.nodes]
        self.error = self._fleet.refusal()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        if self._recording:
            self._recording.close()

    def report(self) -> Report:
        return self._collector.report()

    def reports(self) -> dict[JobKey, Report]:
        return self._collector.reports()

    def conclude(self, jsonl: bool = False) -> None:
        """Prints the summary of all that was seen, and says where it was saved."""
        reporting = self._reporting
        if reporting.json:
            print_json(self.report().top(reporting.top))
        else:
            from opprofd.cli.views.console import make_console
            from opprofd.cli.views.summary import each_job, print_summary

            console = make_console(stderr=jsonl)
            for report in each_job(self.reports(), console):
                print_summary(report, console, reporting.top)
        self.note_recording()

    def note_recording(self) -> None:
        if self._recording:
            if self._recording.problem:
                warn(self._recording.problem)
            if self._recording.path.exists():
                note(f"saved {self._recording.path}")

    def _show_on(self, display: Display) -> None:
        self._display = display
        display.begin(self._state)
        if self._page:
            self._page.begin(self._state, self._recording.path if self._recording else None)
            display.keep_in_view(self._page.link)

    def _step(self, nodes_changed: bool = False) -> bool:
        """True if a message came."""
        update = self._fleet.next_update(_POLL_S)
        if update:
            self._take(update)
        if self._page:
            self._page.refresh()
        if not self._display.refresh(self._state.report, bool(update) or nodes_changed):
            self._interruptions.add()
        return bool(update)

    def _take(self, update: Update) -> None:
        node, message = update
        self._job_end.note(message)
        if self._ranks:
            message = _of_ranks(message, self._ranks)
        self._state.add(message, node.client.address, node.host)
        self._end_reason, self._has_heard = message.end_reason, True
        if self._recording or self._on_trace_ready:
            for window in message.windows:
                for capture in window.traced.capture_series:
                    self._keep_events(update, window, capture)
        if self._recording:
            self._recording.add(message.windows)
            if self._recording.failure not in (None, self._disk_failure):
                self._display.warn(self._recording.problem or "")
            self._disk_failure = self._recording.failure
        self._display.add(message)

    def _keep_events(self, update: Update, window: Window, capture: Capture) -> None:
        try:
            events = update.node.events(capture.id)
            if self._recording:
                self._recording.add_events(capture.id, events)
            if self._on_trace_ready:
                self._on_trace_ready.write(window, capture, events)
        except (OpprofdError, OSError) as error:
            self._display.warn(f"the raw events of a traced window were not saved: {error}")

    def _notice_nodes(self) -> bool:
        if time.monotonic() < self._nodes_due_s:
            return False
        self._nodes_due_s = time.monotonic() + _POLL_S
        earlier = self._collector.nodes
        self._collector.nodes = [node.row() for node in self._fleet.nodes if node.up or node.error]
        for node in self._fleet.nodes:
            address, error = node.client.address, node.error
            if error and address not in self._down:
                self._down.add(address)
                self._display.announce(f"{address} is down: {error}")
            elif node.up and address in self._down:
                self._down.remove(address)
                self._display.announce(f"{address} is back")
        return self._collector.nodes != earlier

    def _detach(self, attachment_id: str) -> None:
        # It has ended, or the stream will tell what is wrong.
        with contextlib.suppress(OpprofdError, ValueError):
            self._fleet.nodes[0].client.detach(attachment_id)


def _of_ranks(message: StreamWindowsResponse, ranks: Collection[int]) -> StreamWindowsResponse:
    own = StreamWindowsResponse()
    own.CopyFrom(message)
    del own.windows[:]
    own.windows.extend(window for window in message.windows if rank_of(window) in ranks)
    if own.HasField("verdict"):  # it is about the other ranks too
        own.verdict.Clear()
    return own


def _open_recording(reporting: Reporting, name: str | None) -> RecordingWriter | None:
    if reporting.output is not None:
        return RecordingWriter(reporting.output, reporting.force)
    if name is None:
        return None
    if news := tidy_recordings():
        warn(news)
    try:
        return RecordingWriter(default_path(name), spares_disk=True)
    except OpprofdError as error:  # a read-only home, as in many containers
        warn(f"this run is not saved: {error}")
        return None
