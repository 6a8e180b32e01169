"""From a window's counts and nanoseconds to a report's milliseconds, with None for what is unknown."""

from typing import Any

from opprofd.common.units import MS


def ms(ns: int) -> float:
    return ns / MS


def present(message: Any, field: str) -> int | None:
    return int(getattr(message, field)) if message.HasField(field) else None


def present_ms(message: Any, field: str) -> float | None:
    return ms(getattr(message, field)) if message.HasField(field) else None


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
