"""State folders filled with given windows, as a daemon would have left them, and real daemons that serve them."""

import sys
from contextlib import closing
from itertools import groupby

from opprofd.analysis.recording import NodeHistory
from opprofd.analysis.window import end_unix_ns
from opprofd.analysis.window.sequences import shift_clock
from opprofd.common.units import SECOND
from opprofd.daemon.node.jobs import Jobs
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window
from tests.support.cli import Served

KEEP_OLD = ("--history-age", "3650d")
_SKEWED = (
    "import runpy, sys, time; real = time.time_ns; time.time_ns = lambda: real() + {}; "
    "del sys.argv[:3]; runpy.run_module('opprofd', run_name='__main__')"
)


def of_job(window, job, user="alice", host="n1", uid=None):
    window.host, window.process.job.id, window.process.job.user = host, job, user
    window.process.labels["user"] = user
    if uid is not None:
        window.process.owner_uid = uid
    return window


def store(state_dir, windows, verdict=None, events=(), ahead_ns=0):
    """Adds one file to the history. The windows are of one host, whose clock is `ahead_ns` ahead."""
    with closing(NodeHistory(state_dir, 2**40, 3650 * 86400 * SECOND)) as history:
        jobs = Jobs(windows[0].host, history.attachments)
        ordered = sorted(windows, key=lambda w: (end_unix_ns(w), w.attachment_id))
        for (attachment_id, _), interval in groupby(ordered, lambda w: (w.attachment_id, w.sequence)):
            message = StreamWindowsResponse(attachment_id=attachment_id, windows=interval, verdict=verdict)
            if ahead_ns:
                shift_clock(message, ahead_ns)
            history.add(message.windows, jobs.observe(message))
        for capture_id, data in events:
            history.add_events(capture_id, data)
        assert history.problem is None
    return state_dir


def serve_history(state_dir, *flags, ahead_ns=0, **options):
    launcher = [sys.executable, "-c", _SKEWED.format(ahead_ns)] if ahead_ns else ()
    return Served(*KEEP_OLD, *flags, state_dir=state_dir, launcher=launcher, **options)


def copied(window):
    return Window.FromString(window.SerializeToString())
