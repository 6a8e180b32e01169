"""Sharing lockable memory and descriptors among all of the daemon's rings.

The kernel limits both by user, so when one process runs short, all make do with smaller rings.
"""

import resource

from opprofd.common.units import MS
from opprofd.daemon.sources.native.perf.event import SMALLEST_RING, EventConfig, NoRingError, Ring

_USUAL_SMALLEST_RING = 128 << 10
_LARGEST_RING = 4 << 20
_BYTES_PER_PROCESS = 8 << 20
# A ring is read when it is half full. The other half outlasts the loading of a large library's symbols.
_RING_HOLDS_NS = 600 * MS


class RingMemory:
    def __init__(self) -> None:
        self.rings: set[Ring] = set()
        self.largest = _LARGEST_RING

    def forget_old_shortage(self) -> None:
        if not self.rings:
            self.largest = _LARGEST_RING

    def size_for(self, config: EventConfig, busy_threads: int) -> int:
        wanted = min(config.stack_bytes * _RING_HOLDS_NS // config.period, _BYTES_PER_PROCESS // busy_threads)
        return min(max(1 << (wanted - 1).bit_length(), _USUAL_SMALLEST_RING), self.largest)

    def has_spare_descriptors(self) -> bool:
        """A ring takes two, and half of all are left to the rest of the daemon."""
        return 4 * len(self.rings) < resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def has_plenty(self) -> bool:
        return self.largest == _LARGEST_RING and self.has_spare_descriptors()

    def is_shrinking(self) -> bool:
        return any(ring.size > self.largest for ring in self.rings)

    def open(self, tid: int, config: EventConfig, size: int) -> Ring:
        """Raises NoRingError if there is no room until the other rings have shrunk to `largest`."""
        while True:
            try:
                ring = Ring(tid, config, size)
            except NoRingError:
                # Halving the biggest rings makes room, so none need shrink further than that.
                biggest = max([size, *(ring.size for ring in self.rings)])
                self.largest = max(min(self.largest, biggest // 2), SMALLEST_RING)
                if size <= self.largest:
                    raise
                size = self.largest
            else:
                self.rings.add(ring)
                return ring

    def close(self, ring: Ring) -> None:
        ring.close()
        self.rings.discard(ring)


RING_MEMORY = RingMemory()
