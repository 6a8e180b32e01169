"""The object of a long wait: which pipe, file or socket, and who else holds it. All of it is read from /proc."""

import os
import stat
import time
from collections.abc import Iterator
from itertools import islice

import psutil

from opprofd.common.text import storable
from opprofd.common.units import SECOND
from opprofd.daemon.linux import procfs
from opprofd.daemon.linux.owner import owner_of, real_user
from opprofd.daemon.sources.python.waits.descriptors import Descriptors
from opprofd.protos.v1.common_pb2 import Process
from opprofd.protos.v1.window_pb2 import Blocker

# System calls of x86-64 whose first argument is a descriptor.
_ACTIONS = {
    **dict.fromkeys((0, 17, 19, 45, 47), "read"),  # read, pread64, readv, recvfrom, recvmsg
    **dict.fromkeys((1, 18, 20, 44, 46, 74, 75), "write"),  # their counterparts, fsync, fdatasync
    **dict.fromkeys((43, 288), "accept"),  # and accept4
    **dict.fromkeys((72, 73), "lock"),  # fcntl, flock
}
_WRITE = (b"1 ", b"20 ")  # write and writev, as a `syscall` file begins
_FUTEX, _FUTEX_PRIVATE_FLAG = 202, 128
_connections = (
    getattr(psutil.Process, "net_connections", None) or psutil.Process.connections
)  # before psutil 6
_STREAMS = {0: "stdin", 1: "stdout", 2: "stderr"}
_GENERATIONS_UP = 2
_MOST_RELATIVES, _MOST_DESCRIPTORS, _MOST_HOLDERS, _MOST_THREADS = 128, 512, 8, 8
_LONG_WAIT_NS, _EXAMINE_AGAIN_NS = SECOND, 10 * SECOND
_ON_OTHERS = ("child", "pipe", "socket", "poll", "lock")
_REST_FACTOR = 500  # listing a host's processes or sockets can be slow


class BlockerFinder:
    """Knows a thread's blocker once every look for a second has found it in the same sleep."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._children: list[int] = []
        self._due_ns = self._examine_ns = self._rested_ns = 0
        self.blocker: Blocker | None = None

    def forget(self) -> None:
        self.blocker, self._due_ns, self._examine_ns = None, time.monotonic_ns() + _LONG_WAIT_NS, 0

    def still_in(self, kind: str, call: bytes, polled: list[int]) -> None:
        now_ns = time.monotonic_ns()
        if now_ns < self._due_ns:
            return
        self._due_ns = now_ns + _LONG_WAIT_NS
        if now_ns >= max(self._examine_ns, self._rested_ns):
            began_ns = time.thread_time_ns()
            children = _descendants(self._pid) if kind in _ON_OTHERS else []
            children = [child for child in children if _may_know(self._pid, child)]
            self.blocker = _blocker_of(self._pid, kind, call, polled, children)
            self._children = children if kind in ("child", "pipe") else []
            self._examine_ns = now_ns + _EXAMINE_AGAIN_NS
            self._rested_ns = now_ns + _REST_FACTOR * (time.thread_time_ns() - began_ns)
        if self.blocker is not None and self._children:
            times = [ns for ns in map(procfs.process_cpu_ns, self._children) if ns is not None]
            # A new message, since another thread may be copying the old one.
            blocker = Blocker.FromString(self.blocker.SerializeToString())
            blocker.children_cpu_ns = sum(times)
            if len(times) < len(self._children):
                blocker.ClearField("children_cpu_ns")
            self.blocker = blocker


def _blocker_of(pid: int, kind: str, call: bytes, polled: list[int], children: list[int]) -> Blocker:
    """`call` is the thread's `syscall` file, and `polled` the descriptors that it waits on together."""
    if kind == "child":
        blocker = _for_child(children)
    elif kind == "pipe" and polled:
        blocker = _on_descriptor(pid, polled[0], "read")
        blocker.action = ""  # a poll does not say
    else:
        blocker = _in_call(pid, call) or _polling(pid, polled)
        if (blocker.kind, blocker.action) == ("pipe", "read"):  # its writer may be stuck on another pipe
            blocker = _on_full_pipe([one.pid for one in blocker.holders if one.pid in children]) or blocker
    blocker.kind = blocker.kind or kind
    zombies = (child for child in children if (its := procfs.read_stat(child)) and its.ended)
    blocker.zombies.extend(map(_named, islice(zombies, _MOST_HOLDERS)))
    blocker.forked = bool((own := procfs.read_stat(pid)) and own.forked)
    return blocker


