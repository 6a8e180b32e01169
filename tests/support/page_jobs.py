"""Made-up jobs for the page, whose breakdown is known at each time and on each rank."""

import random

from opprofd.common.units import MS
from tests.support.made_windows import INTERVAL_NS, START_NS
from tests.support.stepping_windows import BATCH, FORWARD, REDUCE, stepping

START_MS = START_NS // MS


def nth(index, draft):
    window = draft.window
    window.sequence, window.start_unix_ns = index + 1, START_NS + index * INTERVAL_NS
    return window


def slows_down(windows=20):
    """Steps take 100 ms, a tenth of it waiting for data. From half way they take 200 ms, and wait 55%."""
    before = (("aten::mm", FORWARD, 1800), ("poll", BATCH, 200)), 100
    after = (("aten::mm", FORWARD, 900), ("poll", BATCH, 1100)), 200
    return [nth(i, stepping(*(before if 2 * i < windows else after))) for i in range(windows)]


def with_straggler(ranks, slow, windows=8):
    """Each rank works for about half of a step. From half way, `slow` works for 90% of it."""
    chance, made = random.Random(0), []
    for i in range(windows):
        for rank in range(ranks):
            work_ms = 1800 if rank == slow and 2 * i >= windows else chance.randint(980, 1020)
            parts = ("aten::mm", FORWARD, work_ms), ("futex", REDUCE, 2000 - work_ms)
            made.append(nth(i, stepping(parts, pid=100 + rank, rank=rank)))
    return made
