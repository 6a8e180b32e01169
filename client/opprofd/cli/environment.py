"""The variables that we set for our own gRPC, and that a job must not inherit."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opprofd.client import Client
    from opprofd.protos.v1.service_pb2 import Settings

# gRPC logs to stderr, and at every fork tries to stop its threads; we fork only to exec.
_FOR_GRPC = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}
_ADDED = _FOR_GRPC.keys() - os.environ.keys()


def quieten_grpc() -> None:
    os.environ.update({name: _FOR_GRPC[name] for name in _ADDED})


def environment_for_job(client: "Client", settings: "Settings") -> dict[str, str]:
    """Returns once the client's private daemon is ready, so that the job is seen from its start."""
    from opprofd.client.launch import job_environment

    assert client.daemon is not None
    client.daemon.wait_until_ready()
    environment = job_environment(
        client.daemon.pid, trace=settings.HasField("trace") or settings.HasField("on_slow")
    )
    return {name: value for name, value in environment.items() if name not in _ADDED}
