"""Time and memory at the usual size and at ten times that, in five dimensions. Exits with 1 if any grows faster.

    python -m tests.benchmarks.scale [threads] [depth] [stacks] [shapes] [duration]

A real daemon profiles a real job at a fixed rate, so that the CPU budget hides nothing. "Daemon" includes py-spy
and the trace's reader; "report" is the verdict, the JSON, the HTML page and pprof. The cost of starting, and the
memory held when idle, are left out: they would flatter every ratio.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from opprofd.analysis.loading import load
from opprofd.analysis.recording import RecordingWriter
from opprofd.analysis.traces.summary.operators import MAX_CALLS
from opprofd.client import Client
from opprofd.common.settings import make_settings
from opprofd.daemon.sources.python.formats import MOST_FRAMES
from opprofd.daemon.sources.python.tally import MOST_ROWS
from tests.benchmarks.measuring import tree_cpu_s, verdict
from tests.soaks.growth import MB, holdings
from tests.support.cli import Served
from tests.support.jobs import Job

FACTOR = 10
NOISE = 1.15
"""A cost that is exactly proportional measures up to this much more."""
_WARM_UP_INTERVALS, _MEASURED_INTERVALS, _MOST_INTERVALS = 2, 3, 60
_USUAL_MINUTES = 60


class Dimension(NamedTuple):
    usual: int
    rate_hz: int
    seen: Callable
    """How much of the input the report holds."""
    cap: str = ""


DIMENSIONS = {
    "threads": Dimension(
        32, 50, lambda report: len({row.thread for row in report.stacks}), f"{MOST_ROWS} rows a window"
    ),
    "depth": Dimension(
        40,
        50,
        lambda report: max((len(row.frames) for row in report.stacks), default=0),
        f"{MOST_FRAMES} frames",
    ),
    "stacks": Dimension(100, 500, lambda report: len(report.stacks), f"{MOST_ROWS} rows a window"),
    "shapes": Dimension(
        1000, 50, lambda report: len({str(row.shapes) for row in report.calls}), f"{MAX_CALLS} rows a trace"
    ),
}


def profile(name, size, path):
    job = Job("scaled.py", name, size)
    try:
        with Served("--allow-trace") as daemon, Client(daemon.address) as client:
            idle_mb, process = holdings(daemon.pid)["memory, MB"], psutil.Process(daemon.pid)
            with _watching_memory(process) as sizes_mb, RecordingWriter(path, is_latest=False) as recording:
                cpu_s = _record(client, process, job.pid, name, recording)
        job.finish()
    finally:
        job.kill()
    report = load([path]).report
    [python] = [row for row in report.sources if row.name == "python"]
    # A sampler that falls behind must not look cheap. A trace's cost does not depend on that.
    kept_up = 1 if name == "shapes" else python.samples / python.expected
    return {
        "in the report": DIMENSIONS[name].seen(report),
        "daemon, CPU s for the samples asked for": cpu_s / kept_up,
        "daemon, MB": max(sizes_mb) - idle_mb,
        **_read(path),
    }


def _record(client, daemon, pid, name, recording):
    """Returns the CPU time of the measured intervals, and of one trace if there are shapes to see."""
    settings = make_settings(rate=DIMENSIONS[name].rate_hz)
    attachment, awaits_trace = client.attach(pid, settings), name == "shapes"
    for message in client.stream(attachment.id):
        if message.sequence == _WARM_UP_INTERVALS:
            began_s = tree_cpu_s(daemon)
            if awaits_trace:
                client.trace(attachment.id, steps=2)
        elif message.sequence > _WARM_UP_INTERVALS:
            recording.add(message.windows)
            awaits_trace &= not any(window.traced.captures for window in message.windows)
            if message.sequence >= _WARM_UP_INTERVALS + _MEASURED_INTERVALS and not awaits_trace:
                return tree_cpu_s(daemon) - began_s
        assert message.sequence < _MOST_INTERVALS, [window.sources for window in message.windows]
    raise AssertionError(f"the attachment ended: {message.end_reason}")


@contextlib.contextmanager
def _watching_memory(process):
    sizes_mb, done = [], threading.Event()

    def watch():
        while not done.wait(0.05):
            with contextlib.suppress(OSError, KeyError, psutil.Error):  # a child has just ended
                family = [process, *process.children(recursive=True)]
                sizes_mb.append(sum(holdings(member.pid)["memory, MB"] for member in family))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield sizes_mb
    finally:
        done.set()
        watcher.join()


def replay(source, minutes, path):
    followed = _stage("follow", source, minutes, path)
    return {"in the report": round(load([path]).report.duration_ms / 60_000), **followed, **_read(path)}


def _read(path):
    return {"recording, MB": path.stat().st_size / MB, **_stage("read", path)}


def _stage(*args):
    command = [sys.executable, "-m", "tests.benchmarks.scale_stages", *map(str, args)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare(title, usual, large):
    """Prints both, and returns whether every cost kept within the factor."""
    print(f"\n{title:52}{'usual':>9}{f'{FACTOR}x':>9}{'ratio':>7}")
    all_met = True
    for figure in usual:
        ratio = large[figure] / usual[figure]
        # If little more of the input arrived, the other ratios would prove nothing.
        met = ratio >= FACTOR / 3 if figure == "in the report" else ratio <= FACTOR * NOISE
        verdict(f"{figure:44}{usual[figure]:9.4g}{large[figure]:9.4g}{ratio:7.1f}", met)
        all_met &= met
    return all_met


def measure(name, folder):
    if name == "duration":
        source = folder / f"threads-{DIMENSIONS['threads'].usual}.opprof"
        if not source.exists():
            profile("threads", DIMENSIONS["threads"].usual, source)
        sizes = _USUAL_MINUTES, FACTOR * _USUAL_MINUTES
        figures = [replay(source, size, folder / f"{name}-{size}.opprof") for size in sizes]
        return compare("duration: {} and {} minutes".format(*sizes), *figures)
    sizes = DIMENSIONS[name].usual, FACTOR * DIMENSIONS[name].usual
    figures = [profile(name, size, folder / f"{name}-{size}.opprof") for size in sizes]
    return compare(f"{name}: {sizes[0]} and {sizes[1]}; cap {DIMENSIONS[name].cap}", *figures)


def main():
    names = [*DIMENSIONS, "duration"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "dimensions", nargs="*", metavar="DIMENSION", help=f"{', '.join(names)}; by default all"
    )
    chosen = parser.parse_args().dimensions or names
    if unknown := set(chosen) - set(names):
        parser.error(f"there is no dimension named {min(unknown)}: choose from {', '.join(names)}")
    with tempfile.TemporaryDirectory(prefix="opprofd-benchmark-") as folder:
        results = [measure(name, Path(folder)) for name in names if name in chosen]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
