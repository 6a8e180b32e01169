"""The child process of `parsing.Parser`. Its arguments are pairs of descriptors: a trace and its notes."""

import contextlib
import os
import resource
import signal
import sys
import time

import msgspec

from opprofd.analysis.traces import summarize
from opprofd.analysis.traces.capture import read_capture
from opprofd.daemon.sources.base import as_expected_error
from opprofd.daemon.sources.trace.parsing import MAX_MEMORY_BYTES, OUT_OF_MEMORY, TIMEOUT_S, Parsed

_NICENESS = 5


def parse(trace: int, notes: int) -> Parsed:
    try:
        with os.fdopen(trace, "rb") as trace_file, os.fdopen(notes, "rb") as notes_file:
            events = read_capture(trace_file, notes_file)
        return Parsed(summarize(events).SerializeToString(), events.encode())
    except MemoryError:
        return Parsed(cause=OUT_OF_MEMORY, remedy="trace fewer steps")
    except Exception as error:
        failure = as_expected_error(error, "reading a trace")
        return Parsed(cause=failure.cause, remedy=failure.remedy)


def main() -> None:
    signal.alarm(TIMEOUT_S)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.nice(_NICENESS)
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    descriptors = list(map(int, sys.argv[1:]))
    results, spent_ns = [], 0
    for trace, notes in zip(descriptors[::2], descriptors[1::2], strict=True):
        results.append(parse(trace, notes))
        results[-1].cpu_ns = time.process_time_ns() - spent_ns
        spent_ns += results[-1].cpu_ns
    sys.stdout.buffer.write(msgspec.msgpack.encode(results))


if __name__ == "__main__":
    main()
