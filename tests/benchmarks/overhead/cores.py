"""One core for the job, and another for whatever watches it."""

import contextlib
import os

_ALLOWED = sorted(os.sched_getaffinity(0))
JOB, PROFILER = _ALLOWED[0], _ALLOWED[-1]


@contextlib.contextmanager
def on(core):
    """Moves the calling thread. The threads and processes that it starts meanwhile stay there."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def move(pid, core):
    for tid in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(tid), {core})
