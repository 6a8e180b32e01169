"""What a process's environment and cgroup say of it. Only the variables named here are kept."""

import pwd
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from opprofd.daemon.linux import procfs
from opprofd.daemon.linux.cgroup import read_cgroups
from opprofd.daemon.targets import job_id
from opprofd.daemon.targets.schedulers import kubernetes, slurm

# The launcher nearest to the process comes first: under `srun torchrun` both have set their variables.
_RANK_VARIABLES = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_LOCAL_RANK", "PADDLE_TRAINERS_NUM"),
    ("HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"),
)
_NODE_VARIABLES = ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID")
_KEPT = {name for names in _RANK_VARIABLES for name in names} | {
    *_NODE_VARIABLES,
    *slurm.VARIABLES,
    "HOSTNAME",
}
_CONTAINER = re.compile(r"[/-]([0-9a-f]{64})(?:\.scope|/|$)", re.MULTILINE)
_SHORT_ID_CHARS = 12
LABELS = ("user", "slurm_job", "container", "pod", "namespace", "owner")


class Ranks(NamedTuple):
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    node_rank: int | None = None

    @property
    def given(self) -> bool:
        return self.rank is not None or self.local_rank is not None


def read_environment(pid: int) -> dict[str, str]:
    kept = _KEPT | job_id.VARIABLES
    return {name: value for name, value in procfs.environment(pid).items() if name in kept}


def ranks_from(environment: Mapping[str, str]) -> Ranks:
    def number(name: str) -> int | None:
        value = environment.get(name, "")
        return int(value) if re.fullmatch(r"[0-9]{1,7}", value) else None

    node_rank = next((found for found in map(number, _NODE_VARIABLES) if found is not None), None)
    for rank, local_rank, world_size in _RANK_VARIABLES:
        if (ranks := Ranks(number(rank), number(local_rank), number(world_size), node_rank)).given:
            return ranks
    return Ranks(node_rank=node_rank)


def read_labels(pid: int, environment: Mapping[str, str]) -> dict[str, str | None]:
    """The node is believed before the environment, which the job can choose. None is a value still to come."""
    cgroups = read_cgroups(pid)
    labels = kubernetes.pod_labels(cgroups, environment)
    labels["slurm_job"] = slurm.job_of(pid, cgroups, environment)
    if containers := _CONTAINER.findall(cgroups):
        labels["container"] = containers[-1][:_SHORT_ID_CHARS]
    if uids := procfs.read_status(pid).numbers("Uid"):
        labels["user"] = user_name(uids[0])
    return {name: value for name, value in labels.items() if value != ""}


@lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
