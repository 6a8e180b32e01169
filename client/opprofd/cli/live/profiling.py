"""What the commands that profile share: from flags to settings, and from a PID to the summary."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from opprofd.analysis.recording.files import check_free
from opprofd.cli.live.displays import Display
from opprofd.cli.live.session import Interruptions, Request, Session
from opprofd.cli.options import Reporting
from opprofd.cli.output import warn
from opprofd.client import Client, Fleet
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.common.settings import make_settings
from opprofd.protos.v1.service_pb2 import Settings


def read_flags(flags: Mapping[str, Any], reporting: Reporting, config_file: Path | None = None) -> Request:
    """Whatever is wrong with them is refused here, before the job is touched."""
    base, on_trace_ready = None, None
    if config_file is not None:
        from opprofd.cli.config import load_config

        config = load_config(config_file)
        base, on_trace_ready = config.settings, config.on_trace_ready
        reporting = dataclasses.replace(reporting, output=reporting.output or config.output)
    settings = make_settings(base, **flags)
    if path := reporting.output:
        check_free(path, reporting.force)
        if not os.access(folder := path.absolute().parent, os.W_OK | os.X_OK):
            raise UsageError(f"cannot write in {folder}", "check that the folder exists and is yours")
    return Request(settings, reporting, on_trace_ready)


def profile_job(
    client: Client,
    pids: Sequence[int],
    request: Request,
    interruptions: Interruptions,
    display: AbstractContextManager[Display],
    wait_for_python: bool = False,
    always_record: bool = True,
) -> Session:
    """Attaches and follows until the end."""
    attachment_id, joined = _attach_or_join(client, pids, request.settings, wait_for_python)
    name = f"pid-{pids[0]}" if always_record else None
    with Session(Fleet([client]), interruptions, request, name) as session, display as shown:
        session.follow_attachment(attachment_id, shown, joined)
    return session


def _attach_or_join(
    client: Client, pids: Sequence[int], settings: Settings, wait_for_python: bool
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
                warn(f"joining attachment {attachment.id}, which has this job already and will go on")
                return attachment.id, True
        raise
