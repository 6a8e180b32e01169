"""A real Slurm of one node, in PID, network, mount and host-name namespaces of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import PATIENCE_S, wait_until
from tests.support.namespaces import Host
from tests.support.needs import need_tool

NODE = "localhost"
_CONFIG = """
ClusterName=test
SlurmctldHost={node}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={node} NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes={node} Default=YES State=UP
"""


class Slurm:
    """Use it in a `with`. A command behind `launcher` is on the node, and sees only the node's processes."""

    def __enter__(self):
        daemons = [need_tool(name) for name in ("munged", "slurmctld", "slurmd")]
        self._folder = tempfile.TemporaryDirectory(prefix="opprofd-slurm-")
        self.folder = folder = Path(self._folder.name)
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(_CONFIG.format(node=NODE, folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        self.host = Host(NODE)
        try:
            self._start(*daemons)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.host.close()
        self._folder.cleanup()

    def _start(self, munged, slurmctld, slurmd):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.launcher = [*self.host.launcher, "env", f"SLURM_CONF={self.folder}/slurm.conf", f"PATH={path}"]
        files = {
            "socket": "socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
            "log-file": "log",
        }
        self.run(munged, "--force", *(f"--{flag}={self.folder}/munge.{end}" for flag, end in files.items()))
        self.run(slurmctld)
        self.run(slurmd, "-N", NODE)
        wait_until(lambda: self.run("sinfo", "-h", "-o", "%T") == "idle", "Slurm's node")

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
