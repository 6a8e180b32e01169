from typing import Annotated

from opprofd.cli import options
from opprofd.common.flags import Argument, Option

_REGRESSED = 3
_NOT_JUDGED = 5

_Since = Annotated[str | None, Option(metavar="TIME", help="As --since, for A or B alone.")]
_Until = Annotated[str | None, Option(metavar="TIME", help="As --until, for A or B alone.")]
_Rank = Annotated[str | None, Option(metavar="0,3", help="As --rank, for A or B alone.")]


def diff(
    a: Annotated[str, Argument(metavar="A", help="Before: a recording, a trace file or a folder of them.")],
    b: Annotated[
        str | None, Argument(metavar="[B]", help="After. Default: A again, for another range or rank.")
    ] = None,
    fail_above: Annotated[
        str | None, Option(metavar="10%", help="Exit with 3 if B is slower by more than this, beyond noise.")
    ] = None,
    require_judged: Annotated[
        bool,
        Option("--require-judged", help="Exit with 5 if --fail-above can be neither shown nor ruled out."),
    ] = False,
    since: options.Since = None,
    until: options.Until = None,
    rank: options.Ranks = None,
    since_a: _Since = None,
    until_a: _Until = None,
    rank_a: _Rank = None,
    since_b: _Since = None,
    until_b: _Until = None,
    rank_b: _Rank = None,
    top: options.Top = None,
    unit: options.Unit = None,
    json: options.Json = False,
) -> None:
    """Show what got slower per step from A to B. They are two runs, or two time ranges or ranks of one."""
    from opprofd.analysis.diff import compare
    from opprofd.analysis.profile import Profile
    from opprofd.analysis.views.layout import unit_name
    from opprofd.cli.output import print_json, warn
    from opprofd.cli.views.console import make_console
    from opprofd.cli.views.diff import print_diff
    from opprofd.common.errors import UsageError
    from opprofd.common.units import parse_share

    def side(file: str, start: str | None, end: str | None, ranks: str | None) -> Profile:
        ranks = ranks or rank or None
        profile = options.load_files([file], start or since, end or until, ranks)
        profile.name += f" rank {ranks}" if ranks else ""
        return profile

    limit = None if fail_above is None else parse_share(fail_above, "--fail-above")
    if require_judged and limit is None:
        raise UsageError("--require-judged needs a limit to judge by", "add one, such as --fail-above 10%")
    unit = unit_name(unit)
    if b is None and (since_a, until_a, rank_a) == (since_b, until_b, rank_b):
        raise UsageError(
            "there is nothing to compare A with",
            "give a second file, or two parts of it: --until-a 10m --since-b 10m, or --rank-a 0 --rank-b 1",
        )
    changes = compare(side(a, since_a, until_a, rank_a), side(b or a, since_b, until_b, rank_b), limit)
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
