from pathlib import Path
from typing import Annotated

from opprofd.cli.loading import load_profile
from opprofd.cli.options import Connection, Force, JobName, Ranks, Since, Top, Unit, Until
from opprofd.common.flags import Argument, Option


def export(
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="The file to write, or - for stdout.")
    ],
    files: Annotated[
        list[str] | None,
        Argument(
            metavar="[FILE]...",
            help="Recordings or trace files, labelled if you like: trainer0=a,trainer1=b. "
            "Default: the latest recording.",
        ),
    ] = None,
    format_: Annotated[
        str | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="html, chrome, pprof, speedscope, folded, csv, kvp or recording. Default: from the suffix of OUT.",
        ),
    ] = None,
    weight: Annotated[
        str | None,
        Option(
            metavar="KIND",
            help="The time in a flame graph: wall (default) or cpu if sampled, operator or gpu if traced.",
        ),
    ] = None,
    view: Annotated[
        str | None,
        Option(
            "--view", metavar="VIEW", help="For csv: a view of `report`, or launches. Default: operators."
        ),
    ] = None,
    columns: Annotated[str | None, Option(metavar="A,B", help="For csv and kvp: only these columns.")] = None,
    sort: Annotated[str | None, Option(metavar="KEY", help="For csv: a sort key of `report`.")] = None,
    unit: Unit = None,
    top: Top = None,
    job: JobName = None,
    since: Since = None,
    until: Until = None,
    rank: Ranks = None,
    force: Force = False,
    *,
    connection: Connection,
) -> None:
    """Write an HTML report, a timeline, a flame graph, a table or a recording.

    It reads files, or with --address or --job the daemons' history.
    """
    from opprofd.analysis.exports import Export
    from opprofd.cli.output import note
    from opprofd.common.errors import UsageError

    names = None if columns is None else [name.strip() for name in columns.split(",")]
    request = Export(
        output,
        format_,
        weight=weight,
        view=view,
        columns=names,
        sort=sort,
        unit=unit,
        top=top,
        overwrite=force,
    )
    inputs = [
        Path(part.partition("=")[2] or part) for file in files or () for part in (file, *file.split(","))
    ]
    if output.exists() and any(path.exists() and path.samefile(output) for path in inputs):
        raise UsageError(f"{output} is one of the files to export", "give the export another name")
    profile = load_profile(files, connection, job, since, until, rank or None)
    request.write(profile)
    where = "stdout" if str(output) == "-" else output
    note("; ".join([f"wrote {where} ({request.format}) from {profile.name}", *request.notes]))
