import json
import os
import ssl
import urllib.error
import urllib.request

import grpc
import psutil
import pytest
from google.protobuf.message_factory import GetMessageClass

from opprofd.client import Client, Credentials, make_settings
from opprofd.common.errors import DeniedError, LimitError, OpprofdError
from opprofd.protos.v1 import service_pb2
from tests.support.cli import Served, opprofd

SERVICE = service_pb2.DESCRIPTOR.services_by_name["ProfilerService"]
CONTROL = {"Attach", "Detach", "Trace", "Check", "Dump"}
OTHERS = ["/grpc.health.v1.Health/Check", "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def by_token(secured):
    with Served(*secured, "--metrics", "127.0.0.1:0", listen="127.0.0.1:0") as served:
        yield served


@pytest.fixture(scope="module")
def by_certificate(keys):
    flags = ["--tls-cert", keys / "server.crt", "--tls-key", keys / "server.key", "--tls-ca", keys / "ca.crt"]
    with Served(*flags, listen="127.0.0.1:0") as served:
        yield served


def statuses(daemon, keys, pid, token=None, identity=None):
    """The status of every RPC, each aimed at `pid` where it takes one."""
    pair = [identity.with_suffix(suffix).read_bytes() for suffix in (".key", ".crt")] if identity else []
    tls = grpc.ssl_channel_credentials((keys / "ca.crt").read_bytes(), *pair)
    requests = dict.fromkeys(OTHERS, b"")
    for method in SERVICE.methods:
        wanted = {"pid": pid, "pids": [pid], "all": True, "attachment_id": "none"}
        fields = {name: value for name, value in wanted.items() if name in method.input_type.fields_by_name}
        requests[f"/{SERVICE.full_name}/{method.name}"] = GetMessageClass(method.input_type)(
            **fields
        ).SerializeToString()
    found = {}
    with grpc.secure_channel(daemon.address, tls, [("grpc.enable_http_proxy", 0)]) as channel:
        for path, request in requests.items():
            call = channel.unary_stream(path)(
                request, 60, [("authorization", f"Bearer {token}")] if token else []
            )
            try:
                list(call)
            except grpc.RpcError:
                assert call.details()
            found[path if path in OTHERS else path.rpartition("/")[2]] = call.code()
    return found


def assert_untouched(daemon, job):
    assert psutil.Process(job.pid).num_threads() == 1
    assert not psutil.Process(daemon.pid).children()
    assert '"audit": "attach"' not in daemon.log and '"audit": "dump"' not in daemon.log
    job.finish()


def assert_read_only(found):
    assert {name for name, code in found.items() if code == Code.PERMISSION_DENIED} == CONTROL
    assert {found[name] for name in found.keys() - CONTROL - set(OTHERS)} == {Code.OK, Code.NOT_FOUND}
    assert found[OTHERS[0]] == Code.OK


def test_no_token_a_wrong_one_and_a_read_only_one_are_refused_on_every_rpc(by_token, keys, start_job):
    job = start_job("crowd.py", 0)
    for token in (None, "x" * 64, (keys / "control.token").read_text()[:-2]):
        assert set(statuses(by_token, keys, job.pid, token).values()) == {Code.UNAUTHENTICATED}
    assert_read_only(statuses(by_token, keys, job.pid, (keys / "read.token").read_text().strip()))
    assert_untouched(by_token, job)
    assert (keys / "read.token").read_text().strip() not in by_token.log
    assert '"refused"' in (by_token.state_dir / "refusals.log").read_text()
    assert '"refused"' not in (by_token.state_dir / "audit.log").read_text()


def test_certificates_carry_the_role_and_a_strangers_is_refused(by_certificate, keys, start_job, tmp_path):
    job = start_job("crowd.py", 0)
    opprofd("credentials", tmp_path)
    for identity in (None, tmp_path / "control"):
        assert set(statuses(by_certificate, keys, job.pid, identity=identity).values()) == {Code.UNAVAILABLE}
    assert_read_only(statuses(by_certificate, keys, job.pid, identity=keys / "read"))
    assert_untouched(by_certificate, job)
    control = [
        "--tls-ca",
        keys / "ca.crt",
        "--tls-cert",
        keys / "control.crt",
        "--tls-key",
        keys / "control.key",
    ]
    opprofd("detach", "--all", "--address", by_certificate.address, *control)
    wrong_ca = opprofd("top", "--address", by_certificate.address, "--tls-ca", tmp_path / "ca.crt", code=1)
    assert "TLS handshake" in wrong_ca.stderr


def test_tracing_needs_allow_trace(by_token, keys, start_job):
    job = start_job("crowd.py", 0)
    with Client(by_token.address, Credentials.from_files(keys / "control.token", keys / "ca.crt")) as client:
        for call in (lambda: client.attach(job.pid, make_settings(trace=True)), client.trace):
            with pytest.raises(DeniedError) as caught:
                call()
            assert "--allow-trace" in caught.value.remedy
    assert_untouched(by_token, job)


def test_metrics_take_the_same_token_and_tls(by_token, keys):
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=keys / "ca.crt"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    url = f"https://{by_token.metrics_address}/metrics"
    for headers in ({}, {"Authorization": "Bearer " + "x" * 64}):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            opener.open(urllib.request.Request(url, headers=headers))
    token = (keys / "read.token").read_text().strip()
    assert (
        b"opprofd_attachments"
        in opener.open(urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})).read()
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--listen 127.0.0.1:0", "--token-file"),
        ("--listen 0.0.0.0:0 --token-file {keys}/control.token", "--tls-cert"),
        ("--listen 127.0.0.1:0 --token-file {short}", "short enough to guess"),
        ("--token-file {keys}/read.token --read-token-file {keys}/read.token", "also a control token"),
        ("--tls-ca {keys}/ca.crt", "--tls-key"),
        ("--tls-cert {keys}/server.crt --tls-key {keys}/read.key", "TLS files cannot be used"),
        ("--metrics 127.0.0.1:0", "--metrics-open"),
    ],
)
def test_an_unsafe_configuration_is_refused_with_the_way_to_a_safe_one(keys, tmp_path, flags, words):
    (tmp_path / "short").write_text("secret")
    result = opprofd("serve", *flags.format(keys=keys, short=tmp_path / "short").split(), code=2)
    assert words in result.stderr and "opprofd credentials" in result.stderr


