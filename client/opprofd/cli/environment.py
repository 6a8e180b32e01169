"""Our own environment, and a job's, which has none of the variables that were set for us."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opprofd.client import Client
    from opprofd.protos.v1.service_pb2 import Settings

# gRPC logs to stderr, and at every fork tries to stop its threads; we fork only to exec.
# It also polls with two threads for each stream. With one it leaks those that are left unread, and we leave none.
_FOR_GRPC = {
    "GRPC_VERBOSITY": "NONE",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "GRPC_SINGLE_THREADED_UNARY_STREAM": "1",
}
_ADDED = _FOR_GRPC.keys() - os.environ.keys()


def quieten_grpc() -> None:
    os.environ.update({name: _FOR_GRPC[name] for name in _ADDED})


def inherited_environment() -> dict[str, str]:
    """As we were given it: in the C locale, Python itself adds LC_CTYPE."""
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:  # an interpreter with file capabilities may not read its own
        return {name: value for name, value in os.environ.items() if name not in _ADDED}
    return {name: value for name, equals, value in (entry.partition("=") for entry in entries) if equals}


def environment_for_job(client: "Client", settings: "Settings") -> dict[str, str]:
    """Returns once the client's private daemon is ready, so that the job is seen from its start."""
    from opprofd.client.launch import job_environment

    assert client.daemon is not None
    client.daemon.wait_until_ready()
    trace = settings.HasField("trace") or settings.HasField("on_slow")
    return job_environment(client.daemon.pid, trace, inherited_environment())
