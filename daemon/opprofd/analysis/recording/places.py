"""Where recordings go when no path is given, which one is the latest, and how many are kept."""

import contextlib
import os
import re
import time
from pathlib import Path

from opprofd.analysis.recording import files
from opprofd.analysis.recording.schema import SUFFIX
from opprofd.common.errors import NotFoundError, UsageError
from opprofd.common.units import format_bytes, parse_size

SIZE_VARIABLE = "OPPROFD_RECORDINGS_SIZE"
_WORTH_TELLING_BYTES = 2 * 2**30


def recordings_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    base = Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"))
    return base / "opprofd" / "recordings"


def default_path(name: str) -> Path:
    """An unused path in the user's state folder. `name` may come from the job."""
    folder = recordings_folder()
    with contextlib.suppress(OSError):  # the writer will say what is wrong
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    words = re.sub(r"[^A-Za-z0-9_]+", "-", Path(name).name.removesuffix(".py"))[:40].strip("-") or "job"
    # Our PID keeps apart the runs that start in the same second.
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{words}-{os.getpid()}"
    while os.path.lexists(folder / f"{stem}{SUFFIX}"):
        stem += "+"
    return folder / f"{stem}{SUFFIX}"


def default_recordings() -> list[Path]:
    """Those that still bear the name which `default_path` gave them, oldest first."""
    return sorted(recordings_folder().glob(f"{'[0-9]' * 8}-{'[0-9]' * 6}-*{SUFFIX}"))


def remember(path: Path) -> None:
    """Makes `path` the latest recording, wherever it lies. Failing to is no reason to stop."""
    folder = recordings_folder()
    fresh = folder / f".latest-{os.getpid()}"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        fresh.symlink_to(path)
        fresh.replace(folder / "latest")


def latest() -> Path:
    """The recording that was last begun or closed, or if that has gone, the newest in the state folder."""
    folder = recordings_folder()
    if os.path.exists(folder / "latest"):
        return (folder / "latest").resolve()
    newest = max(filter(Path.is_file, folder.glob(f"*{SUFFIX}")), key=os.path.getmtime, default=None)
    if newest is None:
        raise NotFoundError(
            f"there is no recording in {folder}", "name a file, or make one with `opprofd attach PID`"
        )
    return newest


def tidy_recordings() -> str | None:
    """Deletes old unnamed recordings, but only if the user has set a size. Returns what the user must be told."""
    folder = recordings_folder()
    sizes = {path: files.size_on_disk(path) for path in default_recordings()}
    total = sum(sizes.values())
    if not (limit := os.environ.get(SIZE_VARIABLE)):
        if total <= _WORTH_TELLING_BYTES:
            return None
        return (
            f"earlier recordings take {format_bytes(total)} in {folder}; "
            f"delete some, or set {SIZE_VARIABLE}=2GB to have the oldest deleted"
        )
    try:
        excess = total - parse_size(limit, SIZE_VARIABLE)
    except UsageError as error:
        return f"no recording was deleted: {error}"
    deleted: list[Path] = []
    for path, size in list(sizes.items())[:-1]:
        if excess > 0 and not files.log_of(path).exists():  # with a log it may still be written
            with contextlib.suppress(OSError):
                files.remove(path)
                deleted.append(path)
                excess -= size
    if not deleted:
        return None
    return f"deleted {len(deleted)} old recording(s), up to {deleted[-1]}, as {SIZE_VARIABLE} is {limit}"
