from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from opprofd.common.units import MS, SECOND
from opprofd.daemon.attachment.schedule import FIRST_INTERVAL_NS, INTERVAL_NS, next_interval
from opprofd.protos.v1.service_pb2 import Settings

ORIGIN = 1234 * SECOND
milliseconds = st.integers(100, 30_000).map(lambda count: count * MS)


def intervals(settings, steady=False):
    found, now = [], ORIGIN
    while interval := next_interval(settings, ORIGIN, now, not found, steady):
        found.append(interval)
        now = interval.end_ns
    return found


@given(milliseconds)
def test_intervals_tile_the_duration(duration):
    found = intervals(Settings(duration_ns=duration))
    assert (found[0].start_ns, found[-1].end_ns) == (ORIGIN, ORIGIN + duration)
    assert all(before.end_ns == after.start_ns and not before.then_pause for before, after in pairwise(found))
    assert [interval.is_last for interval in found] == [False] * (len(found) - 1) + [True]
    assert found[0].end_ns - ORIGIN < 2 * FIRST_INTERVAL_NS


@given(milliseconds, milliseconds, milliseconds, st.booleans())
def test_a_duty_cycle_samples_exactly_its_share(on, off, duration, steady):
    found = intervals(Settings(duration_ns=duration, every_ns=on + off, for_ns=on), steady)
    cycles, rest = divmod(duration, on + off)
    assert sum(interval.end_ns - interval.start_ns for interval in found) == cycles * on + min(rest, on)
    assert all(before.then_pause == (before.end_ns < after.start_ns) for before, after in pairwise(found))
    assert all(
        0 < interval.end_ns - interval.start_ns < (1.2 + steady / 2) * INTERVAL_NS for interval in found
    )
    assert not any(interval.joins_next for interval in found if interval.then_pause)


@given(milliseconds)
def test_steady_attachments_end_their_windows_together_whenever_they_began(lag):
    ends, now = [], ORIGIN + lag
    while now < ORIGIN + 60 * SECOND:
        interval = next_interval(Settings(), ORIGIN + lag, now, first=False, steady=True)
        now = interval.end_ns
        ends += [] if interval.joins_next else [now // SECOND]
    assert ends[-4:] == [1272, 1278, 1284, 1290]
