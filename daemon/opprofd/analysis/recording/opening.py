"""Opening a file that may be anybody's, and saying what is wrong with it."""

import contextlib
import os
import shutil
import sqlite3
import struct
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from opprofd.analysis.recording import files, schema
from opprofd.common.errors import LimitError, OpprofdError
from opprofd.common.units import format_bytes

# SQLite's file header: magic, page size, write version, page count, user version, application id.
_HEADER = struct.Struct(">16sHB9xI28xI4xI")
_WAL_WRITE_VERSION = 2
_DAMAGE = (sqlite3.Error, zlib.error, DecodeError, LookupError, TypeError, ValueError, ArithmeticError)
_COPY_AGAIN = "copy it again, together with its -wal file if it has one"


def is_sqlite(path: Path) -> bool:
    # Closing any descriptor of a file drops the process's locks on it, so one in use is not opened.
    if files.log_of(path.resolve()).exists():
        return True
    with path.open("rb") as file:
        start = file.read(len(schema.SQLITE_MAGIC))
    return bool(start) and schema.SQLITE_MAGIC.startswith(start)


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns whatever a damaged file provokes into an error that names the file."""
    try:
        yield
    except LimitError as error:
        raise LimitError(f"{name}: {error.cause}", error.remedy or "ask for less with --since") from None
    except _DAMAGE as error:
        raise OpprofdError(f"{name} is damaged or truncated: {error}", _COPY_AGAIN) from None


def open_read_only(path: Path, cleanup: contextlib.ExitStack) -> sqlite3.Connection:
    size = path.stat().st_size
    if size > schema.MAX_FILE_BYTES:
        raise LimitError(
            f"it has {format_bytes(size)}, over the limit of {format_bytes(schema.MAX_FILE_BYTES)}",
            "opprofd writes no recording that large: check that this is the right file",
        )
    real = path.resolve()
    if not files.log_of(real).exists():
        # Without its log nobody is writing it, and SQLite would make side files only to read it.
        return _connect(real, path, cleanup, immutable=_check_header(path, size) == _WAL_WRITE_VERSION)
    try:
        return _connect(real, path, cleanup)
    except sqlite3.OperationalError:
        # Reading a log needs an index file beside it, which cannot be made in a read-only folder.
        copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="opprofd-"))) / "copy"
        with contextlib.suppress(FileNotFoundError):  # the writer has just closed
            shutil.copyfile(files.log_of(real), files.log_of(copy))
        shutil.copyfile(real, copy)
        return _connect(copy, path, cleanup)


def _check_header(path: Path, size: int) -> int:
    """Returns the write version."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise OpprofdError(f"{path} is truncated: it has only {size} bytes", _COPY_AGAIN)
    _, page_bytes, write_version, pages, version, application_id = _HEADER.unpack(header)
    _check_identity(path, application_id, version)
    if size < pages * page_bytes:
        raise OpprofdError(
            f"{path} is truncated: it has {size:,} of {pages * page_bytes:,} bytes", _COPY_AGAIN
        )
    return int(write_version)


def _check_identity(path: Path, application_id: int, version: int) -> None:
    if application_id != schema.APPLICATION_ID:
        raise OpprofdError(
            f"{path} is an SQLite database, but not an opprofd recording",
            f"give a {schema.SUFFIX} file, or a trace from the PyTorch or Paddle profiler",
        )
    if version > schema.VERSION:
        raise OpprofdError(
            f"{path} is from a newer opprofd: its format is {version}, and ours is {schema.VERSION}",
            "upgrade opprofd",
        )


def _connect(
    file: Path, name: Path, cleanup: contextlib.ExitStack, immutable: bool = False
) -> sqlite3.Connection:
    uri = f"{file.as_uri()}?mode=ro&immutable={immutable:d}"
    database = sqlite3.connect(os.fsencode(uri), uri=True, check_same_thread=False)
    cleanup.callback(database.close)
    database.executescript("PRAGMA trusted_schema = OFF; PRAGMA cell_size_check = ON; PRAGMA query_only = ON")
    identity = (database.execute(f"PRAGMA {key}").fetchone()[0] for key in ("application_id", "user_version"))
    _check_identity(name, *identity)
    for table in schema.TABLES:
        _check_table(database, table)
    return database


def has_table(database: sqlite3.Connection, table: str) -> bool:
    """For a table that earlier releases did not write."""
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ? COLLATE NOCASE", (table,)).fetchone():
        return False
    _check_table(database, table)
    return True


def _check_table(database: sqlite3.Connection, table: str) -> None:
    """A view, a virtual table or a computed column in a table's place could run for ever."""
    found = database.execute(
        "SELECT sql FROM sqlite_master WHERE name = ? COLLATE NOCASE", (table,)
    ).fetchall()
    is_plain = len(found) == 1 and str(found[0][0]).startswith(f"CREATE TABLE {table} ")
    if not is_plain or any(hidden for *_, hidden in database.execute(f"PRAGMA table_xinfo({table})")):
        raise sqlite3.DatabaseError(f"its table {table} is missing or altered")
