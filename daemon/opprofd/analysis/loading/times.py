"""The times that --since and --until take."""

import re
from datetime import datetime, time, timedelta, timezone
from time import tzname

from opprofd.analysis.recording.reader import EARLIEST, LATEST
from opprofd.common.errors import UsageError
from opprofd.common.units import SECOND, parse_duration

Span = tuple[int, int]

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_DAY_NS = 86_400 * SECOND
_FORMS = "give an offset from the start (10m) or the end (-10m), or a time (03:10, 2026-03-01T03:10:00Z)"
_CLOCK = re.compile(
    r"(?:(?P<date>\d{4}-\d\d-\d\d)[T ]?)?"
    r"(?:(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.(?P<fraction>\d{1,9}))?)?)?"
    r"\s*(?P<zone>Z|UTC|[+-]\d\d:?\d\d)?",
    re.IGNORECASE | re.ASCII,
)


def time_range(since: str | int | None, until: str | int | None, span: Span, last_day: bool = False) -> Span:
    """With `last_day`, a time of day falls on the last day of `span` that has it, and not on the first."""
    first_ns = span[1] - _DAY_NS if last_day else None
    start = parse_time(since, "--since", span, first_ns) if isinstance(since, str) else since
    after_ns = first_ns if start is None else start
    end = parse_time(until, "--until", span, after_ns) if isinstance(until, str) else until
    if start is not None and end is not None and start >= end:
        raise UsageError("the time range ends before it starts", "--since must be earlier than --until")
    return EARLIEST if start is None else start, LATEST if end is None else end


def is_offset(moment: str | int | None) -> bool:
    return isinstance(moment, str) and not _as_clock(moment.strip())


def parse_time(text: str, flag: str, span: Span, after_unix_ns: int | None = None) -> int:
    """Unix nanoseconds. `span` is that of the files; a time of day falls on the first day that fits it."""
    spelled = text.strip()
    try:
        if clock := _as_clock(spelled):
            return _clock_time(clock, span, after_unix_ns)
        is_zero = re.fullmatch(r"[+-]?0+(\.0*)?\s*([mun]?s|m|h|d)?", spelled)
        offset_ns = 0 if is_zero else parse_duration(re.sub(r"^[+-]", "", spelled), flag)
    except (UsageError, ValueError, OverflowError, OSError):
        raise UsageError(f"{flag}: {text!r} is not a time", _FORMS) from None
    return span[1] - offset_ns if spelled.startswith("-") else span[0] + offset_ns


def _as_clock(spelled: str) -> re.Match[str] | None:
    # Findings write local times with the zone's name.
    local = next((spelled.removesuffix(name) for name in tzname if spelled.endswith(f" {name}")), spelled)
    clock = _CLOCK.fullmatch(local)
    return clock if clock and (clock["date"] or clock["hour"]) else None


def _clock_time(clock: re.Match[str], span: Span, after_unix_ns: int | None) -> int:
    zone = None  # the local one
    if clock["zone"]:
        zone = datetime.strptime(clock["zone"].upper().replace("UTC", "Z"), "%z").tzinfo
    of_day = time(int(clock["hour"] or 0), int(clock["minute"] or 0), int(clock["second"] or 0))
    fraction_ns = int((clock["fraction"] or "").ljust(9, "0"))

    def on(day: datetime) -> int:
        moment = datetime.combine(day, of_day, zone).astimezone(timezone.utc)
        return (moment - _EPOCH) // timedelta(seconds=1) * SECOND + fraction_ns

    if clock["date"]:
        return on(datetime.fromisoformat(clock["date"]))
    start = span[0] if after_unix_ns is None else max(span[0], after_unix_ns)
    first_day = datetime.fromtimestamp(start // SECOND, zone)
    candidates = [on(first_day + timedelta(days=days)) for days in (-1, 0, 1)]
    return min(candidates, key=lambda unix_ns: max(start - unix_ns, unix_ns - span[1], 0))


def local_time(unix_ns: int) -> str:
    return (_EPOCH + timedelta(seconds=unix_ns // SECOND)).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
