"""Writing a recording, one transaction for each interval."""

import contextlib
import errno
import os
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from opprofd.analysis.recording import blocks, files, places, schema
from opprofd.analysis.recording.schema import FAN_OUT, LOST_CAPTURES, LOST_WINDOWS, Block
from opprofd.analysis.recording.stack_store import StackWriter, row_id
from opprofd.analysis.window import end_unix_ns
from opprofd.common.errors import LimitError, OpprofdError
from opprofd.protos.v1.service_pb2 import Job
from opprofd.protos.v1.window_pb2 import Window

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FAILURES = (sqlite3.Error, OSError, OpprofdError)
_CHECKPOINT_EVERY_S = 1.0
_READER_PATIENCE_S = 2.0
_CACHE_KIB = 512
_LOG_LIMIT_BYTES = 2**20


class RecordingWriter:
    """Safe to use from several threads. Once it is made, no method raises because of the disk."""

    def __init__(
        self, path: str | Path, overwrite: bool = False, *, is_latest: bool = True, spares_disk: bool = False
    ) -> None:
        """With `is_latest`, this is the recording that commands read when they are given no file.

        With `spares_disk`, a disk that is nearly full counts as full.
        """
        self.path = Path(path).absolute()
        self.lost: Counter[str] = Counter()
        self._overwrite = overwrite
        self._is_latest = is_latest
        self._spares_disk = spares_disk
        self._lock = threading.Lock()
        self._file: _File | None = None
        self._inode: int | None = None
        self._failure: str | None = None
        self._failing = False
        self._closed = False
        try:
            files.check_free(self.path, overwrite)
            self._open()
        except OSError as error:
            if error.errno not in _NO_ROOM:
                cause = f"cannot write {self.path}: {error.strerror}"
                raise OpprofdError(cause, "choose another place with -o") from None
            self._fail(error)
        except sqlite3.Error as error:
            self._fail(error)

    @property
    def problem(self) -> str | None:
        """What to tell the user. It remains after writing has resumed, since the gap does."""
        if self._failing:
            lost = f"; {describe_loss(self.lost)} so far" if self.lost else ""
            return f"cannot write {self.path}: {self._failure}{lost}; profiling goes on"
        return f"{self.path} has a gap, {describe_loss(self.lost)}: {self._failure}" if self.lost else None

    @property
    def failure(self) -> str | None:
        """Why the latest write failed, if it did."""
        return self._failure if self._failing else None

    def add(self, windows: Iterable[Window], attachment: Job | None = None) -> None:
        """`attachment` tells of the one that the windows belong to, and replaces what was noted of it before."""
        batch = list(windows)
        if batch or attachment:
            self._write(lambda file: file.add_windows(batch, attachment), LOST_WINDOWS, len(batch))

    def add_events(self, capture_id: str, data: bytes) -> None:
        self._write(lambda file: file.add_events(capture_id, data), LOST_CAPTURES, 1)

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                with contextlib.suppress(*_FAILURES):
                    self._file.commit(lambda _: None, self.lost)
                self._file.close(tidy=self._is_in_place())
                self._remember()
            self._file, self._closed = None, True

    def __enter__(self) -> "RecordingWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, change: Callable[["_File"], None], counter: str, count: int) -> None:
        with self._lock:
            if self._closed:
                return
            try:
                if self._spares_disk:
                    files.require_spare_room(self.path)
                self._open().commit(change, self.lost)
                self._failing = False
            except _FAILURES as error:
                self.lost += Counter({counter: count})
                self._fail(error)

    def _open(self) -> "_File":
        if self._inode is None:
            files.create(self.path, self._overwrite)
            self._inode = self.path.stat().st_ino
            self._remember()
        if not self._is_in_place():
            raise OpprofdError("the file was moved, deleted or replaced")
        if self._file is None:
            self._file = _File(self.path)
        return self._file

    def _is_in_place(self) -> bool:
        try:
            return self.path.stat().st_ino == self._inode
        except OSError:
            return False

    def _remember(self) -> None:
        if self._is_latest:
            places.remember(self.path)

    def _fail(self, error: Exception) -> None:
        self._failing = True
        self._failure = (isinstance(error, OSError) and error.strerror) or str(error)
        if isinstance(error, sqlite3.Error) and "disk" in self._failure:
            # SQLite reports a quota or a file size limit as a plain I/O error.
            self._failure = f"the disk is full or over a limit ({error})"


def describe_loss(lost: Counter[str]) -> str:
    parts = [f"{lost[LOST_WINDOWS]:,} window(s)"] if lost[LOST_WINDOWS] else []
    if lost[LOST_CAPTURES]:
        parts.append(f"the events of {lost[LOST_CAPTURES]:,} traced window(s)")
    return " and ".join(parts) + " lost"


