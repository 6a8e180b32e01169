"""Recordings, trace files or the daemons' history, loaded: what `report`, `export`, `diff` and `diagnose` read."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple, Protocol

from opprofd.analysis.findings import diagnose
from opprofd.analysis.recording.excerpt import Excerpt
from opprofd.analysis.recording.opening import reading
from opprofd.analysis.report import Report, build_report
from opprofd.analysis.report.document import reports_by_job
from opprofd.analysis.report.processes import NodeRow
from opprofd.analysis.window import end_unix_ns, in_end_order
from opprofd.analysis.window.jobs import JobKey, by_job
from opprofd.analysis.window.merge import merge
from opprofd.analysis.window.streams import Stream, streams_of
from opprofd.common.grouping import group_by
from opprofd.protos.v1.inspect_pb2 import JobDump
from opprofd.protos.v1.verdict_pb2 import Verdict
from opprofd.protos.v1.window_pb2 import Window

if TYPE_CHECKING:
    from opprofd.analysis.traces import EventList


class ProfilePart(Protocol):
    """What one file or one daemon gives."""

    def totals(self) -> Iterable[Window]: ...
    def history(self) -> Iterable[Window]: ...
    def dumps(self) -> Iterable[JobDump]: ...
    def windows(self) -> Iterable[Window]: ...
    def captures(self) -> Iterable[tuple[Window, "EventList"]]: ...


class InMemory:
    """A part that needs no file: a few windows in end order, and the events of those that were traced."""

    def __init__(
        self, windows: Sequence[Window], captures: Sequence[tuple[Window, "EventList"]] = ()
    ) -> None:
        self._windows = windows
        self._captures = captures

    def windows(self) -> Iterable[Window]:
        return self._windows

    totals = history = windows

    def dumps(self) -> Iterable[JobDump]:
        return [dump for window in self._windows for dump in window.dump_series]

    def captures(self) -> Iterable[tuple[Window, "EventList"]]:
        return self._captures


class Arguments(NamedTuple):
    """What `report` takes to read the same profile, besides a time range."""

    files: Sequence[str] = ()
    """Or else the flags that name the daemons."""
    job: str | None = None
    ranks: Collection[int] = ()


class Profile:
    """Each figure is read from the files when it is first asked for.

    A part's label is the one that the user gave its file, or else empty.
    """

    def __init__(
        self,
        parts: Sequence[tuple[str, ProfilePart]],
        name: str = "the profile",
        notes: Sequence[str] = (),
        nodes: Sequence[NodeRow] = (),
    ) -> None:
        self._parts = parts
        self.name = name
        """The files, for a title or a message."""
        self.notes = list(notes)
        """What the user should know about the files, such as a gap from a full disk."""
        self.nodes = list(nodes)
        """The daemons that were asked, if it was read through them."""
        self.arguments = Arguments()

    @cached_property
    def totals(self) -> list[Window]:
        """One merged window for each process."""
        with reading(self.name):
            return merge(window for _, part in self._parts for window in part.totals())

    @cached_property
    def history(self) -> list[Window]:
        """A bounded number of windows, the older ones merged, in the order in which they ended."""
        return in_end_order(window for _, part in self._parts for window in part.history())

    @cached_property
    def verdict(self) -> Verdict:
        return diagnose(self.history)

    @cached_property
    def report(self) -> Report:
        report = build_report(self.totals, self.history, self.verdict)
        report.nodes = self.nodes
        return report

    @cached_property
    def reports(self) -> dict[JobKey, Report]:
        """One for each job."""
        reports = reports_by_job(self.totals, self.history, self.verdict)
        for report in reports.values():
            report.nodes = self.nodes
        return reports

    @cached_property
    def dumps(self) -> list[JobDump]:
        """The stacks that were saved on hangs, oldest first."""
        return sorted((dump for _, part in self._parts for dump in part.dumps()), key=lambda d: d.unix_ns)

    def windows(self) -> Iterator[tuple[str, Window]]:
        """Every window as it was taken, in the order in which they ended."""
        labelled = [zip(repeat(label), part.windows()) for label, part in self._parts]
        return heapq.merge(*labelled, key=lambda pair: end_unix_ns(pair[1]))

    def streams(self) -> list[Stream]:
        """As finely as they can be added up quickly, which in a recording is window by window."""
        return [
            stream
            for _, part in self._parts
            for stream in (part.streams() if isinstance(part, Excerpt) else streams_of(part.history()))
        ]

    def mixed_jobs(self) -> list[JobKey]:
        """Its jobs, if the daemons or one file gave several. Files of one job each may be runs of the same script."""
        jobs = list(by_job(self.totals))
        if len(jobs) > 1 and (self.nodes or any(len(by_job(part.totals())) > 1 for _, part in self._parts)):
            return jobs
        return []

    def runs(self) -> dict[str, "Profile"]:
        """Labelled recordings that have a rank in common are separate runs. Others are the nodes of one."""
        labelled = group_by(self._parts, lambda pair: pair[0])
        ranks = [
            {rank for _, part in parts if isinstance(part, Excerpt) for rank in part.ranks or [0]}
            for parts in labelled.values()
        ]
        if "" in labelled or sum(map(len, ranks)) == len(set().union(*ranks)):
            return {"": self}
        runs = {label: Profile(parts, label) for label, parts in labelled.items()}
        for label, run in runs.items():
            files = [file for file in self.arguments.files if file.startswith(f"{label}=")]
            run.arguments = self.arguments._replace(files=files)
        return runs

    def captures(self) -> Iterator[tuple[str, Window, "EventList"]]:
        """The raw events of each traced window, with the window that delivered them."""
        for label, part in self._parts:
            for window, events in part.captures():
                yield label, window, events
