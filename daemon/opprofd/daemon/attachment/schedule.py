"""When an attachment samples, and where its intervals end."""

from typing import NamedTuple

from opprofd.common.units import MS, SECOND
from opprofd.protos.v1.service_pb2 import Settings

INTERVAL_NS = 2 * SECOND
FIRST_INTERVAL_NS = 400 * MS
"""Short, so that the screen fills at once."""
FULL_RATE_NS = 15 * SECOND
"""For this long after somebody has asked for something. It covers `diagnose`; then the steady state begins."""
STEADY_INTERVALS = 3
"""The steady state joins this many into one, since most of a window's cost is the same at any length."""

_SHORTEST_REMAINDER_NS = 300 * MS
_NEVER = 2**63


class Interval(NamedTuple):
    start_ns: int
    end_ns: int
    then_pause: bool
    is_last: bool
    joins_next: bool
    """If the attachment is still in the steady state at its end."""


def allows_steady_state(settings: Settings) -> bool:
    """Not where the user has set the rate, or waits for a traced window or a trigger."""
    return not (settings.HasField("rate_hz") or settings.HasField("trace") or settings.on_hang_ns)


def next_interval(
    settings: Settings, origin_ns: int, now_ns: int, first: bool, steady: bool = False
) -> Interval | None:
    """The interval that begins at `now_ns`, or after the duty cycle's pause. None once the duration is over."""
    deadline_ns = origin_ns + settings.duration_ns if settings.HasField("duration_ns") else _NEVER
    start_ns, pause_ns = now_ns, _NEVER
    if settings.for_ns < settings.every_ns:
        cycle_ns = now_ns - (now_ns - origin_ns) % settings.every_ns
        if now_ns >= cycle_ns + settings.for_ns:
            start_ns = cycle_ns = cycle_ns + settings.every_ns
        pause_ns = cycle_ns + settings.for_ns
    if start_ns >= deadline_ns:
        return None
    limit_ns = min(pause_ns, deadline_ns)
    end_ns = start_ns + (FIRST_INTERVAL_NS if first else INTERVAL_NS)
    if steady and not first:  # by the clock, so that the long windows of all nodes end together
        end_ns = (end_ns + INTERVAL_NS // 2) // INTERVAL_NS * INTERVAL_NS
    # A sliver of a window would cost a py-spy start and show nothing.
    if end_ns + _SHORTEST_REMAINDER_NS > limit_ns:
        end_ns = limit_ns
    then_pause = end_ns == limit_ns
    joins_next = steady and not then_pause and end_ns % (STEADY_INTERVALS * INTERVAL_NS) != 0
    return Interval(start_ns, end_ns, then_pause, end_ns == deadline_ns, joins_next)
