"""What one daemon gives to a Profile. Whatever leaves this module is on this machine's clock."""

import contextlib
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from opprofd.analysis.loading.times import Span
from opprofd.analysis.recording.opening import reading
from opprofd.analysis.recording.reader import EARLIEST, LATEST
from opprofd.analysis.window import ProcessKey, end_unix_ns, process_key, rank_of
from opprofd.analysis.window.history import History
from opprofd.analysis.window.jobs import job_of
from opprofd.analysis.window.merge import WindowSum
from opprofd.analysis.window.sequences import shift_clock
from opprofd.client.fleet import RemoteNode
from opprofd.client.history.progress import Shares
from opprofd.common.errors import NotFoundError, OpprofdError, OutdatedError
from opprofd.protos.v1.inspect_pb2 import JobDump
from opprofd.protos.v1.service_pb2 import GetExcerptRequest, Job
from opprofd.protos.v1.window_pb2 import Window

if TYPE_CHECKING:
    from opprofd.analysis.traces import EventList

_HISTORY, _WINDOWS, _EVENTS = "the history", "the windows", "the traced events"
_SLURM_ID = re.compile(r"(?:[^/]*/)?\d+", re.ASCII)
_DUMPS = 16

StreamId = tuple[ProcessKey, str]
"""A process, and the id of its attachment."""


