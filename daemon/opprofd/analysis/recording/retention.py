"""The recordings that were saved unasked. None is deleted unless the user has set a size for them."""

import contextlib
import os
from pathlib import Path

from opprofd.analysis.recording import files, places
from opprofd.common.errors import UsageError
from opprofd.common.units import format_bytes, parse_size

SIZE_VARIABLE = "OPPROFD_RECORDINGS_SIZE"
_WORTH_TELLING_BYTES = 2 * 2**30


def tidy_recordings() -> str | None:
    """Returns what the user must be told, if anything."""
    folder = places.recordings_folder()
    sizes = {path: files.size_on_disk(path) for path in places.default_recordings()}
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
