"""Finding the agent that a process holds, and reaching it through one of those in agent/sockets.py."""

import contextlib
import os
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from opprofd.common.errors import DeniedError
from opprofd.daemon.linux import procfs
from opprofd.daemon.linux.libc import LIBC, checked, syscall
from opprofd.daemon.targets.exits import open_pidfd
from opprofd.daemon.targets.target import Target

_SYS_PIDFD_GETFD = 438  # the same on every architecture
_CLONE_NEWNET = 0x40000000
_UCRED = struct.Struct("iII")
# A line of /proc/net/unix whose flags are __SO_ACCEPTCON: a listener.
_LISTENER = rb"00010000 \w+ \w+ +(\d+) @(opprofd-agent-%d-(\d{1,9})-[0-9a-f]{16})$"


@dataclass(frozen=True)
class AgentAddress:
    name: bytes
    socket_pair_fd: int


def find_agent(target: Target) -> AgentAddress | None:
    """It touches nothing. Anybody can bind such a name, so only a socket of the process itself counts."""
    sockets = procfs.read(target.pid, "net/unix")
    if b"@opprofd-agent-" not in sockets:
        return None
    for inode, name, socket_pair in re.findall(_LISTENER % target.status().own_pid, sockets, re.MULTILINE):
        files = (procfs.read_link(target.pid, f"fd/{fd}") for fd in procfs.list_folder(target.pid, "fd"))
        if f"socket:[{int(inode)}]" in files:
            return AgentAddress(b"\0" + name, int(socket_pair))
    return None


def reach_agent(target: Target, address: AgentAddress) -> socket.socket:
    try:
        return _by_socket_pair(target, address)
    except OSError:  # before Linux 5.6, or we may not ptrace the job
        pass
    try:
        return _by_listener(target, address)
    except OSError as error:
        raise DeniedError(
            f"the agent in process {target.pid} cannot be reached: {error.strerror or error}",
            "run opprofd as root, or inside the job's container",
        ) from None


def _by_socket_pair(target: Target, address: AgentAddress) -> socket.socket:
    with contextlib.ExitStack() as stack:
        if (pidfd := open_pidfd(target)) is None:
            raise ProcessLookupError
        stack.callback(os.close, pidfd)
        fd = syscall(_SYS_PIDFD_GETFD, pidfd, address.socket_pair_fd, 0)
        stack.callback(os.close, fd)
        jobs_end = socket.socket(fileno=fd)
        stack.callback(jobs_end.detach)
        _require_peer(jobs_end, target)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        stack.enter_context(theirs)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno()))]
        try:
            jobs_end.sendmsg([b"!"], rights, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except OSError:
            ours.close()
            raise
        return ours


def _by_listener(target: Target, address: AgentAddress) -> socket.socket:
    if os.readlink(procfs.path(target.pid, "ns/net")) == procfs.read_link("thread-self", "ns/net"):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    else:
        with ThreadPoolExecutor(1) as throwaway:  # a thread has a network namespace of its own
            connection = throwaway.submit(_socket_in_namespace_of, target).result()
    try:
        connection.setblocking(False)
        connection.connect(address.name)
        _require_peer(connection, target)
    except OSError:
        connection.close()
        raise
    return connection


def _socket_in_namespace_of(target: Target) -> socket.socket:
    with open(procfs.path(target.pid, "ns/net"), "rb") as namespace:
        checked(LIBC.setns(namespace.fileno(), _CLONE_NEWNET))
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _require_peer(connection: socket.socket, target: Target) -> None:
    pid, _, _ = _UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
    if pid != target.pid or not target.alive():
        raise PermissionError("another process is at the other end of its socket")
