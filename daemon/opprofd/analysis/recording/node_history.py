"""What a long-lived daemon keeps: a folder of recordings, of which the oldest are deleted."""

import contextlib
import heapq
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from opprofd.analysis.recording import files
from opprofd.analysis.recording.attachments import attachments_in
from opprofd.analysis.recording.excerpt import Excerpt, Seen
from opprofd.analysis.recording.reader import EARLIEST, LATEST, Recording, StreamKey
from opprofd.analysis.recording.schema import LOST_CAPTURES, LOST_WINDOWS, SUFFIX
from opprofd.analysis.recording.writer import RecordingWriter
from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.protos.v1.common_pb2 import Process
from opprofd.protos.v1.service_pb2 import Job
from opprofd.protos.v1.window_pb2 import Window

_SEGMENTS = 8
"""A file takes this part of either limit, which is how much history one deletion costs."""
_LARGEST_SEGMENT_BYTES = 2**30
_SWEEP_EVERY_NS = 10 * SECOND


class NodeHistory:
    """Safe to use from several threads. Readers open the files for themselves, and hold up no writer."""

    def __init__(
        self, state_dir: str | Path, max_bytes: int, max_age_ns: int, clock: Callable[[], int] = time.time_ns
    ) -> None:
        self.folder = Path(state_dir) / "history"
        self._max_bytes = max_bytes
        self._max_age_ns = max_age_ns
        self._clock = clock
        self._lock = threading.Lock()
        self._listing = threading.Lock()
        self._listed: dict[Path, list[Job]] = {}
        self._writer: RecordingWriter | None = None
        self._began_ns = 0
        self._next_sweep_ns = 0
        self._older_bytes = 0
        self._lost: Counter[str] = Counter()
        self.problem: str | None = None
        """Set while nothing can be written."""
        self._closed = False
        self.sweep()

    @property
    def lost_windows(self) -> int:
        return self._lost[LOST_WINDOWS]

    def add(self, windows: Iterable[Window], attachment: Job | None = None) -> None:
        """`attachment` is what `attachments` is to say of the one that the windows belong to."""
        batch = list(windows)
        if batch or attachment:
            self._write(lambda writer: writer.add(batch, attachment), LOST_WINDOWS, len(batch))

    def add_events(self, capture_id: str, data: bytes) -> None:
        self._write(lambda writer: writer.add_events(capture_id, data), LOST_CAPTURES, 1)

    def sweep(self) -> None:
        """Applies the limits. Adding does so too, so only an idle daemon has to call it."""
        with self._lock:
            self._sweep()

    def close(self) -> None:
        with self._lock:
            self._end_segment()
            self._sweep()
            self._closed = True

    def events(self, capture_id: str) -> bytes | None:
        for recording in self._recordings(newest_first=True):
            with contextlib.closing(recording), contextlib.suppress(OpprofdError):
                if (data := recording.events(capture_id)) is not None:
                    return data
        return None

    def process_of_capture(self, capture_id: str) -> Process | None:
        """Events do not say whose they are, so this looks for the window that announced them."""
        for recording in self._recordings(newest_first=True):
            with contextlib.closing(recording), contextlib.suppress(OpprofdError):
                for window in map(recording.peek, reversed(recording.marked("captures"))):
                    if any(capture.id == capture_id for capture in window.traced.capture_series):
                        return window.process
        return None

    def attachments(self) -> list[Job]:
        """A `Job` for each attachment in each file that has some of it, oldest first. A finished file is read once."""
        with self._listing:
            with self._lock:
                paths, current = self._segments(), self._writer and self._writer.path.name
            found = {path: self._listed.get(path) or _attachments_in(path) for path in paths}
            self._listed = {path: jobs for path, jobs in found.items() if path.name != current}
        oldest_ns = self._clock() - self._max_age_ns
        return [
            _since(job, oldest_ns) for jobs in found.values() for job in jobs if job.end_unix_ns > oldest_ns
        ]

    def windows(
        self,
        attachment_id: str | Collection[str] | None,
        since_unix_ns: int | None = None,
        until_unix_ns: int | None = None,
    ) -> Iterator[Window]:
        """Those with since < end <= until, by their end. No id means all, and no `until` or 0 means now."""
        since = max(since_unix_ns or EARLIEST, self._clock() - self._max_age_ns)
        is_wanted = _chooser(attachment_id)
        with contextlib.ExitStack() as cleanup:
            segments = [cleanup.enter_context(contextlib.closing(found)) for found in self._recordings()]
            found = [_matching(segment, is_wanted, since, until_unix_ns or LATEST) for segment in segments]
            previous = None
            for identity, window in heapq.merge(*found, key=lambda pair: pair[0]):
                if identity != previous:
                    yield window
                previous = identity

    @contextlib.contextmanager
    def excerpts(
        self,
        attachment_ids: Collection[str] | None,
        since_unix_ns: int | None = None,
        until_unix_ns: int | None = None,
        ranks: Collection[int] = (),
    ) -> Iterator[tuple[list[Excerpt], int]]:
        """The same windows as an excerpt of each file, oldest first, and how many files cannot be read."""
        oldest_ns, is_wanted = self._clock() - self._max_age_ns, _chooser(attachment_ids)
        seen: Seen = {}
        excerpts, damaged = [], 0
        with contextlib.ExitStack() as cleanup:
            for path in self._segments():
                try:
                    recording = cleanup.enter_context(contextlib.closing(Recording(path)))
                    since = since_unix_ns or EARLIEST
                    if next(recording.entries(since, oldest_ns), None):
                        since = oldest_ns
                    excerpts.append(
                        Excerpt(recording, since, until_unix_ns or LATEST, ranks, seen, is_wanted)
                    )
                except (OpprofdError, OSError):
                    damaged += path.exists()
            yield excerpts, damaged

    def _recordings(self, newest_first: bool = False) -> Iterator[Recording]:
        for path in sorted(self._segments(), reverse=newest_first):
            try:
                yield Recording(path)
            except (OpprofdError, OSError):  # deleted meanwhile, or damaged: the others are still good
                continue

    def _segments(self) -> list[Path]:
        return sorted(self.folder.glob(f"{'[0-9]' * 20}{SUFFIX}"))

    def _write(self, write: Callable[[RecordingWriter], None], counter: str, count: int) -> None:
        with self._lock:
            if self._closed:
                return
            try:
                writer = self._current_writer()
                write(writer)
                failure = writer.failure
            except (OpprofdError, OSError) as error:
                failure = str(error)
            # No running count, since the daemon logs each new wording.
            self.problem = failure and f"cannot keep history in {self.folder}: {failure}"
            if failure:
                self._lost[counter] += count
            self._enforce_limits()

    def _current_writer(self) -> RecordingWriter:
        if self._writer is None:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._began_ns = self._clock()
            # Names must keep their order even if the clock is set back.
            number = max([self._began_ns, *(int(path.stem) + 1 for path in self._segments())])
            self._writer = RecordingWriter(self.folder / f"{number:020d}{SUFFIX}", is_latest=False)
        return self._writer

    def _enforce_limits(self) -> None:
        if self._writer is None:
            return
        path = self._writer.path
        largest = min(self._max_bytes // _SEGMENTS, _LARGEST_SEGMENT_BYTES)
        is_done = not path.exists() or files.size_of(path) >= largest
        is_over = self._older_bytes + files.size_on_disk(path) > self._max_bytes
        if is_done or (is_over and not self._older_bytes):
            self._end_segment()
        if is_done or is_over or self._clock() >= self._next_sweep_ns:
            self._sweep()

    def _end_segment(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _sweep(self) -> None:
        now_ns = self._clock()
        self._next_sweep_ns = now_ns + _SWEEP_EVERY_NS
        if now_ns - self._began_ns >= self._max_age_ns // _SEGMENTS:
            self._end_segment()
        current = self._writer.path.name if self._writer else None
        sizes = {path: files.size_on_disk(path) for path in self._segments()}
        total = sum(sizes.values())
        self._older_bytes = 0
        for path, size in sizes.items():
            if path.name == current:
                continue
            # A segment's last window is at most its own length younger than its name.
            is_stale = now_ns - int(path.stem) > self._max_age_ns + self._max_age_ns // _SEGMENTS
            if is_stale or total > self._max_bytes:
                with contextlib.suppress(OSError):
                    files.remove(path)
                total -= size
            else:
                self._older_bytes += size


def _attachments_in(path: Path) -> list[Job]:
    try:
        with contextlib.closing(Recording(path)) as recording:
            return attachments_in(recording)
    except (OpprofdError, OSError):  # deleted meanwhile, or damaged: the others are still good
        return []


def _since(job: Job, oldest_ns: int) -> Job:
    job.start_unix_ns = max(job.start_unix_ns, oldest_ns)
    return job


def _chooser(attachment_ids: str | Collection[str] | None) -> Callable[[StreamKey], bool]:
    """None and the empty string choose all, and an empty collection none."""
    if attachment_ids in (None, ""):
        return lambda _: True
    chosen = {attachment_ids} if isinstance(attachment_ids, str) else set(attachment_ids or ())
    return lambda key: key.attachment_id in chosen


def _matching(
    recording: Recording, is_wanted: Callable[[StreamKey], bool], since: int, until: int
) -> Iterator[tuple[tuple[int, StreamKey, int], Window]]:
    streams: dict[int, StreamKey] = {}
    with contextlib.suppress(OpprofdError):  # what precedes the damage is still worth having
        for end, group in groupby(recording.entries(since, until), key=attrgetter("end_unix_ns")):
            entries = list(group)
            if any(entry.stream not in streams for entry in entries):
                streams = recording.streams()
            known = [(streams[e.stream], e.sequence, e.block) for e in entries if e.stream in streams]
            for key, sequence, block in sorted(known):
                if is_wanted(key):
                    yield (end, key, sequence), recording.window(block)
