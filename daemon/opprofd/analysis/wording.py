"""Counts and lists of numbers, as a person would write them."""

from collections.abc import Iterable

from opprofd.analysis.windows import union


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def runs_of(numbers: Iterable[int]) -> str:
    """Such as `0-3,7`."""
    runs = union((number, number + 1) for number in numbers)
    return ",".join(str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in runs)
