"""A real API server, and as much of a kubelet as it takes to run a manifest's container on a `Node`."""

import base64
import json
import os
import re
import subprocess

from tests.deploy.files import ENTRYPOINT, IMAGE_ENVIRONMENT
from tests.deploy.node import INSTALLED, NAME, confined
from tests.support.jobs import wait_until
from tests.support.needs import need_kubernetes

_PORT = 6443
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


class Kubernetes:
    def __init__(self, node):
        self._node, self._programs = node, need_kubernetes()
        folder, keys = node.folder, node.keys
        (folder / "admins.csv").write_text("admin-token,admin,0,system:masters\n")
        node.start("etcd", self._programs / "etcd", "--data-dir=/run/etcd", "--unsafe-no-fsync")
        self._log = node.start(
            "apiserver",
            self._programs / "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", f"--secure-port={_PORT}", "--authorization-mode=RBAC"),
            *(
                "--bind-address=127.0.0.1",
                "--advertise-address=10.77.8.1",
                f"--token-auth-file={folder}/admins.csv",
            ),
            *(f"--tls-cert-file={keys}/server.crt", f"--tls-private-key-file={keys}/server.key"),
            f"--service-account-key-file={keys}/server.crt",
            f"--service-account-signing-key-file={keys}/server.key",
            *("--service-account-issuer=https://localhost", "--disable-admission-plugins=ServiceAccount"),
        )

    def await_ready(self):
        def ready():
            assert "command failed" not in self._log(), self._log()[-2000:]
            return self.kubectl("get", "--raw=/readyz", check=False) == "ok"

        wait_until(ready, "the API server")

    def kubectl(self, *arguments, stdin="", check=True):
        reach = [f"--server=https://127.0.0.1:{_PORT}", f"--certificate-authority={self._node.keys}/ca.crt"]
        command = [self._programs / "kubectl", *reach, "--token=admin-token", "--cache-dir=/run/kubectl"]
        result = subprocess.run(
            list(map(str, [*self._node.host.launcher, "env", "-i", *command, *arguments])),
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert not check or (result.returncode == 0 and not result.stderr), result.stderr
        return result.stdout.strip()

    def create(self, api_version, kind, name, spec, owner=None):
        """In the namespace `default`. Gives a reference to it."""
        metadata = {"name": name, "ownerReferences": [owner] if owner else []}
        body = json.dumps({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
        uid = self.kubectl("create", "-f-", "-o", "jsonpath={.metadata.uid}", stdin=body)
        return {"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True}

    def place(self, pod):
        """Does what the kubelet does for a pod of `default`, and gives its cgroup."""
        self._node.host.run("mkdir", "-p", f"/var/log/pods/default_{pod['name']}_{pod['uid']}")
        return f"kubepods.slice/kubepods-pod{pod['uid'].replace('-', '_')}.slice"

    def run(self, workload, *more_arguments, capabilities=None, with_gpu=True):
        """Starts the container of a workload's pod, on the node's network. Gives a function that reads its log."""
        node, name = self._node, workload["metadata"]["name"]
        spec = workload["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        context = spec.get("securityContext", {}) | container["securityContext"]
        fields = {"spec.nodeName": NAME}
        variables = {
            each["name"]: fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            for each in container.get("env", ())
        }
        arguments = [
            re.sub(r"\$\((\w+)\)", lambda use: variables[use[1]], word) for word in container["args"]
        ]
        variables |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": _PORT}
        environment = [*IMAGE_ENVIRONMENT, *(f"{key}={value}" for key, value in variables.items())]
        if with_gpu and spec.get("runtimeClassName") == "nvidia":
            environment += node.nvml_environment

        spaces = [
            "--cgroup",
            "--mount",
            "--uts",
            "--ipc",
            *([] if spec.get("hostPID") else ["--pid", "--fork"]),
        ]
        script = [f"hostname {name}-abcde", *self._mounts(name, spec, container), 'exec "$@"']
        launcher = node.cgroups.enter(f"kubepods.slice/kubepods-burstable.slice/{name}.slice/{name}.scope")
        launcher += ["unshare", *spaces, "sh", "-ec", "\n".join(script), "sh"]
        launcher += confined(capabilities or context["capabilities"].get("add", ()))
        if user := context["runAsUser"]:
            launcher += [f"--reuid={user}", "--regid=0", f"--groups={context['fsGroup']}"]
        return node.start(
            name, *launcher, "env", "-i", *environment, *ENTRYPOINT, *arguments, *more_arguments
        )

    def _mounts(self, name, spec, container):
        """The container sees its own cgroups, its volumes, and a read-only root without the node's logs."""
        yield "mount -t tmpfs none /sys/fs/cgroup"
        for controllers in self._node.cgroups.roots:
            kind = f"cgroup -o {controllers}" if controllers else "cgroup2"
            yield f"mkdir /sys/fs/cgroup/of-{controllers}; mount -t {kind} none /sys/fs/cgroup/of-{controllers}"
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        mounts = [
            (self._volume(name, volumes[mount["name"]], spec), mount["mountPath"], mount.get("readOnly"))
            for mount in container["volumeMounts"]
        ]
        if spec.get("automountServiceAccountToken", True):
            mounts.append((self._account(spec["serviceAccountName"]), _ACCOUNT, True))
        mounts += [(path, path, False) for path in (self._node.folder, *INSTALLED)]
        for number, (source, _, _) in enumerate(mounts):
            yield f"mkdir -p /run/{name}/{number}; mount --bind {source} /run/{name}/{number}"
        yield "mount -t tmpfs none /var/log"
        for number, (_, target, read_only) in enumerate(mounts):
            yield f"mkdir -p {target}; mount --bind {'-r' * bool(read_only)} /run/{name}/{number} {target}"
        assert container["securityContext"]["readOnlyRootFilesystem"]
        yield from (f"mount -o remount,bind,ro {folder}" for folder in ("/", "/etc", "/opt", "/var", "/run"))

    def _volume(self, name, volume, spec):
        if "hostPath" in volume:
            self._node.host.run("mkdir", "-p", volume["hostPath"]["path"])
            return volume["hostPath"]["path"]
        folder = f"/var/lib/kubelet/{name}/{volume['name']}"
        files, mode = {}, 0o644
        if secret := volume.get("secret"):
            data = self._data("secret", secret["secretName"])
            files, mode = (
                {key: base64.b64decode(text).decode() for key, text in data.items()},
                secret["defaultMode"],
            )
        elif "configMap" in volume:
            files = self._data("configmap", volume["configMap"]["name"])
        return self._write(folder, files, mode, spec.get("securityContext", {}).get("fsGroup", 0))

    def _data(self, kind, name):
        return json.loads(self.kubectl("-n", "opprofd", "get", kind, name, "-o", "jsonpath={.data}"))

    def _account(self, name):
        token = self.kubectl("-n", "opprofd", "create", "token", name)
        files = {"token": token, "ca.crt": (self._node.keys / "ca.crt").read_text()}
        return self._write("/var/lib/kubelet/account", files, 0o644, 0)

    def _write(self, folder, files, mode, group):
        self._node.host.path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            path = self._node.host.path(f"{folder}/{name}")
            path.write_text(text)
            path.chmod(mode)
            os.chown(path, 0, group)
        return folder
