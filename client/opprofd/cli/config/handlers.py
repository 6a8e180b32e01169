"""`on_trace_ready`: a file for each traced window, written by the client and named as Paddle names them."""

import os
import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from opprofd.analysis.recording import RecordingWriter
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.common.settings_files import convert, refusal
from opprofd.common.units import SECOND
from opprofd.protos.v1.traced_pb2 import Capture
from opprofd.protos.v1.window_pb2 import Window

CHROME_SUFFIX = ".paddle_trace.json"


def file_name(value: Any, place: str) -> str:
    name: str = convert(value, place, str)
    if not name.strip() or re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        raise refusal(
            place, "expected text with no control characters", "in JSON a backslash is written \\\\"
        )
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        raise refusal(place, "this locale cannot spell the name", "set LC_ALL=C.UTF-8") from None
    return name


def output_path(value: Any, place: str) -> Path:
    """Relative to the working folder, as in Paddle and on the command line."""
    return Path(os.path.expanduser(file_name(value, place)))


@dataclass(frozen=True)
class WindowFiles:
    suffix: str
    folder: Path
    worker_name: str
    place: str

    def check_folder(self) -> None:
        """It is made only when the first window comes, but a refusal is due before the job is touched."""
        folder = self.folder.absolute()
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(
                f"{self.place}: {nearest} is not a folder that you can write in", "name another dir_name"
            )

    def write(self, window: Window, capture: Capture, events: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self._free_path(window, capture)
        if self.suffix == CHROME_SUFFIX:
            _write_chrome(path, events)
        else:
            _write_recording(path, window, capture, events)

    def _free_path(self, window: Window, capture: Capture) -> Path:
        process = window.process
        host = re.sub(r"[^\w.-]", "_", window.host, flags=re.ASCII)[:64]  # a remote daemon chose it
        worker = self.worker_name or f"host_{host}pid_{process.pid}"
        if self.worker_name and process.world_size > 1:  # one config serves all ranks
            worker += f"_rank{process.rank}"
        began = datetime.fromtimestamp(capture.start_unix_ns / SECOND)
        while os.path.lexists(
            path := self.folder / f"{worker}_time_{began:%Y_%m_%d_%H_%M_%S_%f}{self.suffix}"
        ):
            began += timedelta(microseconds=1)
        return path


def _write_chrome(path: Path, events: bytes) -> None:
    from opprofd.analysis.exports.chrome import write_capture  # which needs numpy
    from opprofd.analysis.traces import EventList

    decoded, file = EventList.decode(events), path.open("xb")
    try:
        with file:
            write_capture(decoded, file)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _write_recording(path: Path, window: Window, capture: Capture, events: bytes) -> None:
    from opprofd.analysis.traces import EventList, summarize  # which need numpy

    # `window` may hold several captures, and the file is for one.
    alone = summarize(EventList.decode(events))
    alone.host, alone.attachment_id = window.host, window.attachment_id
    alone.process.CopyFrom(window.process)
    alone.traced.ClearField("capture_series")
    alone.traced.capture_series.append(capture)
    with RecordingWriter(path, is_latest=False) as recording:
        recording.add_events(capture.id, events)
        recording.add([alone])
    if recording.lost:
        raise OpprofdError(f"cannot write {path}: {recording.failure}")
