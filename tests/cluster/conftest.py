import pytest

from tests.support.cli import opprofd
from tests.support.network import NODE_ADDRESSES


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    opprofd("credentials", folder, "--host", ",".join(NODE_ADDRESSES))
    return folder


@pytest.fixture(scope="session")
def secured(keys):
    """The flags of a daemon with TLS and both kinds of token."""
    tls = ["--tls-cert", keys / "server.crt", "--tls-key", keys / "server.key"]
    return [*tls, "--token-file", keys / "control.token", "--read-token-file", keys / "read.token"]
