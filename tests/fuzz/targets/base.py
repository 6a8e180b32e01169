"""What a target is."""

from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple

from opprofd.common.errors import OpprofdError


class Target(NamedTuple):
    seeds: Callable[[Path], list[bytes]]
    """Real inputs, which `read` must accept. Both are given a scratch folder."""
    mutate: Callable[[bytes, Random], bytes]
    read: Callable[[bytes, Path], None]
    """Parses the input, and uses the result as the product would."""
    refusals: tuple[type[Exception], ...] = (OpprofdError,)
    """The errors that the parser's callers expect."""


def saved(data, path):
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path
