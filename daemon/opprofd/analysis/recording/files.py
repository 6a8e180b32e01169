"""Making and removing the files of a recording, which are three while it is written."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

from opprofd.analysis.recording.schema import CREATE
from opprofd.common.errors import LimitError, UsageError
from opprofd.common.units import format_bytes

PRIVATE = 0o600
_SPARE_SHARE = 0.05
_SPARE_BYTES = 5 * 2**30


def log_of(path: Path) -> Path:
    return Path(f"{path}-wal")


def side_files(path: Path) -> list[Path]:
    return [log_of(path), Path(f"{path}-shm"), Path(f"{path}-journal")]


def remove(path: Path) -> None:
    for file in (path, *side_files(path)):
        file.unlink(missing_ok=True)


def size_of(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0


def size_on_disk(path: Path) -> int:
    return sum(map(size_of, (path, *side_files(path))))


def require_spare_room(path: Path) -> None:
    """The job's checkpoints may go to the same disk, and matter more."""
    disk = shutil.disk_usage(path.parent)
    if disk.free < min(disk.total * _SPARE_SHARE, _SPARE_BYTES):
        raise LimitError(f"the disk's last {format_bytes(disk.free)} are left to the job")


def check_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file", "give the recording a file name, like run.opprof")
    if os.path.lexists(path) and not overwrite:
        raise UsageError(f"{path} already exists", "choose another name, or add --overwrite")


def create(path: Path, overwrite: bool) -> None:
    """Puts an empty recording at `path` in one step, so that a kill leaves no half-made one there."""
    descriptor, name = tempfile.mkstemp(prefix=".opprofd-", dir=path.parent)
    os.close(descriptor)
    try:
        with contextlib.closing(sqlite3.connect(name)) as database:
            database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {CREATE}")
            database.execute("PRAGMA journal_mode = WAL")
        check_free(path, overwrite)
        if not overwrite:  # another writer may be just as far
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, PRIVATE))
        for stale in side_files(path):  # or SQLite would replay an older recording's log into ours
            stale.unlink(missing_ok=True)
        os.replace(name, path)
    finally:
        remove(Path(name))