class NodePart:
    """`survey` and then `read` fill it. Single windows and events are fetched whenever they are asked for."""

    def __init__(self, node: RemoteNode, shares: Shares) -> None:
        self.node = node
        self.address = node.client.address
        self.error: OpprofdError | None = None
        self.jobs: list[Job] | None = None
        """On the daemon's clock. None for release a14cc4c, which lists no jobs and sends only single windows."""
        self.span: Span | None = None
        self.ranks: set[int] = set()
        """Those that the time range holds, whether or not they were asked for."""
        self.notes: list[str] = []
        self.ends: dict[StreamId, int] = {}
        """Where `read` stopped, which later reads keep to while the job goes on."""
        self._shares = shares
        self._offset_ns = 0
        self._job: str | None = None
        self._attachment_ids: list[str] = []
        self._since_ns: int | None = None
        self._totals: list[Window] = []
        self._history: list[Window] = []
        self._dumps: list[JobDump] = []

    def survey(self, job: str | None) -> None:
        self.node.synchronize()
        self._offset_ns, self._job = self.node.clock_offset_ns, job
        try:
            self.jobs = self.node.client.jobs(job or "")
        except OutdatedError:
            if job and not _SLURM_ID.fullmatch(job):
                raise OutdatedError(
                    "that daemon is too old to tell any jobs apart but Slurm's",
                    "upgrade it, or read its history without --job",
                ) from None
            if first := next(self.node.client.history(), None):
                self.span = first.start_unix_ns - self._offset_ns, time.time_ns()
        else:
            self.choose(self.jobs)

    def choose(self, jobs: list[Job]) -> None:
        """Those of its jobs that are to be read."""
        self._attachment_ids = [name for job in jobs for name in job.attachment_ids] if self._job else []
        starts = [job.start_unix_ns - self._offset_ns for job in jobs if job.end_unix_ns]
        self.span = (min(starts), max(job.end_unix_ns for job in jobs) - self._offset_ns) if starts else None

    def read(self, period: Span, ranks: Collection[int]) -> None:
        self._since_ns, until_ns = map(self._on_its_clock, period)
        with self._telling(_HISTORY):
            if self.jobs is None:
                self._add_up(period, ranks)
            else:
                self._fetch_excerpt(until_ns, ranks)
        for total in self._totals:
            self.ends[_stream(total)] = max(self.ends.get(_stream(total), EARLIEST), end_unix_ns(total))

    def totals(self) -> list[Window]:
        return self._totals

    def history(self) -> list[Window]:
        return self._history

    def dumps(self) -> list[JobDump]:
        return sorted(self._dumps, key=lambda dump: dump.unix_ns)[-_DUMPS:]

    def windows(self) -> Iterator[Window]:
        span = min(total.start_unix_ns for total in self._totals), max(self.ends.values())
        with self._telling(_WINDOWS):
            for window in self._again():
                self._tell_time(_WINDOWS, window, span)
                yield window

    def captures(self) -> Iterator[tuple[Window, "EventList"]]:
        """Those whose events the daemon still holds."""
        with self._telling(_EVENTS):
            has_any = any(total.HasField("traced") for total in self._totals)
            traced = [w for w in self._again(only_traced=True) if w.traced.capture_series] if has_any else []
            for done, window in enumerate(traced):
                self._shares.tell(_EVENTS, self.address, done / len(traced))
                for capture in window.traced.capture_series:
                    if (events := self._events(capture.id)) is not None:
                        yield window, events

    def _fetch_excerpt(self, until_ns: int | None, ranks: Collection[int]) -> None:
        request = GetExcerptRequest(
            attachment_ids=self._attachment_ids,
            since_unix_ns=self._since_ns,
            until_unix_ns=until_ns,
            ranks=ranks,
        )
        for message in self.node.client.excerpt(request):
            if self._offset_ns:
                shift_clock(message, -self._offset_ns)
            self._totals += message.totals
            self._history += message.history
            self._dumps += [dump for window in message.history for dump in window.dump_series]
            self.ranks.update(message.ranks)
            self.notes += message.notes
            if message.progress < 1:
                self._shares.tell(_HISTORY, self.address, message.progress)

    def _add_up(self, period: Span, ranks: Collection[int]) -> None:
        """As the live view does."""
        assert self.span
        span = max(period[0], self.span[0]), min(period[1], self.span[1])
        sums: dict[StreamId, WindowSum] = defaultdict(WindowSum)
        history = History()
        for window in self._stored(period[1]):
            self._tell_time(_HISTORY, window, span)
            if self._job and not job_of(window).is_named(self._job):
                continue
            if (rank := rank_of(window)) is not None:
                self.ranks.add(rank)
            if not ranks or rank in ranks:
                sums[_stream(window)].add(window)
                history.add(window)
                self._dumps += window.dump_series
        self._totals, self._history = [total.window() for total in sums.values()], history.windows()

    def _again(self, only_traced: bool = False) -> Iterator[Window]:
        """The windows that `read` covered."""
        for window in self._stored(max(self.ends.values()), only_traced):
            if end_unix_ns(window) <= self.ends.get(_stream(window), EARLIEST):
                yield window

    def _stored(self, until_ns: int, only_traced: bool = False) -> Iterator[Window]:
        for window in self.node.client.history(
            "",
            self._since_ns,
            self._on_its_clock(until_ns),
            attachment_ids=self._attachment_ids,
            only_traced=only_traced,
        ):
            if self._offset_ns:
                shift_clock(window, -self._offset_ns)
            yield window

    def _events(self, capture_id: str) -> "EventList | None":
        from opprofd.analysis.traces import EventList  # which needs numpy

        try:
            with reading(f"a traced window from {self.address}"):
                return EventList.decode(self.node.events(capture_id))
        except NotFoundError:
            return None

    def _on_its_clock(self, unix_ns: int) -> int | None:
        """None for an open end. To the daemon, 0 is one too."""
        return None if unix_ns in (EARLIEST, LATEST) else max(min(unix_ns + self._offset_ns, LATEST), 1)

    def _tell_time(self, what: str, window: Window, span: Span) -> None:
        if end_unix_ns(window) < span[1]:
            self._shares.tell(what, self.address, (end_unix_ns(window) - span[0]) / max(span[1] - span[0], 1))

    @contextlib.contextmanager
    def _telling(self, what: str) -> Iterator[None]:
        self._shares.tell(what, self.address, 0)
        try:
            yield
        finally:
            self._shares.tell(what, self.address, 1)


def _stream(window: Window) -> StreamId:
    return process_key(window), window.attachment_id
