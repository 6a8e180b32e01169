"""Remembering something about one of the job's objects without keeping it alive."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Dict, Tuple, TypeVar

Value = TypeVar("Value")

ById = Dict[int, Tuple[Value, Any]]
"""An entry goes when its object does, so a later object at the same address is not taken for it."""


def remember(table: ById[Value], owner: object, value: Value) -> Value:
    """`owner` must be one whose weak references mean nothing to the job: never a tensor or a layer."""
    # The callback is C code, so none of ours runs where the job frees an object.
    table[id(owner)] = value, weakref.ref(owner, partial(table.pop, id(owner)))
    return value
