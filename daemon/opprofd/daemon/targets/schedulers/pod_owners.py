"""Asking Kubernetes' API server who owns a pod. It reads only the metadata of objects."""

import http.client
import ssl
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import msgspec

from opprofd.common.errors import OpprofdError

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
# Kinds that other controllers make, as a JobSet makes Jobs. daemonset.yaml lets us get these.
_MIDDLE_KINDS = {("batch/v1", "Job"): "jobs", ("apps/v1", "ReplicaSet"): "replicasets"}
# A CronJob's runs are jobs of their own, and a node owns its static pods.
_NOT_JOBS = ("CronJob", "Node")
_MOST_LEVELS = 4
_NAME_CHARS = 253
_MOST_BYTES = 4 << 20
_TIMEOUT_S = 10
_UNKNOWN = "Kubernetes' API server does not say which job a pod belongs to"


class _Reference(msgspec.Struct, rename="camel"):
    api_version: str
    kind: str
    name: str
    controller: bool = False


class _Metadata(msgspec.Struct, rename="camel"):
    uid: str
    owner_references: list[_Reference] = []

    @property
    def owner(self) -> _Reference | None:
        owners = [reference for reference in self.owner_references if reference.kind not in _NOT_JOBS]
        return max(owners, key=lambda reference: reference.controller, default=None)


class _Object(msgspec.Struct):
    metadata: _Metadata


class ApiServer:
    def __init__(self, host: str, port: str, account: Path = _ACCOUNT) -> None:
        self._host, self._port, self._account = host, port, account

    def top_owner(self, pod: tuple[str, str, str]) -> str:
        """Of the pod with this namespace, name and UID. Empty if it has none."""
        try:
            return self._top_owner(*pod)
        except (OSError, ValueError, http.client.HTTPException, msgspec.MsgspecError) as error:
            raise OpprofdError(f"{_UNKNOWN}: {error}") from None

    def _top_owner(self, namespace: str, name: str, uid: str) -> str:
        found = self._get(f"/api/v1/namespaces/{namespace}/pods/{name}")
        # With another UID, it is the pod's successor.
        owner = found.owner if found is not None and found.uid == uid else None
        for _ in range(_MOST_LEVELS):
            if owner is None or (plural := _MIDDLE_KINDS.get((owner.api_version, owner.kind))) is None:
                break
            name = quote(owner.name, safe="")
            found = self._get(f"/apis/{owner.api_version}/namespaces/{namespace}/{plural}/{name}")
            if found is None or found.owner is None:
                break
            owner = found.owner
        return "" if owner is None else owner.name[:_NAME_CHARS]

    def _get(self, path: str) -> _Metadata | None:
        token = (self._account / "token").read_text().strip()  # the kubelet renews it
        tls = ssl.create_default_context(cafile=self._account / "ca.crt")
        server = http.client.HTTPSConnection(self._host, int(self._port), timeout=_TIMEOUT_S, context=tls)
        with closing(server):
            server.request(
                "GET", path, headers={"Authorization": f"Bearer {token}", "Accept": _METADATA_ONLY}
            )
            response = server.getresponse()
            if response.status == http.HTTPStatus.NOT_FOUND:
                return None
            if response.status != http.HTTPStatus.OK:
                is_denied = response.status == http.HTTPStatus.FORBIDDEN
                remedy = "apply the ClusterRole and its binding from daemonset.yaml" if is_denied else ""
                raise OpprofdError(f"{_UNKNOWN}: {response.status} {response.reason}", remedy)
            return msgspec.json.decode(response.read(_MOST_BYTES), type=_Object).metadata
