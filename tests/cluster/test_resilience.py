import json
import shlex
import signal
import sys
import time
from pathlib import Path

import grpc
import psutil
import pytest

from opprofd.analysis.window import end_unix_ns
from opprofd.client import Client, Fleet, make_settings
from opprofd.common.units import SECOND
from opprofd.daemon.api.hub import QUEUE_MESSAGES
from opprofd.protos.v1.service_pb2 import StreamWindowsRequest
from opprofd.protos.v1.service_pb2_grpc import ProfilerServiceStub
from tests.support.cli import Served, opprofd
from tests.support.jobs import wait_until
from tests.support.needs import need_root
from tests.support.running import Running


def test_sigterm_detaches_cleanly_and_a_restart_resumes_only_what_still_runs(start_job, tmp_path):
    lasting, ending = start_job("crowd.py", 0), start_job("crowd.py", 0)
    with Served(state_dir=tmp_path / "state") as daemon, Client(daemon.address) as client:
        attachment = client.attach(lasting.pid, make_settings(rate=20))
        client.attach(ending.pid)
        stream = client.stream(attachment.id)
        next(stream)
        helpers = psutil.Process(daemon.pid).children()
        daemon.process.terminate()
        last = list(stream)[-1]
        assert daemon.process.wait() == 0
    assert last.end_reason == "the daemon is stopping" and last.windows[-1].last
    assert not psutil.wait_procs(helpers, timeout=30)[1]
    ending.finish()
    with Served(state_dir=tmp_path / "state") as daemon, Client(daemon.address) as client:
        (resumed,) = client.attachments()
        window = next(client.stream(attachment.id, since_unix_ns=last.end_unix_ns)).windows[0]
    assert (resumed.id, resumed.settings.rate_hz) == (attachment.id, 20)
    assert window.sequence > last.sequence
    lasting.finish()


def test_a_client_that_stops_reading_costs_others_nothing_and_learns_of_its_gap(start_job, tmp_path):
    job = start_job("crowd.py", 100)
    small_buffers = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with (
        Served("--metrics", "127.0.0.1:0", "--metrics-open") as daemon,
        Client(daemon.address) as client,
        grpc.insecure_channel(daemon.address, small_buffers) as channel,
    ):
        stalled = ProfilerServiceStub(channel).StreamWindows(StreamWindowsRequest())
        stalled.initial_metadata()
        attachment = client.attach(job.pid, make_settings(every=0.15, for_=0.1, rate=50))
        read = []
        for message in client.stream(attachment.id):
            read.append(message)
            if len(read) > QUEUE_MESSAGES and daemon.metric("opprofd_stream_dropped_windows_total"):
                client.detach_all()
        late = [next(stalled)]
        while not late[-1].end_reason:
            late.append(next(stalled))
    job.finish()
    missed = sum(message.dropped_windows for message in late)
    assert missed > 0 and not any(message.dropped_windows for message in read)
    assert sum(len(message.windows) for message in late) + missed == sum(
        len(message.windows) for message in read
    )


@pytest.mark.privileged
def test_the_stream_goes_on_when_the_daemons_disk_fills(start_job, tmp_path):
    need_root()
    job = start_job("numpy_loop.py")
    mount = f'mount -t tmpfs -o size=1m,mode=700 none {shlex.quote(str(tmp_path))} && exec "$@"'
    launcher = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    flags = ["--metrics", "127.0.0.1:0", "--metrics-open"]
    with Served(*flags, state_dir=tmp_path, launcher=launcher) as daemon, Client(daemon.address) as client:
        with pytest.raises(OSError, match="No space"):
            Path(f"/proc/{daemon.pid}/root{tmp_path}/filler").write_bytes(bytes(2**21))
        stream = client.stream(client.attach(job.pid).id)
        assert all(next(stream).windows[0].python.stacks for _ in range(2))
        assert daemon.metric("opprofd_history_healthy") == 0
        wait_until(lambda: "history: " in daemon.log, "the daemon to say so")
    job.finish()


def test_a_node_whose_clock_is_an_hour_ahead_is_put_on_ours(start_job):
    skewed = "import runpy, sys, time; real = time.time_ns; time.time_ns = lambda: real() + 3600 * 10**9; "
    skewed += "del sys.argv[:3]; runpy.run_module('opprofd', run_name='__main__')"
    job = start_job("crowd.py", 0)
    with Served(launcher=[sys.executable, "-c", skewed]) as daemon, Fleet([daemon.address]) as fleet:
        fleet.follow()
        (node,) = fleet.nodes
        wait_until(lambda: node.up, "the node")
        before_ns = time.time_ns()
        node.client.attach(job.pid)
        window = fleet.next_update(60).message.windows[0]
        assert before_ns - SECOND < window.start_unix_ns < end_unix_ns(window) < time.time_ns() + SECOND
        assert node.clock_offset_ns == pytest.approx(3600 * SECOND, abs=SECOND)
    job.finish()


def test_the_shortest_top_tells_a_live_node_from_a_dead_one():
    with Served() as daemon:
        both = ["--address", daemon.address, "--address", f"unix:{daemon.folder}/gone"]
        live, gone = json.loads(opprofd("top", "-d", "1ms", "--json", *both).stdout)["nodes"]
    assert live["up"] and not gone["up"] and "no daemon answers" in gone["error"]


def test_a_node_that_is_down_is_shown_and_the_rest_go_on(start_job):
    job = start_job("crowd.py", 0)
    with Served() as daemon:
        both = ["--address", daemon.address, "--address", f"unix:{daemon.folder}/gone"]
        opprofd("attach", job.pid, "--background", *both[:2])
        with Running("top", "--jsonl", "--json", *both) as top:
            top.wait_until(lambda: top.reports() and "gone is down" in top.stderr, "news of both nodes")
            top.finish(signal_number=signal.SIGINT)
            report = top.reports()[-1]
        assert "1 of 2 daemons failed" in opprofd("detach", "--all", *both, code=1).stderr
        assert "nothing" in opprofd("detach", "--all", *both[:2]).stdout
        assert "no daemon answers" in opprofd("top", *both[2:], code=1).stderr
    assert [node["up"] for node in report["nodes"]] == [True, False]
    assert [process["pid"] for process in report["processes"]] == [job.pid]
    job.finish()
