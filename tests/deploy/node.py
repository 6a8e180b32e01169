"""A node on which opprofd is installed as the manual says, with a made-up GPU and an ordinary user's job."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from opprofd.daemon.linux import procfs
from opprofd.daemon.linux.cgroup import parse_mounts
from tests.support.cli import opprofd
from tests.support.jobs import JOBS, Job, wait_until
from tests.support.namespaces import AS_NOBODY, Host
from tests.support.nvml import GIB, Gpu, StandIn

NAME = "node1"
NODE_FILES = ("server.crt", "server.key", "control.digests", "read.digests")
INSTALLED = {Path(sys.prefix), Path(__file__).parents[2]}
"""What a private /tmp must not hide."""


class Cgroups:
    """A tree of the test's own in cgroup v2, and in version 1's cpu controller where that is in use."""

    def __init__(self):
        own = dict(line.split(":", 2)[1:] for line in procfs.cgroups(os.getpid()).splitlines())
        mounts = list(parse_mounts(Path("/proc/self/mountinfo").read_text()))
        self._paths = {
            names: f"{path.rstrip('/')}/opprofd-test-{os.getpid()}"
            for names, path in own.items()
            if not names or "cpu" in names.split(",")
        }
        self.roots = {
            names: Path(mount.folder + path)
            for names, path in self._paths.items()
            for mount in mounts
            if mount.holds(names) and mount.root == "/" and os.access(mount.folder, os.W_OK)
        }
        if "" not in self.roots:
            pytest.skip("needs a writable cgroup v2")

    def path(self, name):
        """As /proc/PID/cgroup gives it for version 2."""
        return f"{self._paths['']}/{name}"

    def enter(self, name):
        """A launcher."""
        for root in self.roots.values():
            (root / name).mkdir(parents=True, exist_ok=True)
        moves = "".join(f"echo 0 >{root / name}/cgroup.procs; " for root in self.roots.values())
        return ["sh", "-ec", f'{moves}exec "$@"', "sh"]

    def limit(self, name, cores):
        files = [
            root / name / file for root in self.roots.values() for file in ("cpu.max", "cpu.cfs_quota_us")
        ]
        quota = next(filter(Path.exists, files), None) or pytest.skip("needs the cpu controller")
        quota.write_text(str(round(cores * 100_000)))

    def remove(self):
        for root in self.roots.values():
            for folder, _, _ in os.walk(root, topdown=False):
                os.rmdir(folder)


class Node:
    """Use it in a `with`."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opprofd-")))
            self.folder.chmod(0o755)
            self._children = []
            stack.callback(self._reap)
            self.cgroups = Cgroups()
            stack.callback(self.cgroups.remove)
            self.host = stack.enter_context(Host(NAME))
            self.keys = self.folder / "keys"
            opprofd("credentials", self.keys, "--host", f"{NAME},opprofd.opprofd.svc", "--user", "nobody")
            self.nvml = StandIn(self.folder, Gpu())
            self.nvml_environment = [f"{name}={self.nvml.env[name]}" for name in _NVML_VARIABLES]
            self._install()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _reap(self):
        for child in self._children:
            child.kill() if isinstance(child, Job) else child.wait()

    def _install(self):
        self.host.share_python()
        for folder in ("/etc", "/opt", "/var"):
            self.host.overlay(folder)
        self.host.run("mkdir", "-p", "/etc/opprofd", "/opt/opprofd/bin")
        self.host.run("ln", "-s", Path(sys.executable).with_name("opprofd"), "/opt/opprofd/bin")
        self.host.path("/etc/hosts").write_text(f"127.0.0.1 localhost {NAME} opprofd.opprofd.svc\n")
        for name in ("harness.py", "torch_mlp.py", "slurm_task.py"):
            shutil.copy(JOBS / name, self.folder)

    def start(self, name, *command):
        """Leaves it running until the node ends. Gives a function that reads its output."""
        log = self.folder / f"{name}.log"
        with open(log, "wb") as output:
            command = list(map(str, [*self.host.launcher, *command]))
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self._children.append(process)
        return log.read_text

    def start_job(self, script, python, launcher=(), env=None):
        """As an ordinary user, on the GPU. Gives the job and its PID on the node."""
        launcher = [*self.host.launcher, *launcher, *AS_NOBODY]
        job = Job(self.folder / script, python=python, launcher=launcher, env=env)
        self._children.append(job)
        last = psutil.Process(job.pid).children(recursive=True)[-1]
        depth = len(procfs.read_status(self.host.init_pid).numbers("NSpid"))
        pid = procfs.read_status(last.pid).numbers("NSpid")[depth - 1]
        self.nvml.set(Gpu(processes={pid: GIB}))
        return job, pid

    def run(self, command, *arguments, **options):
        """As the operator, over TLS."""
        reach = [
            f"--address={NAME}",
            f"--tls-ca={self.keys}/ca.crt",
            f"--token-file={self.keys}/control.token",
        ]
        return opprofd(command, *arguments, *reach, launcher=self.host.launcher, **options)

    def ask(self, command, *arguments, **options):
        return json.loads(self.run(command, "--json", *arguments, **options).stdout or "{}")

    def await_report(self, condition, what):
        def report():
            found = self.ask("top", "-d", 2, code=None)
            return found.get("processes") and condition(found) and found

        return wait_until(report, what)

    def trace(self):
        """Gives a report that holds the traced window."""
        self.run("trace")

        def report():
            found = self.ask("report", code=None)
            return found and any(row["traced"] for row in found["operators"]) and found

        return wait_until(report, "a traced window")

    def scrape(self, port):
        token = (self.keys / "read.token").read_text().strip()
        curl = ["curl", "-s", "--noproxy", "*", "--cacert", self.keys / "ca.crt"]
        curl += ["-H", f"Authorization: Bearer {token}", f"https://{NAME}:{port}/metrics"]
        return subprocess.run([*self.host.launcher, *curl], capture_output=True, text=True).stdout


_NVML_VARIABLES = ("LD_LIBRARY_PATH", "NVML_STAND_IN")


def confined(capabilities):
    """A launcher for root with only these."""
    bounding = ",".join(["-all", *(f"+{name.lower().removeprefix('cap_')}" for name in capabilities)])
    return ["setpriv", f"--bounding-set={bounding}", "--inh-caps=-all", "--no-new-privs"]
