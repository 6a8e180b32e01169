"""SIGHUP: new tokens, certificates and rules come into force together, or not at all."""

import json
import os
import shutil
import signal
import ssl
import urllib.error
import urllib.request
import uuid

import psutil
import pytest

from opprofd.client import Client, Credentials
from opprofd.common.errors import UnauthenticatedError, UnreachableError
from tests.support.cli import Served, opprofd
from tests.support.jobs import PATIENCE_S, wait_until
from tests.support.users import reload, token_of


def scrape(daemon, ca, token):
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    headers = {"Authorization": f"Bearer {token}"}
    return opener.open(
        urllib.request.Request(f"https://{daemon.metrics_address}/metrics", headers=headers)
    ).read()


def info(daemon, credentials):
    with Client(daemon.address, credentials) as client:
        return client.info()


def test_a_reload_changes_all_or_nothing(keys, tmp_path, start_job):
    new, used, mark = tmp_path / "new", tmp_path / "used", uuid.uuid4().hex
    opprofd("credentials", new)
    shutil.copytree(keys, used)
    (used / "rules").write_text('{"rules": []}')
    job = start_job("crowd.py", 0, mark)
    before, after = (Credentials.from_files(one / "control.token", one / "ca.crt") for one in (keys, new))
    flags = ["--tls-cert", used / "server.crt", "--tls-key", used / "server.key", "--rules", used / "rules"]
    flags += ["--token-file", used / "control.digests", "--metrics", "127.0.0.1:0"]
    good = {name: (new / name).read_text() for name in ("server.crt", "server.key", "control.digests")}
    good["rules"] = json.dumps({"rules": [{"name": "mine", "command": mark}]})
    faults = [
        ("rules", '{"rules": [', "rules"),
        ("control.digests", "", "does not hold tokens"),
        ("control.digests", "short", "short enough to guess"),
        ("server.key", (keys / "server.key").read_text(), f"TLS files cannot be used ({used}/server.key"),
        ("server.crt", None, "cannot read --tls-cert"),
    ]
    with Served(*flags, listen="127.0.0.1:0") as daemon:
        for name, text, cause in faults:
            for other, contents in (good | {name: text}).items():
                (used / other).unlink() if contents is None else (used / other).write_text(contents)
            assert not reload(daemon) and cause in daemon.log.rpartition("nothing was reloaded")[2]
            assert info(daemon, before) and scrape(daemon, keys / "ca.crt", before.token)
            with pytest.raises(UnauthenticatedError):
                info(daemon, Credentials(after.token, before.ca))
        assert '"attach"' not in daemon.log
        (used / "server.crt").write_text(good["server.crt"])
        assert reload(daemon)
        with Client(daemon.address, after) as client:
            assert wait_until(client.attachments, "the new rule")[0].pids == [job.pid]
        assert scrape(daemon, new / "ca.crt", after.token)
        with pytest.raises(UnreachableError):
            info(daemon, before)
        with pytest.raises(UnauthenticatedError):
            info(daemon, Credentials(before.token, after.ca))
        with pytest.raises(urllib.error.HTTPError, match="401"):
            scrape(daemon, new / "ca.crt", before.token)
    job.finish()


def test_streams_end_when_their_token_is_removed_or_narrowed_and_no_others_do(tmp_path, start_job):
    job, tokens = start_job("crowd.py", 0), tmp_path / "tokens"
    names = ("kept", "removed", "narrowed")
    tokens.write_text("\n".join(map(token_of, names)))
    with Served("--token-file", tokens) as daemon:
        clients = [Client(daemon.address, Credentials(token_of(name))) for name in names]
        attachment = clients[1].attach(job.pid)
        kept, *others = streams = [client.stream(attachment.id) for client in clients]
        assert all(map(next, streams))
        tokens.write_text(f"{token_of('kept')}\n{token_of('narrowed')} user={os.getuid() + 1}\n")
        assert reload(daemon)
        for stream in others:
            with pytest.raises(UnauthenticatedError, match="withdrawn or changed"):
                list(stream)
        assert clients[0].detach_all() == [attachment.id] and list(kept)[-1].end_reason == "detached"
        for client in clients:
            client.close()
    job.finish()


def test_a_users_certificate_is_bound_and_is_revoked_also_on_an_open_connection(keys, tmp_path, start_job):
    folder, job = shutil.copytree(keys, tmp_path / "keys"), start_job("crowd.py", 0)
    own, other = os.getuid(), os.getuid() + 1
    opprofd("credentials", folder, "--certificate", "--user", other, "--user", own)
    flags = ["--tls-cert", folder / "server.crt", "--tls-key", folder / "server.key"]

    def client(name):
        pair = folder / f"{name}.crt", folder / f"{name}.key"
        return Client(daemon.address, Credentials.from_files(None, folder / "ca.crt", *pair))

    with (
        Served(*flags, "--tls-ca", folder / "clients.crt", listen="127.0.0.1:0") as daemon,
        client(f"users/{own}") as owner,
        client(f"users/{other}") as stranger,
        client("read") as reader,
    ):
        stream = owner.stream(owner.attach(job.pid).id)
        assert next(stream) and reader.attachments() and not stranger.attachments()
        listed = (folder / "clients.crt").read_text()
        (folder / "clients.crt").write_text(listed.partition(f"# {own}\n")[0])
        assert reload(daemon) and reload(daemon)
        for call in (lambda: list(stream), owner.attachments):
            with pytest.raises(UnauthenticatedError):
                call()
        with client(f"users/{own}") as again, pytest.raises(UnreachableError):
            again.info()
        assert stranger.info() and reader.attachments()
        (folder / "clients.crt").write_text(listed)
        assert reload(daemon) and owner.attachments()
    job.finish()


def test_a_private_daemon_still_ends_at_a_hangup():
    with Client() as client:
        client.info()
        daemon = psutil.Process(client.daemon.pid)
        daemon.send_signal(signal.SIGHUP)
        assert daemon.wait(PATIENCE_S) == -signal.SIGHUP
