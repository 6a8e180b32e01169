"""The page's one clock: the local time where it is made, which findings quote and --since and --until take."""

import time
from bisect import bisect_left
from typing import NamedTuple

_DAY = 86_400


class Zone(NamedTuple):
    from_unix_ms: int
    offset_ms: int
    name: str


def zones(start_unix_ms: float, end_unix_ms: float) -> list[Zone]:
    """The zone at the start, and each change of it until the end, as when summer time begins."""
    start, end = int(start_unix_ms // 1000), int(end_unix_ms // 1000) + 1
    found = [Zone(start * 1000, *_zone_at(start))]
    for day in range(start, end, _DAY):
        seconds, before = range(day, min(day + _DAY, end) + 1), _zone_at(day)
        if _zone_at(seconds[-1]) != before:
            change = seconds[bisect_left(seconds, True, key=lambda second: _zone_at(second) != before)]
            found.append(Zone(change * 1000, *_zone_at(change)))
    return found


def _zone_at(unix_seconds: int) -> tuple[int, str]:
    local = time.localtime(unix_seconds)
    return local.tm_gmtoff * 1000, local.tm_zone
