from typing import Annotated

from opprofd.cli.loading import load_files, load_history, names_daemons
from opprofd.cli.options import Connection, JobName, Ranks, Reporting, SettingFlags, Since, Until
from opprofd.cli.output import note
from opprofd.common.errors import UsageError
from opprofd.common.flags import Argument, Option

_LARGEST_PID = 2**22


def diagnose(
    flags: SettingFlags,
    reporting: Reporting,
    connection: Connection,
    targets: Annotated[
        list[str] | None,
        Argument(
            metavar="[PID|FILE]...",
            help="A running job, or recordings or trace files. With --job or --address, none is needed.",
        ),
    ] = None,
    job: JobName = None,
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

    Exits with 0 for no bottleneck, 3 for a finding, 4 for a hang, and 5 if it cannot tell. Of several jobs,
    each is judged alone and the worst decides.
    """
    from opprofd.cli.live.diagnosing import show_profile, watch_daemons, watch_pids

    targets = targets or []
    pids = [int(target) for target in targets if target.isascii() and target.isdigit() and len(target) < 20]
    watching = {**flags, "duration": duration, "rank": rank}
    if not targets:
        if job is None and not names_daemons(connection):
            raise UsageError(
                "diagnose needs PID|FILE, or --job", "`opprofd ps` lists the jobs and their PIDs"
            )
        if flags:
            raise UsageError(
                "the daemons go on profiling as they were told to", "flags for profiling go with a PID"
            )
        if (since or until) and duration:
            raise UsageError(
                "--since and --until read history, and --duration watches", "give one or the other"
            )
        code = None if since or until else watch_daemons(connection, job, watching, reporting)
        if code is None:
            from opprofd.analysis.exports import Export

            # Made first, since it refuses an existing file.
            keep = reporting.output and Export(reporting.output, "recording", overwrite=reporting.force)
            profile = load_history(connection, job, since, until, rank or None)
            if keep:
                keep.write(profile)
                note(f"saved {profile.name} in {keep.path}")
            code = show_profile(profile, reporting)
    elif not pids:
        if duration or flags or reporting.output:
            raise UsageError(
                "a file takes no flags for profiling",
                "give a running job's PID, or choose a part of the file with --since and --until",
            )
        code = show_profile(load_files(targets, since, until, rank or None, job), reporting)
    elif len(pids) < len(targets):
        raise UsageError("give either PIDs or files", "write a file whose name is a number as ./NAME")
    elif not all(0 < pid <= _LARGEST_PID for pid in pids):
        raise UsageError(f"a PID lies between 1 and {_LARGEST_PID}", "`opprofd ps` lists the jobs")
    elif job is not None:
        raise UsageError("give either PIDs or --job", "--job takes the job's processes on all of its nodes")
    elif since or until:
        raise UsageError(
            "--since and --until are for files and history", "for a running job, give --duration"
        )
    else:
        code = watch_pids(connection, pids, watching, reporting)
    raise SystemExit(code)
