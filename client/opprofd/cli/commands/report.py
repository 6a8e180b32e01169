from typing import Annotated

from opprofd.cli import options
from opprofd.cli.loading import load_profile
from opprofd.cli.web import Web
from opprofd.common.errors import UsageError
from opprofd.common.flags import Argument, Option

_VIEWS = (
    "What to show: overview (default), breakdown, workers, operators, shapes, calls, oneline, stacks, lines,"
    " phases, ranges, steps, threads, ranks, kernels, gpu, communication,"
    " memory, sources or hangs; repeatable."
)
_SORT_KEYS = (
    "Sort by self, total, calls, avg, max, min, gpu, gpu_avg, gpu_max, gpu_min, name or a Paddle key."
)


def report(
    files: Annotated[
        list[str] | None,
        Argument(
            metavar="[FILE]...", help="Recordings, trace files or folders. Default: the latest recording."
        ),
    ] = None,
    view: Annotated[list[str] | None, Option(metavar="NAME", help=_VIEWS)] = None,
    sort: Annotated[str | None, Option(metavar="KEY", help=_SORT_KEYS)] = None,
    top: options.Top = None,
    unit: options.Unit = None,
    job: options.JobName = None,
    since: options.Since = None,
    until: options.Until = None,
    rank: options.Ranks = None,
    per_thread: Annotated[
        bool,
        Option("--per-thread", "--thread-sep", help="A table for each thread: traced operators, or stacks."),
    ] = False,
    json: options.Json = False,
    *,
    web: Web,
    connection: options.Connection,
) -> None:
    """Show tables from recordings or trace files, or with --address or --job from the daemons' history."""
    from opprofd.cli.output import warn
    from opprofd.cli.views.report import ReportOptions, print_document, print_views

    request = ReportOptions(view or [], sort, unit, top, per_thread)
    if web.is_wanted and (json or request != ReportOptions([], None, None, None, False)):
        raise UsageError("--web serves the whole page", "leave out --json and the flags that choose tables")
    profile = load_profile(files, connection, job, since, until, rank)
    if not files and not profile.nodes:
        warn(f"reading {profile.name}")
    with web.site() as site:
        if site:
            site.show_until_interrupted(profile)
        else:
            (print_document if json else print_views)(profile, request)
