"""The size of an hour's recording, and the time that `report` takes on a day's.

    python -m tests.benchmarks.recordings [--seconds 30] [--hours 24] [--recording FILE]

The demo job is recorded at the default rates, and its windows are replayed on a longer clock. Replaying meets
no new stacks, so the size also counts the rate at which they still came in the run's second half.
"""

import argparse
import itertools
import os
import resource
import tempfile
import time
from pathlib import Path

from opprofd.analysis.loading import load
from opprofd.analysis.recording import RecordingWriter
from opprofd.analysis.window.stacks import decode_stacks
from opprofd.common.units import SECOND
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from tests.support.cli import opprofd

HOUR_NS = 3600 * SECOND
MOST_MB_AN_HOUR = 10
MOST_S_FOR_A_DAY = 5
ROW_AND_INDEX_BYTES = 30
BYTES_A_FRAME = 2


def replay(windows, path, hours):
    """Returns the writer's CPU time as a share of the time recorded."""
    now_ns = start_ns = windows[0].start_unix_ns
    cpu_s = time.process_time()
    with RecordingWriter(path) as writer:
        for sequence, window in enumerate(itertools.cycle(windows), 1):
            window.sequence, window.start_unix_ns = sequence, now_ns
            writer.add([window])
            now_ns += window.duration_ns
            if now_ns - start_ns >= hours * HOUR_NS:
                break
    assert writer.problem is None, writer.problem
    return (time.process_time() - cpu_s) / (hours * 3600)


def new_stack_bytes_an_hour(windows):
    halves = windows[: len(windows) // 2], windows[len(windows) // 2 :]
    early, late = ({stack for w in half for stack in decode_stacks(w.stack_table)} for half in halves)
    size = sum(ROW_AND_INDEX_BYTES + BYTES_A_FRAME * len(stack) for stack in late - early)
    return size * HOUR_NS / sum(window.duration_ns for window in halves[1])


def time_report(path):
    """Wall and CPU seconds."""
    cpu_s, wall_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
    opprofd("report", path)
    return time.monotonic() - wall_s, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_s


def verdict(is_met):
    return "met" if is_met else "MISSED"


def measure(folder, flags):
    source = flags.recording or folder / "real.opprof"
    if not flags.recording:
        opprofd("demo", "-d", flags.seconds, "-o", source)
    windows = [w for _, w in load([source]).windows() if w.process.role == ROLE_TRAINER]
    windows = windows[len(windows) // 3 : -1]  # without the imports
    samples = sum(
        status.samples for w in windows for status in w.sources if status.name in ("python", "native")
    )
    stacks = sum(len(w.stack_table.stacks) for w in windows)
    print(
        f"{len(windows)} real windows, each with {samples // len(windows)} samples and {stacks // len(windows)} stacks"
    )

    results = []
    for hours in (1, flags.hours):
        path = folder / f"{len(results)}.opprof"
        share = replay(windows, path, hours)
        results.append((path.stat().st_size / 1e6, *time_report(path)))
        print(
            "{:g} h: {:.1f} MB, report {:.2f} s ({:.2f} s of CPU);".format(hours, *results[-1]),
            f"writing takes {share:.2%} of a core",
        )

    (hour_mb, hour_s, _), (day_mb, day_s, _) = results
    total_mb = hour_mb + new_stack_bytes_an_hour(windows) / 1e6
    plain_mb = sum(w.ByteSize() for w in windows) * HOUR_NS / sum(w.duration_ns for w in windows) / 1e6
    print(
        f"an hour, new stacks included: {total_mb:.1f} MB, {total_mb / plain_mb:.2f} of the windows' own size;",
        f"at most {MOST_MB_AN_HOUR} MB: {verdict(total_mb <= MOST_MB_AN_HOUR)}",
    )
    if flags.hours >= 24:
        print(f"report on {flags.hours:g} h under {MOST_S_FOR_A_DAY} s: {verdict(day_s < MOST_S_FOR_A_DAY)}")
    print(
        f"{day_mb / hour_mb:.1f} times the size takes {day_s / hour_s:.1f} times as long:",
        verdict(day_s / hour_s <= day_mb / hour_mb),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=30, help="how long to record the real job")
    parser.add_argument("--hours", type=float, default=24, help="the length of the long recording")
    parser.add_argument("--recording", type=Path, help="replay this in place of a new one")
    with tempfile.TemporaryDirectory(prefix="opprofd-benchmark-") as folder:
        os.environ["XDG_STATE_HOME"] = folder
        measure(Path(folder), parser.parse_args())


if __name__ == "__main__":
    main()
