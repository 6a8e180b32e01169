"""A host of the test's own: a daemon in it sees no other process, so it may have any rules."""

import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.needs import need_root, need_tool

# A second address, since getaddrinfo with AI_ADDRCONFIG, as Slurm calls it, does not count 127.0.0.1.
_INIT = """
import signal, socket, subprocess, sys
socket.sethostname(sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run"], check=True)
for command in ("link set lo up", "address add 10.77.8.1/32 dev lo"):
    subprocess.run(["ip", *command.split()], check=True)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print("up", flush=True)
sys.stdin.read()
"""


AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


class Host:
    """PID, network, mount and host-name namespaces. Every process in them ends with `close`."""

    def __init__(self, name):
        need_root()
        self.name = name
        spaces = ["--pid", "--net", "--mount", "--uts"]
        need_tool("ip")
        self._process = subprocess.Popen(
            [
                need_tool("unshare"),
                *spaces,
                "--fork",
                "--mount-proc",
                need_tool("python3"),
                "-c",
                _INIT,
                name,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline() == b"up\n"
        (init,) = psutil.Process(self._process.pid).children()
        self.init_pid = init.pid
        self.launcher = [need_tool("nsenter"), f"--target={init.pid}", *spaces, "--wdns=/"]
        """It forks, and passes no signal on."""

    def run(self, *command):
        subprocess.run(list(map(str, [*self.launcher, *command])), check=True)

    def path(self, path):
        """Where the test finds one of this host's files."""
        return Path(f"/proc/{self.init_pid}/root{path}")

    def overlay(self, folder):
        """Keeps this host's changes to `folder` apart from the machine's, and lets any user enter it."""
        layers = f"/run/layers{folder}"
        self.run("install", "-d", "-m", "755", f"{layers}/upper", f"{layers}/work")
        options = f"lowerdir={folder},upperdir={layers}/upper,workdir={layers}/work"
        self.run("mount", "-t", "overlay", "-o", options, "overlay", folder)

    def share_python(self):
        """Lets other users run the tests' Python, which may lie in root's home folder."""
        paths = [Path(path).resolve() for path in (sys.executable, sys.prefix, __file__)]
        for folder in sorted({up for path in paths for up in path.parents if not up.stat().st_mode & 1}):
            self.overlay(folder)

    def close(self):
        self._process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def link(first, second, folder):
    """Lets two hosts reach each other by name, and nothing else."""
    names = folder / "hosts"
    names.write_text(f"127.0.0.1 localhost\n10.77.7.1 {first.name}\n10.77.7.2 {second.name}\n")
    ends = f"cable netns {first.init_pid} type veth peer name cable netns {second.init_pid}"
    subprocess.run(["ip", "link", "add", "name", *ends.split()], check=True)
    for number, host in enumerate((first, second), 1):
        host.run("ip", "address", "add", f"10.77.7.{number}/24", "dev", "cable")
        host.run("ip", "link", "set", "cable", "up")
        host.run("mount", "--bind", names, "/etc/hosts")
