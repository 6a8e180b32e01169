"""A process's pod: its UID from the cgroup, its name and namespace from the kubelet, its owner from the API server."""

import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from opprofd.daemon.linux import procfs
from opprofd.daemon.targets.schedulers.answers import Answers

_POD_LOGS = "/var/log/pods"
"""The kubelet makes a folder NAMESPACE_NAME_UID here before it starts a pod's containers."""

# A static pod's UID has no dashes.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32}(?![0-9a-f]))")
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


def pod_labels(cgroups: str, environment: Mapping[str, str], logs: str = _POD_LOGS) -> dict[str, str | None]:
    """`owner` is None until the API server has answered."""
    if (uid := _pod_uid(cgroups)) is None:
        return {}
    if (pod := _find_pod(uid, logs)) is None:
        # Kubernetes names a pod's host after the pod, unless it shares the node's network.
        name = environment.get("HOSTNAME", "")
        return {"pod": name if _NAME.fullmatch(name) and not _is_the_node(name, uid) else uid}
    owners = _owners()
    return {"namespace": pod[0], "pod": pod[1], "owner": owners.get((*pod, uid)) if owners else ""}


def _pod_uid(cgroups: str) -> str | None:
    """The innermost, since a node may itself be a pod."""
    uids = _POD_UID.findall(cgroups)
    return uids[-1].replace("_", "-") if uids else None


def _find_pod(uid: str, logs: str) -> tuple[str, str] | None:
    """Its namespace and name."""
    with suppress(OSError):
        for parts in (folder.split("_") for folder in os.listdir(logs) if folder.endswith(f"_{uid}")):
            if len(parts) == 3 and all(map(_NAME.fullmatch, parts)):
                return parts[0], parts[1]
    return None


def _is_the_node(name: str, uid: str) -> bool:
    names = [os.environ.get("NODE_NAME", "")]
    if _pod_uid(procfs.cgroups(os.getpid())) != uid:  # inside the job's pod, our host's name is the pod's
        names.append(socket.gethostname())
    return name.partition(".")[0] in (known.lower().partition(".")[0] for known in names)


@cache
def _owners() -> Answers[tuple[str, str, str]] | None:
    """Only a daemon that runs in a pod has an API server to ask."""
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        return None
    from opprofd.daemon.targets.schedulers.pod_owners import ApiServer  # which is slow to import

    return Answers(ApiServer(host, os.environ.get("KUBERNETES_SERVICE_PORT", "443")).top_owner)
