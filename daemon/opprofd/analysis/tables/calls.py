"""What the tables of traced calls share: their columns of times, and calls added up by a key."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from opprofd.analysis.report.fields import ratio
from opprofd.analysis.report.traced import CallRow
from opprofd.analysis.tables.layout import Field

CALLS = Field("calls", "count", "calls", "calls")
SELF = Field("self", "time", "self_ms", "self", additive=True)
SHARE = Field("share", "share", "share", additive=True)
TOTAL = Field("total", "time", "total_ms", "total")
AVG = Field("avg", "time", lambda row: ratio(row.total_ms, row.calls), "avg")
MIN = Field("min", "time", "min_ms", "min")
MAX = Field("max", "time", "max_ms", "max")
GPU = Field("GPU", "time", "gpu_ms", "gpu")


class CallGroup:
    def __init__(self, key: Any, members: list[CallRow]) -> None:
        self.key, self.members = key, members
        self.calls = sum(call.calls for call in members)
        self.self_ms = sum(call.self_ms for call in members)
        self.total_ms = sum(call.total_ms for call in members)
        self.min_ms = min(call.min_ms for call in members)
        self.max_ms = max(call.max_ms for call in members)
        on_gpu = [call.gpu_ms for call in members if call.gpu_ms is not None]
        self.gpu_ms = sum(on_gpu) if on_gpu else None


def calls_by(key_of: Callable[[CallRow], Hashable], calls: Iterable[CallRow]) -> dict[Any, list[CallRow]]:
    """Calls without a key are left out."""
    members = defaultdict(list)
    for call in calls:
        if key := key_of(call):
            members[key].append(call)
    return members


def call_groups(key_of: Callable[[CallRow], Hashable], calls: Iterable[CallRow]) -> list[CallGroup]:
    """The most self time first."""
    groups = (CallGroup(*item) for item in calls_by(key_of, calls).items())
    return sorted(groups, key=lambda group: -group.self_ms)
