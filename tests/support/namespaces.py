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
