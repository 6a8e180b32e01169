"""The property: an input gives a result or one of our own refusals, within caps on time and memory."""

import contextlib
import resource
import signal
import traceback
import warnings
from pathlib import Path

MOST_CPU_S = 5
MOST_MEMORY_BYTES = 512 * 2**20
"""On top of what the process held before."""


class TooSlowError(BaseException):
    """Not an Exception, so that the code under test does not swallow it."""


def _too_slow(*_):
    raise TooSlowError


@contextlib.contextmanager
def capped(cpu_s=MOST_CPU_S):
    """CPU time, so that a busy machine fails nothing. A warning, as of an overflow in NumPy, is a failure too."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    held_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (held_bytes + MOST_MEMORY_BYTES, limits[1]))
    handler = signal.signal(signal.SIGPROF, _too_slow)
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def accepts(target, data, folder):
    """False if it is refused. Whatever this raises is a crash."""
    try:
        with capped():
            target.read(data, folder)
    except target.refusals:
        return False
    return True


def kind_of(crash):
    """The same for crashes with one cause: the error, and the innermost function of ours."""
    frames = traceback.extract_tb(crash.__traceback__)
    place = next((frame for frame in reversed(frames) if "/opprofd/" in frame.filename), frames[-1])
    return f"{type(crash).__name__}-{Path(place.filename).stem}-{place.name.strip('<>')}"
