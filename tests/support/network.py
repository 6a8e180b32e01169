"""A few nodes and a watcher, each in a network namespace of its own that leads nowhere else."""

import os
import subprocess

from tests.support.needs import need_root, need_tool

NODE_ADDRESSES = ("10.77.0.2", "10.77.1.2")
"""As the watcher reaches them. The job has a link of its own, so that cutting one of these spares it."""
JOB_ADDRESSES = ("10.77.9.1", "10.77.9.2")
SECOND_JOB_ADDRESSES = ("10.77.8.1", "10.77.8.2")


class Network:
    """The devices `job` link the first two nodes, and `job2` the second with a third."""

    def __init__(self, nodes=2):
        need_root()
        self._ip = need_tool("ip")
        self.watcher, *self.nodes = self._names = [
            f"opprofd-{os.getpid()}-{name}" for name in ("w", *range(nodes))
        ]

    def __enter__(self):
        for name in self._names:
            subprocess.run([self._ip, "netns", "add", name], check=True)
            self._run(name, "link set lo up")
        for index, node in enumerate(self.nodes):
            self._link(self.watcher, f"to{index}", f"10.77.{index}.1", node, "watch", f"10.77.{index}.2")
        self._link(self.nodes[0], "job", JOB_ADDRESSES[0], self.nodes[1], "job", JOB_ADDRESSES[1])
        for third in self.nodes[2:3]:
            self._link(self.nodes[1], "job2", SECOND_JOB_ADDRESSES[0], third, "job2", SECOND_JOB_ADDRESSES[1])
        return self

    def __exit__(self, *_):
        for name in self._names:
            subprocess.run([self._ip, "netns", "delete", name], check=False)

    def inside(self, name):
        """A launcher that keeps the command's PID."""
        return [need_tool("nsenter"), f"--net=/run/netns/{name}"]

    def set_link(self, node, up):
        self._run(self.nodes[node], f"link set watch {'up' if up else 'down'}")

    def _link(self, here, device, address, there, peer, peer_address):
        self._run(here, f"link add {device} type veth peer name {peer} netns {there}")
        for name, end, own in ((here, device, address), (there, peer, peer_address)):
            self._run(name, f"address add {own}/24 dev {end}")
            self._run(name, f"link set {end} up")

    def _run(self, name, command):
        subprocess.run([self._ip, "-n", name, *command.split()], check=True)
