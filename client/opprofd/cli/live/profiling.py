"""What `attach`, `run` and `demo` share: from flags to settings, and from a PID to the summary."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opprofd.analysis.recording import RecordingWriter, default_path, tidy_recordings
from opprofd.analysis.recording.files import check_free
from opprofd.cli.live.displays import Display
from opprofd.cli.live.interruptions import Interruptions
from opprofd.cli.live.session import Session, TraceHandler
from opprofd.cli.options import Reporting
from opprofd.cli.output import note
from opprofd.client import Client, Fleet
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.common.settings import make_settings
from opprofd.common.units import SECOND
from opprofd.protos.v1.service_pb2 import Settings


@dataclass(frozen=True)
class Request:
    settings: Settings
    reporting: Reporting
    on_trace_ready: TraceHandler | None = None


def read_flags(flags: Mapping[str, Any], reporting: Reporting, config_file: Path | None = None) -> Request:
    """Whatever is wrong with them is refused here, before the job is touched."""
    base, on_trace_ready = None, None
    if config_file is not None:
        from opprofd.cli.config import load_config

        config = load_config(config_file)
        base, on_trace_ready = config.settings, config.on_trace_ready
        reporting = dataclasses.replace(reporting, output=reporting.output or config.output)
    settings = make_settings(base, **flags)
    check_output(reporting.output, reporting.force)
    return Request(settings, reporting, on_trace_ready)


def check_output(path: Path | None, overwrite: bool) -> None:
    """Before the job is touched or started."""
    if path is not None:
        check_free(path, overwrite)
        if not os.access(path.absolute().parent, os.W_OK | os.X_OK):
            raise UsageError(
                f"cannot write in {path.absolute().parent}", "check that the folder exists and is yours"
            )


def profile_job(
    client: Client,
    pids: Sequence[int],
    request: Request,
    interruptions: Interruptions,
    display: Callable[[], AbstractContextManager[Display]],
    wait_for_python: bool = False,
) -> tuple[Session, OpprofdError | None]:
    """Attaches and records until the end. The error, if the daemon failed midway, is to be raised after the summary."""
    settings = request.settings
    attachment_id, joined = attach_or_join(client, pids, settings, wait_for_python)
    recording = _open_recording(request.reporting, f"pid-{pids[0]}")
    session = Session(Fleet([client]), interruptions, recording, request.on_trace_ready)
    try:
        with display() as shown:
            return session, session.follow_attachment(
                attachment_id, shown, settings.duration_ns / SECOND or None, joined
            )
    finally:
        session.close()


def attach_or_join(
    client: Client, pids: Sequence[int], settings: Settings, wait_for_python: bool = False
) -> tuple[str, bool]:
    """The attachment's id, and whether it is one that the daemon had already."""
    try:
        return client.attach(pids, settings, wait_for_python=wait_for_python, needs_subscriber=True).id, False
    except OpprofdError as error:
        asks_for_more = any(field.name != "duration_ns" for field, _ in settings.ListFields())
        if type(error) is not OpprofdError or client.daemon or asks_for_more:
            raise
        for attachment in client.attachments():
            held = {*attachment.pids, *(process.pid for process in attachment.processes)}
            if held >= set(pids) and not attachment.settings.HasField("every_ns"):
                note(
                    f"opprofd: joining attachment {attachment.id}, which has this job already and will go on"
                )
                return attachment.id, True
        raise


def _open_recording(reporting: Reporting, name: str) -> RecordingWriter | None:
    if reporting.output is not None:
        return RecordingWriter(reporting.output, reporting.force)
    if news := tidy_recordings():
        note(f"opprofd: {news}")
    try:
        return RecordingWriter(default_path(name), spares_disk=True)
    except OpprofdError as error:  # a read-only home, as in many containers
        note(f"opprofd: this run is not saved: {error}")
        return None
