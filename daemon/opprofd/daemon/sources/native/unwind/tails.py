"""Remembering the outer parts of stacks, which a loop shows again and again.

A walk is decided by its return addresses. So if an earlier walk passed the same frame at the same address, and all
the return addresses above it are still the same, the rest is known after one comparison.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opprofd.analysis.classify.labels import Label
from opprofd.daemon.sources.native.unwind.eval_calls import EvalCall

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MOST_WORDS = 50_000  # about a megabyte
_MOST_PER_FRAME = 8

TailKey = tuple[int, int, int]
"""A frame's return address and SP, and the address at which the copy ends."""


class Tail(NamedTuple):
    indices: "NDArray[np.intp]"
    """Of the return addresses, counted back from the copy's end."""
    addresses: bytes
    labels: tuple[Label, ...]
    calls: tuple[EvalCall, ...]
    whole: bool


class Tails:
    def __init__(self) -> None:
        self._tails: dict[TailKey, list[Tail]] = {}
        self._words = 0

    def find(self, key: TailKey, words: "memoryview[int]") -> Tail | None:
        for tail in self._tails.get(key, ()):
            if pick(words, tail.indices) == tail.addresses:
                return tail
        return None

    def add(self, key: TailKey, tail: Tail) -> None:
        if self._words >= _MOST_WORDS:
            self.clear()
        self._words += len(tail.indices)
        tails = self._tails.setdefault(key, [])
        tails.insert(0, tail)
        if len(tails) > _MOST_PER_FRAME:
            self._words -= len(tails.pop().indices)

    def clear(self) -> None:
        self._tails.clear()
        self._words = 0


def pick(words: "memoryview[int]", indices: "NDArray[np.intp]") -> bytes:
    return np.frombuffer(words, np.uint64).take(indices).tobytes()
