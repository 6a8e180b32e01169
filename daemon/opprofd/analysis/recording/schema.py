"""The tables of a recording, and its limits.

Windows and all that they refer to are only ever added, so a reader needs no lock that would hold the writer up.
Tables, columns and proto fields may be added under the same VERSION; it rises only when older readers would
misread a file.
"""

from typing import NamedTuple

SUFFIX = ".opprof"
SQLITE_MAGIC = b"SQLite format 3\0"
APPLICATION_ID = int.from_bytes(b"OPPF", "big")
VERSION = 1
PAGE_BYTES = 4096

FAN_OUT = 8
"""A roll-up is the merge of this many blocks of the level below."""

MAX_FILE_BYTES = 64 * 2**30
MAX_WINDOW_BYTES = 64 * 2**20
"""Of one window or roll-up, decompressed."""
MAX_WINDOW_FRAMES = 20_000_000
"""Summed over its stacks."""
MAX_EVENTS_BYTES = 512 * 2**20
"""Of one traced window's stored events."""
EVENTS_TOO_LARGE = f"a traced window is over the limit of {MAX_EVENTS_BYTES >> 20} MiB", "trace fewer steps"

TABLES = ("strings", "frames", "stacks", "streams", "windows", "rollups", "events", "counters")
"""Those that every release has written."""

CREATE = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE strings (id INTEGER PRIMARY KEY, text TEXT NOT NULL UNIQUE);
CREATE TABLE frames (
    id INTEGER PRIMARY KEY, function INTEGER NOT NULL, file INTEGER NOT NULL, line INTEGER NOT NULL,
    UNIQUE (function, file, line));
CREATE TABLE stacks (id INTEGER PRIMARY KEY, crc32 INTEGER NOT NULL, frames BLOB NOT NULL);
CREATE INDEX stacks_by_crc32 ON stacks (crc32);
CREATE TABLE streams (
    id INTEGER PRIMARY KEY, host TEXT NOT NULL, pid INTEGER NOT NULL, start_ticks INTEGER NOT NULL,
    attachment_id TEXT NOT NULL, UNIQUE (host, pid, start_ticks, attachment_id));
CREATE TABLE windows (
    stream INTEGER NOT NULL, position INTEGER NOT NULL, sequence INTEGER NOT NULL,
    end_unix_ns INTEGER NOT NULL, captures INTEGER NOT NULL, dumps INTEGER NOT NULL,
    stacks BLOB NOT NULL, data BLOB NOT NULL, UNIQUE (stream, position), UNIQUE (stream, sequence));
CREATE INDEX windows_by_end ON windows (end_unix_ns, stream, position, sequence);
CREATE INDEX windows_with_captures ON windows (stream, position) WHERE captures > 0;
CREATE INDEX windows_with_dumps ON windows (stream, position) WHERE dumps > 0;
CREATE TABLE rollups (
    stream INTEGER NOT NULL, level INTEGER NOT NULL, position INTEGER NOT NULL,
    stacks BLOB NOT NULL, data BLOB NOT NULL, UNIQUE (stream, level, position));
CREATE TABLE events (capture_id TEXT NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE counters (name TEXT NOT NULL UNIQUE, value INTEGER NOT NULL);
CREATE TABLE attachments (
    host TEXT NOT NULL, id TEXT NOT NULL, start_unix_ns INTEGER NOT NULL, job BLOB NOT NULL, UNIQUE (host, id));
"""

LOST_WINDOWS = "lost_windows"
LOST_CAPTURES = "lost_captures"


class Block(NamedTuple):
    """FAN_OUT ** level windows of one stream, from `position` on. At level 0 it is one window as it came.

    A stream is one process in one attachment, and positions count its windows from 0 as they were stored.
    """

    stream: int
    level: int
    position: int

    @property
    def size(self) -> int:
        return int(FAN_OUT**self.level)

    def children(self) -> list["Block"]:
        step = self.size // FAN_OUT
        return [Block(self.stream, self.level - 1, self.position + n * step) for n in range(FAN_OUT)]
