"""Reading and writing durations, shares and sizes."""

import re

from opprofd.common.errors import UsageError

MS = 1_000_000
SECOND = 1_000_000_000

_NS_IN = {
    "ns": 1,
    "us": 1000,
    "ms": MS,
    "s": SECOND,
    "m": 60 * SECOND,
    "h": 3600 * SECOND,
    "d": 86400 * SECOND,
}
_NUMBER = r"(\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})"  # bounded, so that it is finite and quick to refuse
_DURATION_TERM = re.compile(rf"{_NUMBER}\s*(ns|us|ms|s|m|h|d)\s*")
_LONGEST_NS = 3650 * _NS_IN["d"]
_BYTES_IN = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BYTES_IN |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def ms(ns: int) -> float:
    return ns / MS


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def parse_duration(text: str, what: str) -> int:
    """Nanoseconds from `30`, `30s` or `1h30m`. `what` names the flag or key in an error."""
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    if not spelled or _DURATION_TERM.sub("", spelled):
        raise UsageError(f"{what}: {text!r} is not a duration", "write it like 30s, 5m or 1h30m")
    total = sum(float(number) * _NS_IN[unit] for number, unit in _DURATION_TERM.findall(spelled))
    if not 1 <= total <= _LONGEST_NS:
        raise UsageError(f"{what}: {text!r} is out of range", "give more than zero and at most ten years")
    return round(total)


def parse_share(text: str, what: str) -> float:
    """A share from `2%` or `0.02`. A bare number of 1 or more is refused: it could mean either."""
    match = re.fullmatch(rf"{_NUMBER}\s*(%?)", text.strip())
    if not match or (not match[2] and float(match[1]) >= 1):
        raise UsageError(f"{what}: {text!r} is not a share", "write it like 2% or 0.02")
    return float(match[1]) / (100 if match[2] else 1)


def parse_size(text: str, what: str) -> int:
    """Bytes from `500MB` or `2GiB`."""
    match = re.fullmatch(rf"{_NUMBER}\s*([kmgt]i?)?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{what}: {text!r} is not a size", "write it like 500MB or 2GiB")
    return round(float(match[1]) * _BYTES_IN[match[2] or ""])


def format_ms(ms: float) -> str:
    """About three digits, in the unit that suits."""
    for limit, per_unit, unit in (
        (1, 0.001, "us"),
        (1000, 1, "ms"),
        (600_000, 1000, "s"),
        (3.6e7, 6e4, "min"),
    ):
        if abs(ms) < limit:
            return f"{_three_digits(ms / per_unit)} {unit}" if ms else "0 ms"
    return f"{_three_digits(ms / 3.6e6)} h"


def format_bytes(count: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(count) >= 2**power:
            return f"{_three_digits(count / 2**power)} {unit}"
    return f"{count:.0f} B"


def format_share(share: float) -> str:
    return f"{share:.1%}" if 0 < abs(share) < 0.0995 else f"{share:.0%}"


def _three_digits(value: float) -> str:
    return f"{value:.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"
