"""The id of a job, which its processes on every node arrive at without asking each other."""

import enum
import hashlib
from collections.abc import Mapping

from opprofd.common.endpoints import Endpoint
from opprofd.daemon.linux import procfs
from opprofd.protos.v1.common_pb2 import Process

# Where the ranks meet. Of each, the first variable holds a host or a name, and must be set.
_RENDEZVOUS = (
    ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
    ("PADDLE_MASTER",),
    ("PADDLE_TRAINER_ENDPOINTS",),
    ("JAX_COORDINATOR_ADDRESS",),
    ("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
    ("PMIX_NAMESPACE",),
    ("PMI_KVSNAME",),
)
VARIABLES = {name for names in _RENDEZVOUS for name in names} | {"LOCAL_WORLD_SIZE"}
_ID_CHARS = 8


class Basis(enum.IntEnum):
    """What an id rests on. An attachment changes its id only for one that rests on more."""

    PROCESS = 0
    RENDEZVOUS = 1
    SCHEDULER = 2


def job_id(process: Process, environment: Mapping[str, str]) -> tuple[Basis, str]:
    labels = process.labels
    if "slurm_job" in labels:
        return Basis.SCHEDULER, labels["slurm_job"]
    if "owner" in labels and "namespace" in labels:
        return Basis.SCHEDULER, f"{labels['namespace']}/{labels['owner']}"
    # A shell may export MASTER_ADDR to jobs that have no ranks, and nothing to do with each other.
    if process.HasField("rank") and (facts := _shared_facts(process, environment)):
        return Basis.RENDEZVOUS, _hashed(labels.get("user"), facts)
    return Basis.PROCESS, ""


def process_job_id(host: str, pid: int, start_ticks: int) -> str:
    """For a job that shows nothing better. A process that is attached to again is still the same job."""
    return _hashed(host, procfs.boot_id(), pid, start_ticks)


def _hashed(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_ID_CHARS]


def _shared_facts(process: Process, environment: Mapping[str, str]) -> list[object]:
    is_whole = environment.get("LOCAL_WORLD_SIZE") == str(process.world_size)
    if (
        is_whole
        and "TORCHELASTIC_RUN_ID" in environment
        and (launcher := procfs.read_stat(process.parent_pid))
    ):
        # One torchrun has all the ranks. The next one will have the same address and port.
        return [_network(process.pid), process.parent_pid, launcher.start_ticks]
    for names in _RENDEZVOUS:
        if place := environment.get(names[0]):
            is_local = Endpoint(host=place.partition(":")[0] or place).is_loopback
            return [is_local and _network(process.pid), *map(environment.get, names)]
    # They meet through a file, or at an address in their code.
    return [process.name, process.world_size] if process.world_size > 1 else []


def _network(pid: int) -> tuple[str, str]:
    """Each host and each container has a loopback address of its own."""
    return procfs.boot_id(), procfs.read_link(pid, "ns/net")
