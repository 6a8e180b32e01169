"""Counts, frames and shapes, as a person would write them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import msgspec

from opprofd.analysis.window import union
from opprofd.analysis.window.stacks import Frame

_decode_list = msgspec.json.Decoder(list[Any]).decode
_file_labels: ContextVar[Mapping[str, str]] = ContextVar("file_labels")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def runs_of(numbers: Iterable[int]) -> str:
    """Such as `0-3,7`."""
    runs = union((number, number + 1) for number in numbers)
    return ",".join(str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in runs)


@contextmanager
def labelling_files(labels: Mapping[str, str]) -> Iterator[None]:
    """Inside it, these paths are written with these labels, and any other by its name alone."""
    token = _file_labels.set(labels)
    try:
        yield
    finally:
        _file_labels.reset(token)


def file_label(file: str) -> str:
    return _file_labels.get({}).get(file) or file.rpartition("/")[2]


def file_and_line(frame: Frame) -> str:
    return f"{file_label(frame.file)}:{frame.line}"


def place(frame: Frame) -> str:
    return f"{frame.function} {file_and_line(frame)}" if frame.file else frame.function


def json_list(text: str) -> list[Any]:
    """Shapes or dtypes as a window stores them. A recording may hold anything there."""
    try:
        return _decode_list(text)
    except (msgspec.DecodeError, RecursionError):
        return []


def shapes_text(shapes: list[Any]) -> str | None:
    """Like [256,768]x[768,512]. The scalars that follow the last tensor say nothing, and are left out."""
    parts = list(map(msgspec.json.encode, shapes))
    while len(parts) > 1 and parts[-1] == b"[]":
        parts.pop()
    return b"x".join(parts).decode() or None


def dtypes_text(dtypes: list[Any]) -> str | None:
    named = [name for name in dict.fromkeys(map(str, dtypes)) if name not in ("", "Scalar", "ScalarList")]
    return ",".join(named) or None
