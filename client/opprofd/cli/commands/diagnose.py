import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from opprofd.cli.loading import load_files
from opprofd.cli.options import Connection, Ranks, Reporting, SettingFlags, Since, Until
from opprofd.cli.output import note, print_json
from opprofd.common.errors import UsageError
from opprofd.common.flags import Argument, Option
from opprofd.common.units import MS, format_ms

if TYPE_CHECKING:
    from opprofd.analysis.report import Report
    from opprofd.protos.v1.inspect_pb2 import JobDump

_LARGEST_PID = 2**22
_EXIT_CODES = {"no_bottleneck": 0, "finding": 3, "hung": 4, "cannot_tell": 5}


def diagnose(
    targets: Annotated[
        list[str], Argument(metavar="PID|FILE...", help="A running job, or recordings or trace files.")
    ],
    flags: SettingFlags,
    reporting: Reporting,
    connection: Connection,
    duration: Annotated[
        str | None,
        Option(
            "--duration",
            "-d",
            metavar="TIME",
            help="How long to watch a job. Default: until it is sure.",
        ),
    ] = None,
    rank: Ranks = None,
    since: Since = None,
    until: Until = None,
) -> None:
    """Say why a job is slow or stuck, and which line to change.

    Exits with 0 for no bottleneck, 3 for a finding, 4 for a hang, and 5 if it cannot tell.
    """
    pids = [int(target) for target in targets if target.isascii() and target.isdigit() and len(target) < 20]
    if not pids:
        if duration or flags or reporting.output:
            raise UsageError(
                "a file takes no flags for profiling",
                "give a running job's PID, or choose a part of the file with --since and --until",
            )
        profile = load_files(targets, since, until, rank or None)
        code = _show(profile.report, reporting, profile.dumps)
    elif len(pids) < len(targets):
        raise UsageError("give either PIDs or files", "write a file whose name is a number as ./NAME")
    elif not all(0 < pid <= _LARGEST_PID for pid in pids):
        raise UsageError(f"a PID lies between 1 and {_LARGEST_PID}", "`opprofd ps` lists the jobs")
    elif since or until:
        raise UsageError("--since and --until are for files", "for a running job, give --duration")
    else:
        code = _watch(connection, pids, {**flags, "duration": duration, "rank": rank}, reporting)
    raise SystemExit(code)


def _watch(connection: Connection, pids: Sequence[int], flags: dict[str, Any], reporting: Reporting) -> int:
    with connection.client() as client:  # first, so that a private daemon starts during the imports
        from opprofd.analysis.findings.patience import LONGEST_NS
        from opprofd.cli.live.displays import Display
        from opprofd.cli.live.profiling import profile_job, read_flags
        from opprofd.cli.live.session import Interruptions
        from opprofd.cli.live.until_sure import UntilSure

        @contextmanager
        def watching() -> Iterator[Display]:
            if sys.stderr.isatty():
                limit = "at most " * until_sure + format_ms(request.settings.duration_ns / MS)
                note(f"watching for {limit}; Ctrl-C judges what was seen so far")
            yield UntilSure() if until_sure else Display()

        request, until_sure = read_flags(flags, reporting), not flags["duration"]
        if until_sure:
            request.settings.duration_ns = LONGEST_NS
        with Interruptions().from_signals() as interruptions:
            session = profile_job(client, pids, request, interruptions, watching(), always_record=False)
            code = _show(session.report(), reporting)
    session.note_recording()
    if session.error:
        raise session.error
    return code


def _show(report: "Report", reporting: Reporting, dumps: "Sequence[JobDump]" = ()) -> int:
    """Returns the exit code."""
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
    return _EXIT_CODES[report.verdict.outcome if report.verdict else "cannot_tell"]
