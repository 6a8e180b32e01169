"""Checking a window from a file, so that the code which reads it can trust its stack indices and its numbers."""

from functools import cache
from operator import attrgetter
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from opprofd.analysis.window import spans_of
from opprofd.analysis.window.merge import holds, is_repeated, values_of
from opprofd.analysis.window.stacks import decode_stacks
from opprofd.protos.v1.window_pb2 import Window

_STACK = attrgetter("stack")
_LATEST_NS = 2**62
_LIMITS = {FieldDescriptor.TYPE_INT64: _LATEST_NS, FieldDescriptor.TYPE_DOUBLE: 1e36}
"""Far beyond any real figure, and low enough that what is derived from them stays finite."""


def check_times(window: Window) -> None:
    if not all(0 <= start <= end < _LATEST_NS for start, end in spans_of(window)):
        raise ValueError("a window's time is impossible")


def check_numbers(message: Any) -> None:
    numbers, holders = _number_fields(message.DESCRIPTOR)
    for name, is_list, limit in numbers:
        value = getattr(message, name)
        if not (all(-limit < number < limit for number in value) if is_list else -limit < value < limit):
            raise ValueError(f"{name} is out of range")
    for name, is_table in holders:
        if is_table:
            for row in getattr(message, name):
                check_numbers(row)
        elif message.HasField(name):
            check_numbers(getattr(message, name))


@cache
def _number_fields(descriptor: Any) -> tuple[list[tuple[str, bool, float]], list[tuple[str, bool]]]:
    """The numbers with their limits, and the messages that hold fractions."""
    fields = descriptor.fields
    return (
        [(field.name, is_repeated(field), _LIMITS[field.type]) for field in fields if field.type in _LIMITS],
        [(f.name, is_repeated(f)) for f in fields if f.message_type and holds(f.message_type, _is_fraction)],
    )


def _is_fraction(field: Any) -> bool:
    """The large tables hold only whole numbers, whose overflow the merge reports."""
    return bool(field.type == FieldDescriptor.TYPE_DOUBLE)


def check_stack_indices(message: Any, stack_count: int) -> None:
    """Follows the rule in window.proto. An inner message with a stack table of its own refers to that."""
    for field, value in message.ListFields():
        if _is_stack_index(field):
            _check(max(values_of(field, value)), stack_count)
        elif _leads_to_stacks(field):
            rows = values_of(field, value)
            if _has_only_own_stack(field.message_type):
                _check(max(map(_STACK, rows)), stack_count)
                continue
            has_table = "stack_table" in field.message_type.fields_by_name
            for row in rows:
                check_stack_indices(row, len(decode_stacks(row.stack_table)) if has_table else stack_count)


def _check(index: int, stack_count: int) -> None:
    if index >= max(stack_count, 1):
        raise ValueError("a row refers to a stack that is not there")


def _is_stack_index(field: Any) -> bool:
    return field.message_type is None and field.name in ("stack", "stack_series")


def _leads_to_stacks(field: Any) -> bool:
    return holds(field.message_type, _is_stack_index) if field.message_type else _is_stack_index(field)


@cache
def _has_only_own_stack(descriptor: Any) -> bool:
    return [field.name for field in descriptor.fields if _leads_to_stacks(field)] == ["stack"] and (
        "stack_table" not in descriptor.fields_by_name
    )
