"""Runs a daemon through a week of windows on a fast clock: see fast_daemon.py."""

import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from opprofd.analysis.recording import RecordingWriter, files
from opprofd.analysis.settings import make_settings
from opprofd.analysis.units import SECOND
from opprofd.analysis.windows import end_unix_ns
from opprofd.client import Client
from opprofd.daemon.schedule import INTERVAL_NS
from tests.soaks.growth import MB, Readings, holdings, require_flat
from tests.soaks.trainee import Trainee, start_server
from tests.support.cli import Served

FEWEST_DAYS = 0.01
_DAY_S = 86400
_READINGS = 280
_HISTORY_SHARE = 0.2
"""Of the run, so that the history is full before the second quarter."""
_MEMORY_SLACK_MB = 8
_DISK_SLACK = 0.1
"""The history loses an eighth at a time."""


def soak(days):
    """Returns what was streamed. Any loss or growth is an AssertionError."""
    duration_s = days * _DAY_S
    history_s = _HISTORY_SHARE * duration_s
    flags = ["--metrics", "127.0.0.1:0", "--metrics-open", "--history-age", f"{history_s:f}"]
    with tempfile.TemporaryDirectory(prefix="opprofd-soak-") as folder:
        _record_real_windows(Path(folder, "real.opprof"))
        launcher = [sys.executable, "-m", "tests.soaks.fast_daemon", Path(folder, "real.opprof")]
        with Served(*flags, launcher=launcher) as daemon, Client(daemon.address) as client:
            began_s = time.monotonic()
            readings, seen, last = _follow(daemon, client, duration_s)
            _check_history(client, last, history_s)
            assert daemon.metric("opprofd_history_lost_windows_total") == 0
            cpu_s = sum(psutil.Process(daemon.pid).cpu_times()[:2])
    print(f"\n{days:g} days took {time.monotonic() - began_s:.0f} s, and {cpu_s:.0f} s of the daemon's CPU:")
    print(*(f"{count:8} {what}" for what, count in seen.items()), sep="\n")
    assert last.sequence >= 0.9 * duration_s * SECOND / INTERVAL_NS, "intervals are missing"
    assert seen["captures"] and seen["intervals with a verdict"] and seen["windows with a step time"]
    allowed = {
        "daemon: descriptors": 4,  # a history file may be between two readings
        "daemon: threads": 2,
        "daemon: mappings": 16,
        "daemon: memory, MB": _MEMORY_SLACK_MB,
        "daemon: disk, MB": _DISK_SLACK * seen["MB on disk at most"],
    }
    require_flat(readings.trends(allowed))
    return seen


def _record_real_windows(path):
    """Whole ones: two that were only sampled, and one that was traced."""
    server = start_server()
    try:
        job = Trainee(server, 0)
        with Client() as client, RecordingWriter(path, is_latest=False) as recording:
            attachment = client.attach(job.pid, make_settings(trace=True, trace_every="1h", rate=50))
            kept = Counter()
            for message in client.stream(attachment.id):
                for window in message.windows:
                    if message.sequence > 1 or window.traced.captures:
                        kept[bool(window.traced.captures)] += 1
                        recording.add([window])
                    for capture in window.traced.capture_series:
                        recording.add_events(capture.id, client.events(capture.id))
                if kept[True] and kept[False] >= 2:
                    break
                assert message.sequence < 60, f"tracing gave nothing: {message.windows[0].sources}"
    finally:
        server.kill()


def _follow(daemon, client, duration_s):
    readings, seen = Readings(), Counter()
    attachment = client.attach(
        os.getpid(), make_settings(duration=duration_s)
    )  # the stand-in ignores the PID
    stalled = client.stream()
    next(stalled)  # a subscriber that reads no more must not cost more and more
    for message in client.stream(attachment.id):
        seen["windows"] += len(message.windows)
        seen["windows that this subscriber missed"] += message.dropped_windows
        seen["processes"] += sum(window.last for window in message.windows)
        seen["captures"] += sum(window.traced.captures for window in message.windows)
        seen["windows with a step time"] += sum(window.HasField("steps") for window in message.windows)
        seen["intervals with a verdict"] += bool(message.verdict.outcome)
        passed_s = (message.end_unix_ns - attachment.start_unix_ns) / SECOND
        if passed_s >= duration_s * seen["scrapes"] / _READINGS and not message.end_reason:
            daemon.metric("opprofd_attachments")
            disk_mb = sum(map(files.size_of, daemon.state_dir.rglob("*.*"))) / MB
            readings.add("daemon", holdings(daemon.pid) | {"disk, MB": disk_mb})
            seen["MB on disk at most"] = max(seen["MB on disk at most"], round(disk_mb, 1))
            if seen["scrapes"] % 10 == 0:
                print(f"day {passed_s / _DAY_S:5.2f} {readings.latest()}", flush=True)
            seen["scrapes"] += 1
    stalled.close()
    assert message.end_reason == "the duration is over", message.end_reason
    return readings, seen, message


def _check_history(client, last, history_s):
    """Flat must not mean empty."""
    oldest = next(client.history())
    assert 0.9 * history_s < (last.end_unix_ns - end_unix_ns(oldest)) / SECOND <= history_s
    newest = list(client.history(since_unix_ns=last.end_unix_ns - 60 * SECOND))
    assert newest[-1].sequence == last.sequence
