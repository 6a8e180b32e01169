"""A real Slurm, each of whose nodes has PID, network, mount and host-name namespaces of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import PATIENCE_S, wait_until
from tests.support.namespaces import Host, link
from tests.support.needs import need_tool

NODE = "localhost"
_MUNGE = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed", "log-file": "log"}
_CONFIG = """
ClusterName=test
SlurmctldHost={nodes[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={names} CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """Use it in a `with`. A command behind `launcher` is on a node, and sees only that node's processes."""

    def __init__(self, nodes=(NODE,)):
        """One node or two. `launcher` is the first one's."""
        self._nodes = nodes

    def __enter__(self):
        daemons = [need_tool(name) for name in ("munged", "slurmctld", "slurmd")]
        with contextlib.ExitStack() as stack:
            self.folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opprofd-")))
            folder.chmod(0o755)
            config = _CONFIG.format(nodes=self._nodes, names=",".join(self._nodes), folder=folder)
            (folder / "slurm.conf").write_text(config)
            (folder / "munge.key").touch(0o600)
            (folder / "munge.key").write_bytes(os.urandom(128))
            self.hosts = [stack.enter_context(Host(name)) for name in self._nodes]
            if len(self.hosts) > 1:
                link(*self.hosts, folder)
            self._start(*daemons)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self, munged, slurmctld, slurmd):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = ["env", f"SLURM_CONF={self.folder}/slurm.conf", f"PATH={path}"]
        self.launcher = [*self.hosts[0].launcher, *environment]
        self.run(munged, "--force", *(f"--{flag}={self.folder}/munge.{end}" for flag, end in _MUNGE.items()))
        self.run(slurmctld)
        for host in self.hosts:
            host.run(*environment, slurmd, "-N", host.name)
        wait_until(lambda: self.run("sinfo", "-h", "-o", "%T") == "idle", "Slurm's nodes")

    def run(self, *command):
        result = subprocess.run(
            list(map(str, [*self.launcher, *command])),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def submit(self, folder, *arguments, user=()):
        """Runs sbatch in `folder`, behind the launcher `user`, and gives the job's id."""
        return self.run("env", "-C", folder, *user, "sbatch", "--parsable", *arguments)

    def await_end(self, job):
        """Gives its exit code and signal, as in `5:0`."""
        wait_until(
            lambda: job not in self.run("squeue", "-h", "-o", "%A %F").split(), f"the end of job {job}"
        )
        return self.run("scontrol", "show", "job", job).partition(" ExitCode=")[2].split()[0]
