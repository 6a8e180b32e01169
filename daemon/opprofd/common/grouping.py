"""Grouping and summing by key. Keys keep the order in which they first came, and any other key is empty."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")
_Number = TypeVar("_Number", int, float)


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def sum_by_key(amounts: Iterable[tuple[_Key, _Number]]) -> dict[_Key, _Number]:
    sums: dict[_Key, _Number] = defaultdict(int)
    for key, amount in amounts:
        sums[key] += amount
    return sums
