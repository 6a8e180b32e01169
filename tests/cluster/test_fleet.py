"""Reaching many daemons: behind one name, with the wrong token, with few descriptors, and without answers."""

import contextlib
import json
import signal
import socket

import pytest

from opprofd.client import Collector, Credentials, Fleet
from opprofd.common.errors import UnauthenticatedError, UnreachableError
from tests.support.cli import Served, opprofd, opprofd_json
from tests.support.jobs import wait_until
from tests.support.needs import need_root, need_tool
from tests.support.running import Running

SERVICE = "opprofd.monitoring.svc"


@pytest.fixture(scope="module")
def guarded(keys):
    with Served("--token-file", keys / "control.token", listen="127.0.0.1:0") as daemon:
        yield daemon


def test_a_wrong_token_raises_its_cause_and_is_sent_once(guarded):
    wrong = Credentials("a-token-that-no-daemon-has")
    with Fleet([guarded.address], wrong) as fleet:
        with pytest.raises(UnauthenticatedError):
            Collector(fleet.stream(600))
        asked, (node,) = [], fleet.nodes
        node.synchronize = lambda: asked.append(1) or node.client.info()
        fleet.follow()
        assert fleet.next_update(2.5) is None and len(wait_until(lambda: asked, "the first call")) == 1


def test_a_report_on_a_fleets_stream_names_its_nodes(guarded, keys):
    right, gone = Credentials.from_files(keys / "control.token"), f"unix:{guarded.folder}/gone"
    with Fleet([guarded.address, gone], right) as fleet:
        live, dead = Collector(fleet.stream(0.001)).report().nodes
    assert (live.address, live.up, dead.address, dead.up) == (guarded.address, True, gone, False)
    assert "no daemon answers" in dead.error
    with Fleet([gone]) as fleet, pytest.raises(UnreachableError, match="no daemon answers"):
        list(fleet.stream(0.001))


def test_no_other_daemon_is_said_to_have_obeyed_when_all_failed(guarded):
    said = opprofd("trace", "--address", guarded.address, "--address", "unix:/nowhere/socket", code=1).stderr
    assert "all 2 daemons failed" in said and "as asked" not in said


def test_top_raises_its_limit_of_open_files_or_names_it(guarded, keys):
    names = [word for n in range(60) for word in ("--address", f"unix:{guarded.folder}/{n}")]
    with Served() as daemon:
        for n in range(60):
            (guarded.folder / str(n)).symlink_to(daemon.folder / "socket")
        low = [need_tool("prlimit"), "--nofile=40:1024"]
        assert all(node["up"] for node in opprofd_json("top", "-d", "1ms", *names, launcher=low)["nodes"])
        said = opprofd("top", "-d", "1ms", *names, launcher=["prlimit", "--nofile=40:40"], code=1).stderr
    assert "60 daemons" in said and "only 40 open files" in said and "ulimit" in said


@pytest.mark.privileged
def test_a_name_stands_for_each_daemon_behind_it_once_as_they_come_and_go(start_job, tmp_path):
    need_root()
    opprofd("credentials", tmp_path / "keys", "--host", SERVICE)
    keys, hosts = tmp_path / "keys", tmp_path / "hosts"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token = ["--token-file", keys / "control.token"]
    service = ["--address", SERVICE, "--port", port, "--tls-ca", keys / "ca.crt", *token]
    resolving = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]

    def publish(*pods):
        with open(hosts, "r+" if hosts.exists() else "w") as file:  # never empty, which would ask the DNS
            lines = [*(f"127.0.0.{pod} {SERVICE}" for pod in pods), f"::1 {SERVICE}"]
            file.write("\n".join(lines).ljust(400) + "\n")

    with contextlib.ExitStack() as stack:

        def start_pod(name, *pods):
            flags = ["--tls-cert", keys / "server.crt", "--tls-key", keys / "server.key", *token]
            flags += [word for pod in pods for word in ("--listen", f"127.0.0.{pod}:{port}")]
            daemon = stack.enter_context(Served(*flags, "--host-name", name))
            job = start_job("dozing.py", env={"SLURM_JOB_ID": "7"})
            opprofd("attach", job.pid, "--background", "--address", f"unix:{daemon.folder}/socket", *token)
            return daemon

        def hosts_in(document):
            return sorted(process["host"] for process in document["processes"])

        first, _ = start_pod("n0", 2), start_pod("n1", 3, 4)
        publish(2, 3, 4)
        dump = opprofd_json("dump", *service, launcher=resolving)
        assert hosts_in(dump) == ["n0", "n1"] and not dump["failed_nodes"]
        with Running("top", "--jsonl", "--json", *service, launcher=resolving) as top:

            def heard_from(*names):
                return {host for line in top.reports() for host in hosts_in(line)} >= set(names)

            top.wait_until(lambda: heard_from("n0", "n1"), "both pods")
            first.process.terminate()
            top.wait_until(lambda: f"127.0.0.2:{port} is down" in top.stderr, "the first pod's end")
            start_pod("n2", 5)
            publish(3, 4, 5)
            top.wait_until(lambda: heard_from("n2"), "the new pod")
            top.finish(signal_number=signal.SIGINT)
            nodes = top.reports()[-1]["nodes"]
        assert sorted((node["host"], node["up"]) for node in nodes) == [("n1", True), ("n2", True)]
        stored = opprofd("report", "--json", "--job", "7", *service, launcher=resolving)
        assert hosts_in(json.loads(stored.stdout)) == ["n1", "n2"] and not stored.stderr