def _in_call(pid: int, call: bytes) -> Blocker | None:
    words = call.split()
    if len(words) < 4 or not words[0].isdigit():
        return None
    if int(words[0]) == _FUTEX:
        return Blocker(action="lock" if int(words[2], 16) & _FUTEX_PRIVATE_FLAG else "")
    action = _ACTIONS.get(int(words[0]))
    return _on_descriptor(pid, int(words[1], 16), action) if action else None


def _on_descriptor(pid: int, descriptor: int, action: str) -> Blocker:
    kind, link = Descriptors(pid).kind_of(descriptor), procfs.read_link(pid, f"fd/{descriptor}")
    blocker = Blocker(kind=kind, action=action, name=_STREAMS.get(descriptor, ""))
    if kind == "socket":
        blocker.name = _polling(pid, [descriptor]).name
    elif kind == "file":
        blocker.name = storable(link)
    elif link.startswith(("/dev/pts/", "/dev/tty")):
        blocker.kind = "terminal"
    if kind == "pipe" or action == "lock":
        mode = {"read": stat.S_IWUSR, "write": stat.S_IRUSR}.get(action, stat.S_IRWXU)
        holders = (other for other in _family(pid) if _holds(other, link, mode))
        others = (other for other in holders if other != pid or kind == "pipe")
        held_by = islice(others, _MOST_HOLDERS)
        blocker.holders.extend(_named(other) if _may_know(pid, other) else Process() for other in held_by)
    return blocker


def _polling(pid: int, descriptors: list[int]) -> Blocker:
    sockets = [one for one in descriptors if Descriptors(pid).kind_of(one) == "socket"]
    connections = procfs.ask(pid, _connections) if sockets else None
    waited_on = [one for one in connections or () if one.fd in sockets]
    if listening := next((one for one in waited_on if one.status == psutil.CONN_LISTEN), None):
        return Blocker(kind="socket", action="accept", name=f"port {listening.laddr[1]}")
    peers = (f"{one.raddr[0]}:{one.raddr[1]}" for one in waited_on if one.raddr)
    return Blocker(name=next(peers, ""))


def _for_child(children: list[int]) -> Blocker:
    return _on_full_pipe(children) or Blocker(child=_named(max(children)) if children else None)


def _on_full_pipe(children: list[int]) -> Blocker | None:
    """Any of a child's threads counts, since a queue is written by one of its own."""
    for child in children:
        for tid in procfs.thread_ids(child)[:_MOST_THREADS]:
            call = procfs.read(child, f"task/{tid}/syscall")
            blocker = _in_call(child, call) if call.startswith(_WRITE) else None
            if blocker and blocker.kind == "pipe":
                blocker.child.CopyFrom(_named(child))
                return blocker
    return None


def _family(pid: int) -> Iterator[int]:
    """Nearest first. The other end of a shell's pipeline is a sibling, or a sibling of the launcher."""
    seen: set[int] = set()
    for _ in range(_GENERATIONS_UP + 1):
        for relative in (pid, *_descendants(pid)):
            if relative not in seen and len(seen) < _MOST_RELATIVES:
                seen.add(relative)
                yield relative
        own = procfs.read_stat(pid)
        if own is None or (pid := own.parent_pid) <= 0:
            return


def _descendants(pid: int) -> list[int]:
    children = procfs.ask(pid, lambda process: process.children(recursive=True)) or []
    return [child.pid for child in children[:_MOST_RELATIVES]]


def _holds(pid: int, link: str, mode: int) -> bool:
    """The permissions of a descriptor's link say whether it was opened to read or to write."""
    for name in procfs.list_folder(pid, "fd")[:_MOST_DESCRIPTORS]:
        if procfs.read_link(pid, f"fd/{name}") == link:
            try:
                if os.lstat(procfs.path(pid, f"fd/{name}")).st_mode & mode:
                    return True
            except OSError:
                return False
    return False


def _may_know(pid: int, other: int) -> bool:
    """The job's user reads its windows, and must learn nothing there of other users' processes."""
    user = real_user(pid)
    return user == 0 or (user == real_user(other) and owner_of(other) in (owner_of(pid), None))


def _named(pid: int) -> Process:
    return Process(pid=pid, name=storable(procfs.thread_name(pid, pid)))
