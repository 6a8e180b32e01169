"""A host of the test's own: a daemon in it sees no other process, so it may have any rules."""

import subprocess

import psutil

from tests.support.needs import need_root, need_tool

# A second address, since getaddrinfo with AI_ADDRCONFIG, as Slurm calls it, does not count 127.0.0.1.
_INIT = """
import signal, socket, subprocess, sys
socket.sethostname(sys.argv[1])
for command in ("link set lo up", "address add 10.77.8.1/32 dev lo"):
    subprocess.run(["ip", *command.split()], check=True)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print("up", flush=True)
sys.stdin.read()
"""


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
