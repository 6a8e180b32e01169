"""What `opprofd credentials` makes, tried on a real daemon."""

import os
import shutil

import grpc
import pytest

from opprofd.client import Client, Credentials
from opprofd.common.errors import UnauthenticatedError
from opprofd.protos.v1.service_pb2 import GetInfoRequest
from opprofd.protos.v1.service_pb2_grpc import ProfilerServiceStub
from tests.support.cli import Served, opprofd


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("pattern", ["gpu-node-{}.cluster", "gpu-node-{}.cluster.example.org"])
def test_a_certificate_for_4000_hosts_gets_through_a_handshake(tmp_path, pattern):
    """The first list just fits, and the second does only as a wildcard."""
    printed = opprofd("credentials", tmp_path, "--host", pattern.format("[0001-4000]")).stdout
    assert ("*.cluster.example.org" in printed) == pattern.endswith(".org")
    flags = ["--tls-cert", tmp_path / "server.crt", "--tls-key", tmp_path / "server.key"]
    credentials = Credentials.from_files(tmp_path / "control.token", tmp_path / "ca.crt")
    options = [("grpc.ssl_target_name_override", pattern.format(3999)), ("grpc.enable_http_proxy", 0)]
    with (
        Served(*flags, "--token-file", tmp_path / "control.digests", listen="127.0.0.1:0") as daemon,
        grpc.secure_channel(daemon.address, grpc.ssl_channel_credentials(credentials.ca), options) as channel,
    ):
        assert ProfilerServiceStub(channel).GetInfo(GetInfoRequest(), metadata=credentials.metadata()).host


def test_names_that_cannot_fit_are_refused_and_nothing_is_written(tmp_path):
    result = opprofd(
        "credentials", tmp_path, "--host", "a-very-long-name-without-a-domain-[0001-4000]", code=2
    )
    assert "one folder for each part" in result.stderr and not contents(tmp_path)


def test_users_are_added_to_the_releases_folder_and_a_node_holds_no_token(keys, tmp_path):
    folder = shutil.copytree(keys, tmp_path / "keys", ignore=shutil.ignore_patterns("*.digests"))
    before, user = contents(folder), os.getuid()
    opprofd("credentials", folder, "--user", user, "--user", "nobody-has-this-name")
    added = contents(folder)
    assert before.items() <= added.items()
    assert all(path.stat().st_mode & 0o077 == 0 for path in folder.rglob("*"))
    for flags, words in (
        (["--user", "ada", "--user", user], "already exists"),
        (["--user", "../x"], "not a user"),
    ):
        assert words in opprofd("credentials", folder, *flags, code=2).stderr
    assert contents(folder) == added

    digests = (folder / "control.digests").read_text()
    tokens = {path.stem: path.read_text().strip() for path in folder.rglob("*.token")}
    assert not any(token in digests for token in tokens.values())
    flags = ["--token-file", folder / "control.digests", "--read-token-file", folder / "read.digests"]
    with Served(*flags) as daemon:

        def info(token):
            with Client(daemon.address, Credentials(token)) as client:
                return client.info()

        assert all(info(tokens[name]) for name in ("control", "read", str(user)))
        with pytest.raises(UnauthenticatedError, match="whom this host does not know"):
            info(tokens["nobody-has-this-name"])
        for stolen in (digests.split()[1], digests.splitlines()[0]):
            with pytest.raises(UnauthenticatedError, match="does not know this token"):
                info(stolen)
