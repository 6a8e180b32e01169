"""The work of `diagnose`. Each function prints the diagnosis, and returns the exit code."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from opprofd.cli.options import Connection, Reporting
from opprofd.cli.output import note, print_json
from opprofd.common.errors import NotFoundError, OpprofdError
from opprofd.common.units import MS, SECOND, format_ms

if TYPE_CHECKING:
    from opprofd.analysis.profile import Profile
    from opprofd.analysis.report import Report
    from opprofd.analysis.window.jobs import JobKey
    from opprofd.cli.live.displays import Display
    from opprofd.cli.live.session import Request, Session
    from opprofd.client import Fleet
    from opprofd.protos.v1.inspect_pb2 import JobDump

_EXIT_CODES = {"hung": 4, "finding": 3, "cannot_tell": 5, "no_bottleneck": 0}
"""The worst first."""
_RECENT_NS = 20 * SECOND
"""Of what the daemons have already. Under a duty cycle, watching alone might see nothing."""
_RECENT_OF_HANG_NS = 150 * SECOND
"""Some hangs take minutes to tell from a long step."""


def show_profile(profile: "Profile", reporting: Reporting) -> int:
    return _show(lambda: profile.report, lambda: profile.reports, reporting, profile.dumps)


def watch_pids(
    connection: Connection, pids: Sequence[int], flags: Mapping[str, Any], reporting: Reporting
) -> int:
    with connection.client() as client:  # first, so that a private daemon starts during the imports
        from opprofd.cli.live.profiling import profile_job
        from opprofd.cli.live.session import Interruptions

        request = _request(flags, reporting)
        with Interruptions().from_signals() as interruptions:
            display = _watching(request, until_sure=not flags["duration"])
            session = profile_job(client, pids, request, interruptions, display, always_record=False)
            return _conclude(session, reporting)


def watch_daemons(
    connection: Connection, name: str | None, flags: Mapping[str, Any], reporting: Reporting
) -> int | None:
    """One job on all of its nodes, or every job. It does nothing, and returns None, if the job has ended."""
    from opprofd.cli.live.session import Interruptions, Session
    from opprofd.protos.v1.verdict_pb2 import OUTCOME_HUNG

    request, until_sure = _request(flags, reporting), not flags["duration"]
    with connection.fleet(name) as fleet:
        job = None if name is None else fleet.job(name)
        joined = job.running_attachment_ids if job else _all_attachments(fleet)
        if job and not joined:
            note(f"job {job.id} is no longer being profiled, so this is from its history")
            return None
        is_hung = job and any(part.verdict.outcome == OUTCOME_HUNG for part in job.parts.values())
        recent_ns = (_RECENT_OF_HANG_NS if is_hung else _RECENT_NS) * until_sure
        with Interruptions().from_signals() as interruptions:
            with (
                Session(fleet, interruptions, request) as session,
                _watching(request, until_sure, joined) as display,
            ):
                session.follow_all(display, (), job, recent_ns, request.settings.ranks)
            return _conclude(session, reporting)


def _all_attachments(fleet: "Fleet") -> list[str]:
    answers = list(fleet.each(lambda node: node.client.attachments()).values())
    ids = [attachment.id for answer in answers if isinstance(answer, list) for attachment in answer]
    for error in answers if not ids else ():
        if isinstance(error, OpprofdError):  # the job may be there
            raise error
    if not ids:
        remedy = "give a PID, or for an ended job --job or --since; see `opprofd jobs`"
        raise NotFoundError("the daemons are profiling no job", remedy)
    return ids


def _request(flags: Mapping[str, Any], reporting: Reporting) -> "Request":
    from opprofd.analysis.findings.patience import LONGEST_NS
    from opprofd.cli.live.profiling import read_flags

    request = read_flags(flags, reporting)
    if not flags["duration"]:
        request.settings.duration_ns = LONGEST_NS
    return request


@contextmanager
def _watching(request: "Request", until_sure: bool, joined: Sequence[str] = ()) -> Iterator["Display"]:
    from opprofd.cli.live.displays import Display
    from opprofd.cli.live.until_sure import UntilSure

    if sys.stderr.isatty():
        limit = "at most " * until_sure + format_ms(request.settings.duration_ns / MS)
        note(f"watching for {limit}; Ctrl-C judges what was seen so far")
    yield UntilSure(joined) if until_sure else Display()


def _conclude(session: "Session", reporting: Reporting) -> int:
    code = _show(session.report, session.reports, reporting)
    session.note_recording()
    if session.error:
        raise session.error
    return code


def _show(
    whole: Callable[[], "Report"],
    of_each_job: Callable[[], Mapping["JobKey", "Report"]],
    reporting: Reporting,
    dumps: Sequence["JobDump"] = (),
) -> int:
    if reporting.json:
        reports = [whole()]
        print_json(reports[0].top(reporting.top))
    else:
        from opprofd.cli.views.console import make_console
        from opprofd.cli.views.dump import dumps_of, print_hang
        from opprofd.cli.views.summary import each_job, print_diagnosis

        console, reports = make_console(), []
        for report in each_job(of_each_job(), console):
            print_diagnosis(report, console)
            reports.append(report)
            for dump in dumps_of(report, dumps)[-1:]:
                console.print()
                print_hang(dump, console)
    outcomes = {report.verdict.outcome if report.verdict else "cannot_tell" for report in reports}
    return next(code for outcome, code in _EXIT_CODES.items() if outcome in outcomes)
