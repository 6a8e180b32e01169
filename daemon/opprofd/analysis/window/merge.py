"""Adding windows up, exactly and in any order.

The rules stand in window.proto and are read off the descriptors, so a new table or counter merges
with no change here.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from opprofd.analysis.window import Draft, ProcessKey, end_unix_ns, process_key, spans_of, union
from opprofd.analysis.window.stacks import decode_stacks
from opprofd.protos.v1.common_pb2 import Gauge
from opprofd.protos.v1.window_pb2 import Window

_KEY_NUMBERS = {"stack", "tid", "xid"}
_KEY_TYPES = {FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BOOL, FieldDescriptor.TYPE_ENUM}
_HEADER = {"host", "attachment_id", "process", "sequence", "start_unix_ns", "spans", "last", "stack_table"}


class _Sum:
    """A message that others of its type are added into, with an index of its tables' rows."""

    __slots__ = ("_children", "_message", "_rules")

    def __init__(self, message: Message) -> None:
        self._message, self._rules = message, _rules(message.DESCRIPTOR)
        self._children: dict[Any, _Sum] = {}

    def add(self, other: Message, stack_indices: list[int]) -> None:
        rules = self._rules
        for field, value in other.ListFields():
            if found := rules.get(field):
                rule, name = found
                rule(self, name, value, stack_indices)

    def _add_number(self, name: str, value: int, _: list[int]) -> None:
        setattr(self._message, name, getattr(self._message, name) + value)

    def _keep_min(self, name: str, value: int, _: list[int]) -> None:
        if not self._message.HasField(name) or value < getattr(self._message, name):
            setattr(self._message, name, value)

    def _keep_max(self, name: str, value: int, _: list[int]) -> None:
        setattr(self._message, name, max(getattr(self._message, name), value))

    def _add_gauge(self, name: str, value: Gauge, _: list[int]) -> None:
        add_gauge(getattr(self._message, name), value)

    def _add_message(self, name: str, value: Message, stack_indices: list[int]) -> None:
        child = self._children.get(name)
        if child is None:
            message = getattr(self._message, name)
            message.SetInParent()
            child = self._children[name] = _Sum(message)
        child.add(value, stack_indices)

    def _add_table(self, name: str, rows: Any, stack_indices: list[int]) -> None:
        key_names, key_of, has_stack = _row_key(rows[0].DESCRIPTOR)
        is_plain, add_row = not holds(rows[0].DESCRIPTOR, _needs_adding), getattr(self._message, name).add
        for row in rows:
            stack = stack_indices[row.stack] if has_stack else 0
            key = (name, key_of(row), stack)
            child = self._children.get(key)
            if child is not None:
                child.add(row, stack_indices)
                continue
            total = add_row() if is_plain else add_row(**{part: getattr(row, part) for part in key_names})
            child = self._children[key] = _Sum(total)
            if is_plain:
                total.CopyFrom(row)
                total.DiscardUnknownFields()  # we could not add to them
            else:
                child.add(row, stack_indices)
            if has_stack:
                total.stack = stack


def _is_key(field: Any) -> bool:
    return field.type in _KEY_TYPES or field.name in _KEY_NUMBERS


def is_repeated(field: Any) -> bool:
    # protobuf 7 has only the first spelling, and versions before 6 only the second.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def values_of(field: Any, value: Any) -> Any:
    """Of a field that may or may not be repeated."""
    return value if is_repeated(field) else (value,)


@cache
def holds(descriptor: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether a type of message has such a field, at any depth."""
    return any(
        is_wanted(field) or (field.message_type and holds(field.message_type, is_wanted))
        for field in descriptor.fields
    )


@cache
def _row_key(descriptor: Any) -> tuple[list[str], Callable[[Message], Any], bool]:
    names = [field.name for field in descriptor.fields if _is_key(field) and field.name != "stack"]
    return names, attrgetter(*names) if names else lambda _: (), "stack" in descriptor.fields_by_name


def _needs_adding(field: Any) -> bool:
    """Without such a field, the sum of one message is a copy of it, which is much quicker to make."""
    return is_repeated(field) or "series" in field.name or field.message_type is Gauge.DESCRIPTOR


@cache
def _rules(descriptor: Any) -> dict[Any, tuple[Callable[[_Sum, str, Any, list[int]], None], str]]:
    rules: dict[str, Callable[[_Sum, str, Any, list[int]], None]] = {}
    for field in descriptor.fields:
        name = field.name
        is_series = name.endswith("_series") or name.startswith("series_")
        if is_series or _is_key(field) or (descriptor is Window.DESCRIPTOR and name in _HEADER):
            continue
        if field.message_type is None:
            extremes = {"min_": _Sum._keep_min, "max_": _Sum._keep_max}
            rules[name] = extremes.get(name[:4], _Sum._add_number)
        elif is_repeated(field):
            rules[name] = _Sum._add_table
        else:
            rules[name] = _Sum._add_gauge if field.message_type is Gauge.DESCRIPTOR else _Sum._add_message
    return {descriptor.fields_by_name[name]: (rule, name) for name, rule in rules.items()}


def add_gauge(total: Gauge, other: Gauge) -> None:
    if not other.weight_ns:
        return
    if not total.weight_ns or (other.last_unix_ns, other.last) > (total.last_unix_ns, total.last):
        total.last, total.last_unix_ns = other.last, other.last_unix_ns
    total.max = max(total.max, other.max) if total.weight_ns else other.max
    total.weighted_sum += other.weighted_sum
    total.weight_ns += other.weight_ns


class WindowSum:
    """Any windows added into one, which bears the identity of the latest."""

    def __init__(self) -> None:
        self._draft = Draft()
        self._sum = _Sum(self._draft.window)
        self._spans: list[tuple[int, int]] = []
        self._latest: tuple[int, int] | None = None

    def add(self, window: Window) -> None:
        self.add_renumbered(window, list(map(self._draft.stacks.index, decode_stacks(window.stack_table))))

    def add_renumbered(self, window: Window, stack_indices: list[int]) -> None:
        """For a caller that keeps the stacks itself, and gives each of this window's its index in the sum."""
        self._sum.add(window, stack_indices)
        spans = spans_of(window)
        if self._spans and spans[0][0] >= self._spans[-1][0]:  # the usual case, which must not cost a sort
            self._spans[-1:] = union([self._spans[-1], *spans])
        else:
            self._spans = union(self._spans + spans)
        order = (end_unix_ns(window), window.sequence)
        if self._latest is None or order >= self._latest:
            self._latest = order
            total = self._draft.window
            total.host, total.attachment_id = window.host, window.attachment_id
            total.sequence, total.last, total.ended = window.sequence, window.last, window.ended
            total.process.CopyFrom(window.process)

    def window(self) -> Window:
        total = Window()
        total.CopyFrom(self._draft.window)
        for start, end in self._spans:
            total.spans.add(start_unix_ns=start, end_unix_ns=end)
        total.start_unix_ns = self._spans[0][0] if self._spans else 0
        return total


def merge(windows: Iterable[Window]) -> list[Window]:
    """One window for each process. The results can be merged again."""
    sums: dict[ProcessKey, WindowSum] = defaultdict(WindowSum)
    for window in windows:
        sums[process_key(window)].add(window)
    return [sums[key].window() for key in sorted(sums)]


def merge_all(windows: Iterable[Window]) -> Window:
    """One window for all processes together."""
    total = WindowSum()
    for window in windows:
        total.add(window)
    return total.window()
