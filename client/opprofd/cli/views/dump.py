"""The stacks of `dump`, outermost frame first as in a traceback, with the user's own lines standing out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from rich.console import Console
from rich.text import Text

from opprofd.analysis.classify.rules import Phase
from opprofd.analysis.classify.user_code import IMPORT_MACHINERY, short_path, user_frames
from opprofd.analysis.loading.times import local_time
from opprofd.analysis.report import Report
from opprofd.analysis.report.dump import Dump, DumpedProcess, DumpedThread, StackGroup, group_dumps
from opprofd.analysis.window.wording import counted, runs_of
from opprofd.cli.views.console import job_heading
from opprofd.common.text import printable
from opprofd.protos.v1.inspect_pb2 import JobDump

_MOST_NAMED = 4


def dumps_of(report: Report, dumps: Sequence[JobDump]) -> list[JobDump]:
    """Those of its processes, so that one job's hang never stands under another job."""
    own = {(process.host, process.pid) for process in report.processes}
    return [dump for dump in dumps if any((dump.host, one.process.pid) in own for one in dump.processes)]


def print_hang(dump: JobDump, console: Console) -> None:
    console.print(f"stacks saved by --on-hang at {local_time(dump.unix_ns)}", style="bold")
    print_dump(group_dumps([dump]), console)


def print_dump(dump: Dump, console: Console) -> None:
    hosts = {process.host for process in dump.processes}
    thread_count = sum(len(group.threads) for group in dump.groups)
    counts = (counted(len(dump.processes), "process"), counted(thread_count, "thread"))
    lines = [
        Text(f"{', '.join(counts)}, {counted(len(dump.groups), 'different stack')}; innermost frame last")
    ]
    several = len({process.job for process in dump.processes}) > 1
    for job, groups in groupby(dump.groups, lambda group: group.job):
        lines += [Text(), job_heading(job or "(unnamed)")] * several
        for group in groups:
            lines += [Text(), _heading(group, len(hosts) > 1), *_frames(group)]
    unread: dict[tuple[str, str | None], list[DumpedProcess]] = defaultdict(list)
    for process in dump.processes:
        if process.error:
            unread[process.error, process.remedy].append(process)
    problems = [
        (f"{_who(found, len(hosts) > 1)}: {error}", remedy) for (error, remedy), found in unread.items()
    ]
    for cause, remedy in problems + [
        (f"{node.address}: {node.error}", node.remedy) for node in dump.failed_nodes
    ]:
        lines += [Text(), Text(printable(f"not read: {cause}"), "yellow")]
        lines += [Text(printable(f"  -> {remedy}"))] if remedy else []
    console.print(Text("\n").join(lines), soft_wrap=True)


def _heading(group: StackGroup, with_hosts: bool) -> Text:
    threads = group.threads
    names = _some(thread.name for thread in threads)
    states = Counter(thread.state for thread in threads if thread.state)
    facts = [state if count == len(threads) else f"{count} {state}" for state, count in states.most_common()]
    if holders := sum(thread.holds_gil for thread in threads):
        facts.append("holding the GIL" if holders == len(threads) else f"{holders} holding the GIL")
    if group.phase != Phase.OTHER:
        facts.append(f"in {group.phase}")
    subject = names if len(threads) == 1 else f"{len(threads)} x {names}"
    return Text.assemble(
        (printable(subject), "bold cyan"),
        printable(f"  {_who(threads, with_hosts)}"),
        (printable(f"  {', '.join(facts)}"), "yellow"),
    )


def _who(rows: Sequence[DumpedThread] | Sequence[DumpedProcess], with_hosts: bool) -> str:
    roles = Counter(role for _, _, role in {(row.host, row.pid, row.role): None for row in rows})
    parts = [", ".join(role if count == 1 else counted(count, role) for role, count in roles.items())]
    if ranks := {row.rank for row in rows if row.rank is not None}:
        parts.append(f"rank {runs_of(ranks)}")
    parts.append(f"pid {_some(f'{row.host}:{row.pid}' if with_hosts else str(row.pid) for row in rows)}")
    return ", ".join(parts)


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - _MOST_NAMED
    return ", ".join(distinct[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def _frames(group: StackGroup) -> list[Text]:
    own = set(user_frames(group.frames))
    lines = []
    for frame, repeats in groupby(
        frame for frame in group.frames if not frame.file.startswith(IMPORT_MACHINERY)
    ):
        count = len(list(repeats))
        place = f"{short_path(frame.file)}:{frame.line}" if frame.file else ""
        text = f"{'  > ' if frame in own else '    '}{frame.function}  {place}{f'  (x{count})' * (count > 1)}"
        lines.append(Text(printable(text), "bold" if frame in own else "dim"))
    return lines or [Text("    no Python frame", "dim")]
