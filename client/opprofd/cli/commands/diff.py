from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from opprofd.cli import options
from opprofd.cli.loading import load_files, load_history, names_daemons
from opprofd.common.errors import UsageError
from opprofd.common.flags import Argument, Option

if TYPE_CHECKING:
    from opprofd.analysis.profile import Profile

_REGRESSED = 3
_NOT_JUDGED = 5

_Job = Annotated[str | None, Option(metavar="ID", help="As --job, for A or B alone.")]
_Since = Annotated[str | None, Option(metavar="TIME", help="As --since, for A or B alone.")]
_Until = Annotated[str | None, Option(metavar="TIME", help="As --until, for A or B alone.")]
_Rank = Annotated[str | None, Option(metavar="0,3", help="As --rank, for A or B alone.")]


def diff(
    a: Annotated[
        str | None,
        Argument(
            metavar="[A]",
            help="Before: a recording, a trace file or a folder of them. Default: the daemons' history.",
        ),
    ] = None,
    b: Annotated[
        str | None,
        Argument(
            metavar="[B]", help="After. Default: A again, for another range or rank, or the daemons' history."
        ),
    ] = None,
    fail_above: Annotated[
        str | None, Option(metavar="10%", help="Exit with 3 if B is slower by more than this, beyond noise.")
    ] = None,
    require_judged: Annotated[
        bool,
        Option("--require-judged", help="Exit with 5 if --fail-above can be neither shown nor ruled out."),
    ] = False,
    job: options.JobName = None,
    since: options.Since = None,
    until: options.Until = None,
    rank: options.Ranks = None,
    job_a: _Job = None,
    since_a: _Since = None,
    until_a: _Until = None,
    rank_a: _Rank = None,
    job_b: _Job = None,
    since_b: _Since = None,
    until_b: _Until = None,
    rank_b: _Rank = None,
    top: options.Top = None,
    unit: options.Unit = None,
    json: options.Json = False,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write a page of both, with a differential flame graph."),
    ] = None,
    overwrite: options.Force = False,
    *,
    connection: options.Connection,
) -> None:
    """Show what got slower per step from A to B. They are two runs or jobs, or two time ranges or ranks of one."""
    from opprofd.analysis.diff import compare
    from opprofd.analysis.views.layout import unit_name
    from opprofd.cli.output import print_json, warn
    from opprofd.cli.views.console import make_console
    from opprofd.cli.views.diff import print_diff
    from opprofd.common.units import parse_share

    limit = None if fail_above is None else parse_share(fail_above, "--fail-above")
    if require_judged and limit is None:
        raise UsageError("--require-judged needs a limit to judge by", "add one, such as --fail-above 10%")
    unit = unit_name(unit)
    if html:
        _check_page(html, overwrite)
    both = _Side(None, job, since, until, rank)
    sides = _Side(a, job_a, since_a, until_a, rank_a), _Side(b, job_b, since_b, until_b, rank_b)
    before, after = (side.load(connection) for side in _complete(*sides, both, names_daemons(connection)))
    changes = compare(before, after, limit)
    if html:  # first, since a reader such as `head` may end the command
        _write_page(before, after, html, overwrite)
    if json:
        for section in changes.sections:
            section.rows = section.rows[:top]
        changes.breakdown = changes.breakdown[:top]
        print_json(changes)
    else:
        print_diff(changes, make_console(), top, unit)
    if changes.failed:
        raise SystemExit(_REGRESSED)
    if limit is not None and not changes.judged:
        strict = "" if require_judged else f"; --require-judged makes this exit with {_NOT_JUDGED}"
        warn(f"--fail-above {fail_above} was not judged{strict}")
        if require_judged:
            raise SystemExit(_NOT_JUDGED)


def _check_page(path: Path, overwrite: bool) -> None:
    from opprofd.analysis.exports.destination import STDOUT, check_destination

    if path == STDOUT:
        raise UsageError("--html takes a file", "standard output has the comparison itself")
    check_destination(path, overwrite)


def _write_page(before: "Profile", after: "Profile", path: Path, overwrite: bool) -> None:
    from opprofd.analysis.exports.destination import open_destination
    from opprofd.analysis.exports.html import write_html
    from opprofd.cli.output import note

    with open_destination(path, overwrite, compress=path.suffix.lower() == ".gz") as file:
        write_html(before, None, file, against=after)
    note(f"wrote {path}")


class _Side(NamedTuple):
    file: str | None
    """None: the daemons' history."""
    job: str | None
    since: str | None
    until: str | None
    rank: str | None

    def or_else(self, shared: "_Side") -> "_Side":
        return _Side(*(other if own is None else own for own, other in zip(self, shared, strict=True)))

    def load(self, connection: options.Connection) -> "Profile":
        from opprofd.analysis.diff import CHOOSE_JOB, several_jobs

        since, until, rank = self.since or None, self.until or None, self.rank or None
        if self.file is None:
            profile = load_history(connection, self.job, since, until, rank)
            if cause := several_jobs(profile):
                raise UsageError(cause, CHOOSE_JOB)
        else:
            profile = load_files([self.file], since, until, rank, self.job)
        profile.name += f" rank {rank}" if rank else ""
        return profile


def _complete(a: _Side, b: _Side, both: _Side, has_daemons: bool) -> tuple[_Side, _Side]:
    """Decides where each side is read from, and gives it the flags that are for both."""
    if b.file is not None and has_daemons:
        raise UsageError("give either two files or daemons", "with one file, B is read from the daemons")
    if a.file is None and not has_daemons and None in (a.or_else(both).job, b.or_else(both).job):
        raise UsageError("diff needs A and B", "give two files, or two jobs: --job-a 4711 --job-b 4712")
    is_alike = a[1:] == b[1:]
    if a.file is not None and b.file is None:
        job_is_b = a.job is None and (b.job is not None if both.job is None else is_alike)
        if has_daemons or job_is_b:
            return a.or_else(both._replace(job=None)), b.or_else(both)
    if b.file is None and is_alike:
        what = (
            "a second file, or two parts of it" if a.file else "--job-a and --job-b, or two parts of one job"
        )
        raise UsageError(
            "there is nothing to compare A with",
            f"give {what}: --until-a 10m --since-b 10m, or --rank-a 0 --rank-b 1",
        )
    return a.or_else(both), b.or_else(both._replace(file=a.file))
