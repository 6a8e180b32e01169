from typing import Annotated

from opprofd.cli.options import Connection, Ranks, Reporting, SettingFlags, Since, Until
from opprofd.common.errors import UsageError
from opprofd.common.flags import Argument, Option

_DURATION = "12s"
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
        Option("--duration", "-d", metavar="TIME", help=f"How long to watch a job. Default: {_DURATION}."),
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
        from opprofd.cli.diagnosis import diagnose_files

        outcome = diagnose_files(targets, since, until, rank, reporting)
    elif len(pids) < len(targets):
        raise UsageError("give either PIDs or files", "write a file whose name is a number as ./NAME")
    elif not all(0 < pid <= _LARGEST_PID for pid in pids):
        raise UsageError(f"a PID lies between 1 and {_LARGEST_PID}", "`opprofd ps` lists the jobs")
    elif since or until:
        raise UsageError("--since and --until are for files", "for a running job, give --duration")
    else:
        with connection.client() as client:  # first, so that a private daemon starts during the imports
            from opprofd.cli.diagnosis import diagnose_job

            given = {**flags, "duration": duration or _DURATION, "rank": rank}
            outcome = diagnose_job(client, pids, given, reporting)
    raise SystemExit(_EXIT_CODES[outcome])
