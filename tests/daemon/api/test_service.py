import json
import os
import signal
import stat
import subprocess
from itertools import islice, pairwise

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from opprofd.analysis.window import end_unix_ns
from opprofd.client import Client, make_settings
from opprofd.common.errors import NotFoundError, OpprofdError, UsageError
from opprofd.protos.v1 import service_pb2
from tests.support.cli import Served, opprofd, opprofd_json
from tests.support.needs import need_tool
from tests.support.running import Running

SERVICE = "opprofd.protos.v1.ProfilerService"


@pytest.fixture(scope="module")
def daemon():
    with Served() as served:
        yield served


def test_the_socket_is_private_healthy_and_not_taken_by_a_second_daemon(daemon):
    assert stat.S_IMODE(os.stat(daemon.address.removeprefix("unix:")).st_mode) & 0o077 == 0
    assert "already listens" in opprofd("serve", "--listen", daemon.address, code=1).stderr
    with grpc.insecure_channel(daemon.address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=SERVICE))
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_background_top_and_detach(daemon, start_job, tmp_path):
    job, at = start_job("numpy_loop.py"), ("--address", daemon.address)
    attachment_id = opprofd("attach", job.pid, "--background", *at).stdout.strip()
    assert attachment_id in opprofd("attach", job.pid, "--background", *at, code=1).stderr
    with Running("top", "--jsonl", "--json", "-o", tmp_path / "top.opprof", *at) as top:
        top.wait_for_reports(1)
        top.finish(signal_number=signal.SIGINT)
        report = top.reports()[-1]
    assert "opprofd" in opprofd("top", "-d", "0.2", *at).stdout
    assert [process["pid"] for process in report["processes"]] == [job.pid]
    assert report["nodes"][0]["up"]
    assert opprofd_json("report", tmp_path / "top.opprof")["operators"] == report["operators"] != []
    assert attachment_id in opprofd("detach", attachment_id, *at).stdout
    assert "no attachment" in opprofd("detach", attachment_id, *at, code=1).stderr
    job.finish()


def test_windows_abut_history_holds_them_and_a_late_stream_misses_none(daemon, start_job):
    job = start_job("numpy_loop.py")
    with Client(daemon.address) as client:
        attachment = client.attach(job.pid)
        early = [window for message in islice(client.stream(attachment.id), 2) for window in message.windows]
        assert [each.id for each in client.attachments()] == [attachment.id]
        late = client.stream(attachment.id, since_unix_ns=end_unix_ns(early[0]))
        windows = [early[0], *next(late).windows]
        client.detach(attachment.id)
        windows += [window for message in late for window in message.windows]
        stored = list(client.history(attachment.id))
    job.finish()
    assert [window.sequence for window in windows] == [window.sequence for window in stored]
    assert all(end_unix_ns(before) == after.start_unix_ns for before, after in pairwise(windows))
    assert windows[-1].last and [window.native for window in windows] == [window.native for window in stored]


def test_a_subscriber_gets_only_the_parts_it_asked_for(daemon, start_job):
    job = start_job("numpy_loop.py")
    with Client(daemon.address) as client:
        attachment = client.attach(job.pid, make_settings(duration=1.5))
        windows = [
            w for message in client.stream(attachment.id, [service_pb2.PART_PHASES]) for w in message.windows
        ]
    job.finish()
    assert any(window.python.phases for window in windows)
    assert not any(w.python.stacks or w.stack_table.stacks or w.HasField("native") for w in windows)


def test_errors_come_back_as_their_kind_with_the_remedy(daemon):
    with Client(daemon.address) as client:
        for kind, call in [
            (UsageError, lambda: client.attach([])),
            (UsageError, lambda: client.attach(-1)),
            (UsageError, lambda: client.attach(2**22, service_pb2.Settings(rate_hz=float("nan")))),
            (NotFoundError, lambda: client.attach(2**22 + 1)),
            (NotFoundError, lambda: client.detach("nothing")),
            (NotFoundError, lambda: list(client.stream("nothing"))),
            (NotFoundError, lambda: client.events("nothing")),
        ]:
            with pytest.raises(OpprofdError) as caught:
                call()
            assert type(caught.value) is kind and caught.value.remedy


@pytest.mark.external
def test_grpcurl_lists_and_streams_by_reflection_alone(daemon, start_job):
    def grpcurl(*args, data=None):
        flags = ["-d", json.dumps(data)] if data else []
        command = [
            need_tool("grpcurl"),
            "-plaintext",
            *flags,
            daemon.address.replace("unix:", "unix://"),
            *args,
        ]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert {SERVICE, "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    job = start_job("numpy_loop.py")
    request = {"pids": [job.pid], "settings": {"duration_ns": 3 * 10**9}}
    attachment = json.loads(grpcurl(f"{SERVICE}/Attach", data=request))["attachment"]
    streamed = grpcurl(
        f"{SERVICE}/StreamWindows", data={"attachment_id": attachment["id"], "since_unix_ns": 0}
    )
    job.finish()
    assert all(words in streamed for words in ("matmul", "multiply", "the duration is over"))
