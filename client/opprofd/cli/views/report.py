"""What `opprofd report` prints."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from opprofd.analysis.profile import Profile
from opprofd.analysis.report import Report, build_report
from opprofd.analysis.report.document import iso_time, reports_by_job
from opprofd.analysis.report.dump import group_dumps
from opprofd.analysis.views import VIEWS, sorted_report, table, view_name
from opprofd.analysis.views.layout import sort_key, unit_name
from opprofd.cli.output import print_json
from opprofd.cli.views.console import make_console
from opprofd.cli.views.dump import dumps_of, print_hang
from opprofd.cli.views.summary import each_job, print_summary
from opprofd.cli.views.tables import print_tables
from opprofd.common.errors import UsageError
from opprofd.common.text import printable
from opprofd.protos.v1.inspect_pb2 import JobDump

if TYPE_CHECKING:
    from opprofd.analysis.profile.splits import SplitKey

_HANGS = "hangs"
_BY_THREAD = [name for name, view in VIEWS.items() if view.by_thread]
_THREAD_KEYS = ("operators", "calls", "kernels", "ranges", "stacks", "lines")
_NO_HANGS = "No stacks were saved on a hang. `opprofd attach PID --on-hang 60s` saves them when a job hangs."


@dataclass
class ReportOptions:
    """Checked when it is made, before any file is read."""

    views: list[str]
    sort: str | None
    unit: str | None
    top: int | None
    per_thread: bool

    def __post_init__(self) -> None:
        self.sort, self.unit = sort_key(self.sort), unit_name(self.unit)
        names = [view_name(word, (_HANGS,)) for view in self.views for word in view.split(",")]
        self.views = names or ["operators" if self.sort or self.per_thread else "overview"]
        if self.per_thread and not set(self.views) <= set(_BY_THREAD):
            raise UsageError("--per-thread does not apply to that view", f"it splits {', '.join(_BY_THREAD)}")


def print_document(profile: Profile, options: ReportOptions) -> None:
    """The same document for every view. Saved stacks and threads are added when they are asked for."""

    def arranged(report: Report) -> dict[str, Any]:
        return msgspec.structs.asdict(sorted_report(report, options.sort).top(options.top))

    document = arranged(profile.report)
    if _HANGS in options.views:
        document["hangs"] = [
            {"time": iso_time(dump.unix_ns), **msgspec.structs.asdict(group_dumps([dump]))}
            for dump in profile.dumps
        ]
    if options.per_thread:
        threads = _threads(profile, options.views[0])
        document["per_thread"] = [
            thread._asdict() | {key: rows for key, rows in arranged(report).items() if key in _THREAD_KEYS}
            for thread, report in threads.items()
        ]
    print_json(document)


def print_views(profile: Profile, options: ReportOptions) -> None:
    console = make_console()
    for index, view in enumerate(options.views):
        if index:
            console.print()
        if view == "overview":
            for report in each_job(profile.reports, console):
                print_summary(sorted_report(report, options.sort), console, options.top, unit=options.unit)
                if dumps := dumps_of(report, profile.dumps):
                    console.print()
                    _print_hangs(dumps, 1)
        elif view == _HANGS:
            _print_hangs(profile.dumps, len(profile.dumps))
        elif options.per_thread:
            _print_by_thread(profile, view, options)
        else:  # only the steps need the history, which is most of the work on a long recording
            for report in each_job(
                profile.reports if view == "steps" else reports_by_job(profile.totals), console
            ):
                _print_view(report, view, options)


def _print_view(report: Report, view: str, options: ReportOptions) -> None:
    print_tables(table(report, view, options.sort, options.unit, options.top, "terminal"), make_console())


def _print_hangs(dumps: list[JobDump], newest: int) -> None:
    console = make_console()
    if not dumps:
        console.print(_NO_HANGS, soft_wrap=True)
    for index, dump in enumerate(dumps[-newest:]):
        if index:
            console.print()
        print_hang(dump, console)
    if len(dumps) > newest:
        console.print(f"\n{len(dumps) - newest} saved earlier; --view {_HANGS} shows them", style="dim")


def _threads(profile: Profile, view: str) -> "dict[SplitKey, Report]":
    from opprofd.analysis.profile.splits import sampled_by_thread, traced_by_thread  # which need numpy

    is_sampled = VIEWS[view].by_thread == "sampled"
    return (sampled_by_thread(profile) if is_sampled else {}) or traced_by_thread(profile)


def _print_by_thread(profile: Profile, view: str, options: ReportOptions) -> None:
    console = make_console()
    threads = {key: report for key, report in _threads(profile, view).items() if table(report, view)[0].rows}
    for index, (thread, report) in enumerate(threads.items()):
        parts = (f"Thread {thread.tid}", thread.name, f"pid {thread.pid}", thread.host)
        console.print(
            "\n" * bool(index) + printable("  ".join(filter(None, parts))), style="bold cyan", soft_wrap=True
        )
        _print_view(report, view, options)
    if not threads:
        _print_view(build_report(profile.totals), view, options)
        if view == "operators":
            why = "only traced operators (--trace) can be split. See also --view threads."
            console.print(f"All threads together: {why}", style="dim", soft_wrap=True)
