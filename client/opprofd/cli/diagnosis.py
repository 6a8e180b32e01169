"""The two ways of `opprofd diagnose`. Each prints its verdict and returns the outcome."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opprofd.analysis.report import Report
from opprofd.cli.options import Reporting
from opprofd.cli.output import note, print_json
from opprofd.common.settings import parse_ranks
from opprofd.common.units import MS, SECOND, format_ms
from opprofd.protos.v1.inspect_pb2 import JobDump

if TYPE_CHECKING:
    from opprofd.client import Client


def diagnose_job(
    client: "Client", pids: Sequence[int], flags: Mapping[str, Any], reporting: Reporting
) -> str:
    from opprofd.analysis.recording import RecordingWriter
    from opprofd.cli.live.displays import Display
    from opprofd.cli.live.interruptions import Interruptions
    from opprofd.cli.live.profiling import attach_or_join, read_flags
    from opprofd.cli.live.session import Session
    from opprofd.client import Fleet

    settings = read_flags(flags, reporting).settings
    with Interruptions().from_signals() as interruptions:
        attachment_id, joined = attach_or_join(client, pids, settings)
        if sys.stderr.isatty():
            note(f"watching for {format_ms(settings.duration_ns / MS)}; Ctrl-C judges what was seen so far")
        recording = RecordingWriter(reporting.output, reporting.force) if reporting.output else None
        session = Session(Fleet([client]), interruptions, recording)
        try:
            error = session.follow_attachment(attachment_id, Display(), settings.duration_ns / SECOND, joined)
        finally:
            session.close()
        outcome = _show(session.report(), reporting)
    if recording:
        note(f"opprofd: {recording.problem}" if recording.problem else f"saved {recording.path}")
    if error:
        raise error
    return outcome


def diagnose_files(
    files: Sequence[str], since: str | None, until: str | None, rank: str | None, reporting: Reporting
) -> str:
    from opprofd.analysis.loading import load

    profile = load(files, since, until, parse_ranks(rank) if rank else ())
    for text in profile.notes:
        note(f"opprofd: {text}")
    return _show(profile.report, reporting, profile.dumps)


def _show(report: Report, reporting: Reporting, dumps: Sequence[JobDump] = ()) -> str:
    if reporting.json:
        print_json(report.top(reporting.top))
    else:
        from opprofd.cli.views.console import make_console
        from opprofd.cli.views.dump import print_hang
        from opprofd.cli.views.summary import print_diagnosis

        console = make_console()
        print_diagnosis(report, console)
        if dumps:
            console.print()
            print_hang(dumps[-1], console)
    return report.verdict.outcome if report.verdict else "cannot_tell"