def test_credentials_are_private_and_never_overwritten(keys):
    before = {file: file.read_bytes() for file in keys.iterdir()}
    assert "already exists" in opprofd("credentials", keys, code=2).stderr
    assert all(
        file.read_bytes() == data and file.stat().st_mode & 0o077 == 0 for file, data in before.items()
    )


@pytest.mark.parametrize(
    "confinement", [("--allow-user", os.getuid() + 1), ("--allow-cgroup", "/no/such/group")]
)
def test_a_confined_daemon_neither_touches_nor_lists_other_processes(start_job, confinement):
    job = start_job("crowd.py", 0)
    with Served(*confinement) as daemon, Client(daemon.address) as client:
        for call in (client.attach, client.dump, client.check):
            with pytest.raises(DeniedError):
                call(job.pid)
        assert job.pid not in [candidate.process.pid for candidate in client.processes().processes]
        assert_untouched(daemon, job)


def test_limits_hold_and_each_action_is_audited(start_job):
    first, second = start_job("crowd.py", 0), start_job("crowd.py", 0)
    flags = ["--max-attachments", 1, "--max-subscribers", 1, "--allow-user", os.getuid(), "--allow-trace"]
    with Served(*flags) as daemon, Client(daemon.address) as client:
        attachment = client.attach(first.pid)
        stream = client.stream(attachment.id)
        next(stream)
        for call in (
            lambda: client.attach(second.pid),
            lambda: next(client.stream()),
            lambda: client.detach("x" * 100_000),
        ):
            with pytest.raises(OpprofdError) as caught:
                call()
            assert isinstance(caught.value, LimitError)
        client.trace(attachment.id)
        client.detach(attachment.id)
        lines = [json.loads(line) for line in (daemon.state_dir / "audit.log").read_text().splitlines()]
    assert [line["audit"] for line in lines] == ["attach", "trace", "detach", "end"]
    assert lines[0]["pids"] == [first.pid] and {line["attachment"] for line in lines} == {attachment.id}
    first.finish()
    second.finish()
