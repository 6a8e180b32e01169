"""What the ranks' flight recorders say together: who waits in which collective, and who never entered it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opprofd.analysis.findings.evidence.process_stats import ProcessStats
from opprofd.analysis.findings.wording import at, who_all
from opprofd.analysis.window.stacks import Frame
from opprofd.analysis.window.wording import dtypes_text, json_list, shapes_text
from opprofd.common.grouping import group_by
from opprofd.protos.v1.ranks_pb2 import ProcessGroup

_Member = tuple[ProcessStats, ProcessGroup]


class UnfinishedCall(NamedTuple):
    """One collective, as some ranks called it."""

    group: ProcessGroup
    waiting: list[ProcessStats]
    missing: list[ProcessStats]
    """The members that never entered it."""
    unknown: int
    """How many members gave no record."""

    @property
    def name(self) -> str:
        return self.group.unfinished.name.partition(":")[2]

    @property
    def line(self) -> Frame | None:
        """Where it was called. On a GPU the wait for it surfaces later."""
        call = self.group.unfinished
        return Frame(call.function, call.file, call.line) if call.file else None

    @property
    def position(self) -> tuple[str, str, int]:
        return self.group.backend, self.group.name, self.group.unfinished.number

    def __str__(self) -> str:
        call = self.group.unfinished
        text = f"flight recorder: {who_all(self.waiting)} entered {call.name}"
        if shapes := shapes_text(json_list(call.shapes)):
            text += f" of {shapes} {dtypes_text(json_list(call.dtypes)) or ''}".rstrip()
        text += at(self.line)
        if not call.number:
            return text
        text += f", collective {call.number} of process group {self.group.name}"
        text += f"; {who_all(self.missing)} never entered it" if self.missing else ""
        return text + f"; {self.unknown} of the group's {self.group.size} ranks gave no record" * bool(
            self.unknown
        )


def groups_of(stalled: ProcessStats) -> Sequence[ProcessGroup]:
    return next((window.group_series for window in reversed(stalled.windows) if window.group_series), ())


def unfinished_collectives(stalled: Mapping[ProcessStats, ProcessStats]) -> list[UnfinishedCall]:
    """Those that somebody never entered come first."""
    rows = [(one, group) for one, part in stalled.items() for group in groups_of(part)]
    found = []
    for members in group_by(rows, lambda row: (row[1].backend, row[1].name)).values():
        for callers in group_by((row for row in members if row[1].HasField("unfinished")), _call).values():
            group = callers[0][1]
            missing = [one for one, theirs in members if theirs.entered < group.unfinished.number]
            unknown = max(group.size - len(members) - len(members[0][0].unread_ranks), 0)
            found.append(UnfinishedCall(group, [one for one, _ in callers], missing, unknown))
    return sorted(found, key=lambda collective: not collective.missing)


def _call(member: _Member) -> tuple[int, str, str, str]:
    call = member[1].unfinished
    return call.number, call.name, call.shapes, call.dtypes
