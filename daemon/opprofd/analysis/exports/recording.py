"""A recording of what was read: a part of the daemons' history, or of other recordings."""

import shutil
import tempfile
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from opprofd.analysis.profile import Profile
from opprofd.analysis.recording import RecordingWriter
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.protos.v1.window_pb2 import Window

_BATCH_WINDOWS = 256


def write_recording(profile: Profile, file: BinaryIO, folder: Path | None) -> None:
    """SQLite needs a file of its own, which is made in `folder` and then copied."""
    if not all(total.attachment_id for total in profile.totals):
        raise UsageError(
            "a trace file cannot be made into a recording", "to merge traces, export them as .json"
        )
    with tempfile.TemporaryDirectory(prefix=".opprofd-", dir=folder) as scratch:
        with RecordingWriter(Path(scratch, "recording"), is_latest=False) as writer:
            windows = (window for _, window in profile.windows())
            while batch := list(islice(windows, _BATCH_WINDOWS)):
                writer.add(batch)
                _check(writer)
            for _, window, events in profile.captures():
                writer.add_events(_capture_id(window, events.span()[0]), events.encode())
                _check(writer)
        with writer.path.open("rb") as written:
            shutil.copyfileobj(written, file)


def _capture_id(window: Window, start_unix_ns: int) -> str:
    """Events do not carry it, and a window may deliver several captures."""
    return min(window.traced.capture_series, key=lambda one: abs(one.start_unix_ns - start_unix_ns)).id


def _check(writer: RecordingWriter) -> None:
    """A live recording would go on with a gap."""
    if writer.failure:
        raise OpprofdError(f"cannot write the recording: {writer.failure}", "check the folder's free space")
