"""What the scale benchmark times in a fresh process, so that peak memory and caches are the stage's own.

python -m tests.benchmarks.scale_stages read RECORDING
python -m tests.benchmarks.scale_stages follow RECORDING MINUTES OUTPUT
"""

import itertools
import json
import sys
import time
from pathlib import Path

import opprofd.analysis.exports.html  # noqa: F401  (so that importing is not measured)
from opprofd.analysis.exports.formats import Export
from opprofd.analysis.loading import load
from opprofd.analysis.recording import RecordingWriter
from opprofd.analysis.report import build_report
from opprofd.client import Collector
from opprofd.daemon.attachment.schedule import INTERVAL_NS
from opprofd.daemon.linux import procfs
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from opprofd.protos.v1.window_pb2 import Window

_INTERVALS_A_MINUTE = 30
_WORKER_EVERY = 10
_RESET_PEAK = "5"


def read(path):
    profile = load([path])
    profile.report.to_json()
    for suffix in ("html", "pprof"):
        Export(f"{path}.{suffix}", suffix).write(profile)


def follow(path, minutes, output):
    """What `attach` does with a job's windows, here real ones played in a loop, with a new worker every 20 s."""
    played = itertools.cycle([window for _, window in load([path]).windows()])
    collector, start_ns = Collector(), time.time_ns()
    with RecordingWriter(output, is_latest=False) as recording:
        for sequence in range(1, int(minutes) * _INTERVALS_A_MINUTE + 1):
            window = next(played)
            window.sequence, window.duration_ns = sequence, INTERVAL_NS
            window.start_unix_ns = start_ns + sequence * INTERVAL_NS
            windows = [window] if sequence % _WORKER_EVERY else [window, _as_brief_worker(window)]
            recording.add(windows)
            for one in windows:
                collector.add_window(one)
    began_s = time.process_time()
    build_report(collector.totals.windows(), collector.history.latest(12))
    return {"one redraw, CPU s": time.process_time() - began_s}


def _as_brief_worker(model):
    window = Window()
    window.CopyFrom(model)
    window.last, window.process.role, window.process.parent_pid = True, ROLE_WORKER, model.process.pid
    window.process.pid += window.sequence
    return window


def _status_mb(name):
    return procfs.read_status("self").number(name) * 1024 / 1e6


def main():
    stage, label = {"read": (read, "report"), "follow": (follow, "client")}[sys.argv[1]]
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before_mb, began_s = _status_mb("VmRSS"), time.process_time()
    more = stage(*sys.argv[2:]) or {}
    cpu_s, added_mb = time.process_time() - began_s, _status_mb("VmHWM") - before_mb
    print(json.dumps({f"{label}, CPU s": cpu_s, f"{label}, MB": added_mb, **more}))


if __name__ == "__main__":
    main()
