"""Some of the rows of one process's breakdown, with their whole stacks."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from typing import TypeVar

from opprofd.analysis.breakdown import Slice, activities
from opprofd.analysis.breakdown.places import place_of
from opprofd.analysis.findings.wording import at
from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.common.grouping import group_by, sum_by_key

_Key = TypeVar("_Key", bound=Hashable)
_NEARLY_ALL = 0.8
_NOT_THE_JOBS = (activities.CORE, activities.PROFILER)


class Rows:
    """Whatever is selected from them keeps its share of the whole thread's time."""

    def __init__(self, shares: Mapping[Slice, float], own_share: float) -> None:
        self.shares = shares
        self._own_share = own_share

    @classmethod
    def of(cls, slices: Mapping[Slice, int]) -> "Rows":
        total_ns = sum(ns for ns in slices.values() if ns > 0)
        shares = sum_by_key((_in_its_function(one), ns / total_ns) for one, ns in slices.items() if ns > 0)
        return cls(
            dict(shares), sum(share for one, share in shares.items() if one.activity not in _NOT_THE_JOBS)
        )

    def __iter__(self) -> Iterator[Slice]:
        return iter(self.shares)

    def __bool__(self) -> bool:
        return bool(self.shares)

    def __or__(self, other: "Rows") -> "Rows":
        return Rows({**self.shares, **other.shares}, self._own_share)

    def __and__(self, other: "Rows") -> "Rows":
        common = (one for one in self.shares if one in other.shares)
        return Rows({one: min(self.shares[one], other.shares[one]) for one in common}, self._own_share)

    def __sub__(self, other: "Rows") -> "Rows":
        left = dict(self.shares)  # a copy hashes no stack again
        for one, share in other.shares.items():
            if (rest := left.get(one, 0) - share) > 0:
                left[one] = rest
            else:
                left.pop(one, None)
        return Rows(left, self._own_share)

    def __mul__(self, part: float) -> "Rows":
        """For a row that has two causes."""
        return Rows({one: share * part for one, share in self.shares.items() if part > 0}, self._own_share)

    @cached_property
    def share(self) -> float:
        return sum(self.shares.values())

    @property
    def weight(self) -> float:
        """The share that they would have on a quiet host and without our tracing. Thresholds apply to this."""
        return self.share / self._own_share if self._own_share else 0.0

    def part_of(self, whole: "Rows") -> float:
        return self.share / whole.share if whole else 0.0

    def where(self, is_wanted: Callable[[Slice], object]) -> "Rows":
        return Rows({one: share for one, share in self.shares.items() if is_wanted(one)}, self._own_share)

    def doing(self, *wanted: str) -> "Rows":
        return self.where(lambda one: one.activity in wanted)

    def in_phase(self, *wanted: str) -> "Rows":
        return self.where(lambda one: one.phase in wanted)

    def by(self, key: Callable[[Slice], _Key | None]) -> dict[_Key, "Rows"]:
        """Largest first, and without the rows whose key is None."""
        groups = {
            name: Rows({one: self.shares[one] for one in own}, self._own_share)
            for name, own in group_by(self, key).items()
            if name is not None
        }
        return dict(sorted(groups.items(), key=lambda group: -group[1].share))

    def largest(self, key: Callable[[Slice], Hashable]) -> "Rows":
        return next(iter(self.by(key).values()), Rows({}, self._own_share))

    @cached_property
    def line(self) -> Frame | None:
        """The busiest line of the busiest function, so that a loop of ten lines outweighs one line with less."""
        return next(iter(self.largest(function_of).by(lambda one: one.frame)), None)

    @cached_property
    def stack(self) -> Stack:
        """The commonest one at that line."""
        stacks = sum_by_key(
            (one.stack, share) for one, share in self.shares.items() if one.frame == self.line
        )
        return max(stacks, key=lambda stack: stacks[stack] * bool(stack), default=())

    @property
    def at(self) -> str:
        """Names their line, and says so if much of them lies elsewhere."""
        at_line = self.where(lambda one: one.frame == self.line).part_of(self.where(lambda one: one.frame))
        return ", chiefly" * (0 < at_line < _NEARLY_ALL) + at(self.line)


def function_of(one: Slice) -> tuple[str, str] | None:
    return (one.frame.function, one.frame.file) if one.frame else None


def _in_its_function(one: Slice) -> Slice:
    """A comprehension has a frame of its own, whose name would tell the reader little."""
    if one.frame and one.frame.function.endswith(">"):
        around = place_of(one.stack).site.line
        if around and around.file == one.frame.file:
            return one._replace(frame=Frame(around.function, around.file, one.frame.line))
    return one