class _File:
    """An open recording. All that it must remember is in the file, so a rollback loses nothing else."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(os.fspath(path), timeout=0, check_same_thread=False)
        try:
            self._database.executescript(
                f"PRAGMA synchronous = NORMAL; PRAGMA cache_size = -{_CACHE_KIB};"
                f"PRAGMA journal_size_limit = {_LOG_LIMIT_BYTES}; PRAGMA busy_timeout = 500;"
                f"PRAGMA max_page_count = {schema.MAX_FILE_BYTES // schema.PAGE_BYTES};"
            )
        except sqlite3.Error:
            self._database.close()
            raise
        self._stacks = StackWriter(self._database)
        self._next_checkpoint = 0.0

    def commit(self, change: Callable[["_File"], None], counters: Counter[str]) -> None:
        try:
            with self._database:
                change(self)
                self._database.executemany("REPLACE INTO counters VALUES (?, ?)", counters.items())
        except BaseException:
            self._stacks.forget()
            self._next_checkpoint = 0.0  # an emptied log can be written again without growing
            raise
        finally:
            self._checkpoint()

    def _checkpoint(self) -> None:
        """Moves the log into the main file, so that a copy of that file alone is up to date."""
        if time.monotonic() >= self._next_checkpoint:
            with contextlib.suppress(sqlite3.Error):  # what is in the log is safe there
                self._database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            self._next_checkpoint = time.monotonic() + _CHECKPOINT_EVERY_S

    def add_events(self, capture_id: str, data: bytes) -> None:
        if len(data) > schema.MAX_EVENTS_BYTES:
            raise LimitError(*schema.EVENTS_TOO_LARGE)
        self._database.execute("INSERT OR IGNORE INTO events VALUES (?, ?)", (capture_id, data))

    def add_windows(self, windows: list[Window], attachment: Job | None) -> None:
        for window in windows:
            self._add_window(window)
        if attachment:
            # It starts where this file's windows of it do, so that its span shrinks as older files are deleted.
            start_unix_ns = min((w.start_unix_ns for w in windows), default=attachment.end_unix_ns)
            self._database.execute(
                "INSERT INTO attachments VALUES (?, ?, ?, ?) ON CONFLICT (host, id) DO UPDATE"
                " SET job = excluded.job, start_unix_ns = min(start_unix_ns, excluded.start_unix_ns)",
                (
                    attachment.host,
                    attachment.attachment_ids[0],
                    start_unix_ns,
                    attachment.SerializeToString(),
                ),
            )

    def _add_window(self, window: Window) -> None:
        execute = self._database.execute
        stream = row_id(
            self._database,
            "streams",
            host=window.host,
            pid=window.process.pid,
            start_ticks=window.process.start_ticks,
            attachment_id=window.attachment_id,
        )
        identity = (stream, window.sequence)
        if execute("SELECT 1 FROM windows WHERE stream = ? AND sequence = ?", identity).fetchone():
            return
        (newest,) = execute("SELECT max(position) FROM windows WHERE stream = ?", (stream,)).fetchone()
        position = 0 if newest is None else newest + 1
        bare = Window()
        bare.CopyFrom(window)
        bare.ClearField("stack_table")
        marks = len(window.traced.capture_series), len(window.dump_series)
        columns = blocks.pack(blocks.Stored(bare, self._stacks.store(window.stack_table)))
        execute(
            "INSERT INTO windows VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (stream, position, window.sequence, end_unix_ns(window), *marks, *columns),
        )
        level = 1
        while (position + 1) % FAN_OUT**level == 0:
            self._add_rollup(Block(stream, level, position + 1 - FAN_OUT**level))
            level += 1

    def _add_rollup(self, block: Block) -> None:
        with contextlib.suppress(LimitError):  # readers then take its parts
            if total := blocks.worthwhile_roll_up(self._database, block):
                self._database.execute(
                    "INSERT INTO rollups VALUES (?, ?, ?, ?, ?)", (*block, *blocks.pack(total))
                )

    def close(self, tidy: bool) -> None:
        """Leaving WAL mode makes it one file, which opens on read-only media. That needs readers gone."""
        deadline = time.monotonic() + _READER_PATIENCE_S
        while tidy:
            try:
                self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                self._database.execute("PRAGMA journal_mode = MEMORY").fetchall()
                break
            except sqlite3.Error as error:
                tidy = "locked" in str(error) and time.monotonic() < deadline
                time.sleep(0.02)
        self._database.close()
