"""When the main thread may be stopped, going by the system call that it is in.

A stop wakes a sleeping call as a signal would (see "stop signals" in signal(7)). Some calls then resume
unseen. Some fail with EINTR: `Tracee.stop` restarts those, but their timeout begins again. Some return with
part of their work done, which nothing can undo.
"""

import os
import time
from typing import NamedTuple

_RESUMING = {7: "poll", 23: "select", 34: "pause", 35: "nanosleep", 61: "wait4", 70: "msgrcv", 72: "fcntl"}
_RESUMING |= {73: "flock", 130: "rt_sigsuspend", 202: "futex", 219: "restart_syscall", 230: "clock_nanosleep"}
_RESUMING |= {243: "mq_timedreceive", 247: "waitid", 270: "pselect6", 271: "ppoll"}
_READS = {0: "read", 19: "readv"}
_FAILING = {232: "epoll_wait", 281: "epoll_pwait", 441: "epoll_pwait2", 128: "rt_sigtimedwait", 65: "semop"}
_FAILING |= {220: "semtimedop", 42: "connect", 43: "accept", 288: "accept4", 45: "recvfrom", 47: "recvmsg"}
_FAILING |= _READS
_PARTIAL = {1: "write", 20: "writev", 328: "pwritev2", 44: "sendto", 46: "sendmsg", 307: "sendmmsg"}
_PARTIAL |= {299: "recvmmsg", 40: "sendfile", 275: "splice", 278: "vmsplice", 208: "io_getevents"}
_PARTIAL |= {333: "io_pgetevents", 426: "io_uring_enter"}
_FLAGS_ARGUMENT = {45: 3, 47: 2}  # of recvfrom and recvmsg
_MSG_WAITALL = 0x100
_FILES_WITHOUT_TIMEOUT = ("pipe:", "anon_inode:", "/dev/pts/", "/dev/tty")

_FIRST_POLLS, _FIRST_POLL_S = 50, 0.0003
_JUST_BEGUN_S = 0.02  # the most that a restart adds to a timeout
_AFTER_PARTIAL_S = 1.0


class Syscall(NamedTuple):
    number: int
    arguments: list[int]
    stack_pointer: int


def sleeping_in(pid: int) -> Syscall | None:
    """None if the main thread runs, which may be inside a call too."""
    with open(f"/proc/{pid}/syscall") as file:
        words = file.read().split()
    if words[0] in ("running", "-1"):
        return None
    number, *arguments, stack_pointer, _ = (int(word, 0) for word in words)
    return Syscall(number, arguments, stack_pointer)


class SyscallMonitor:
    """`retried` is a wait that the job is known to take up again, for the time that is left, after EINTR."""

    def __init__(self, pid: int, retried: Syscall | None) -> None:
        self._pid = pid
        self._retried = retried
        self._partial, self._partial_at = "", -_AFTER_PARTIAL_S
        self._sleeps, self._polled_at = 0, -_JUST_BEGUN_S
        for _ in range(_FIRST_POLLS):
            self.obstacle()
            time.sleep(_FIRST_POLL_S)

    def obstacle(self) -> str | None:
        """The name of a call that a stop could disturb now."""
        now, (interruptible, sleeps) = time.monotonic(), self._read_status()
        just_begun = sleeps != self._sleeps and now - self._polled_at < _JUST_BEGUN_S
        self._sleeps, self._polled_at = sleeps, now
        call = sleeping_in(self._pid)
        if call and interruptible and _may_return_short(call):
            self._partial, self._partial_at = (_PARTIAL | _FAILING)[call.number], now
        # A thread that makes such calls is often inside one when it is seen to run.
        if now - self._partial_at < _AFTER_PARTIAL_S:
            return self._partial
        if call is None or self._resumes(call):
            return None
        if call.number in _FAILING and just_begun and not _may_return_short(call):
            return None
        return (_PARTIAL | _FAILING).get(call.number, f"system call {call.number}")

    def is_retried(self, number: int, stack_pointer: int) -> bool:
        known = self._retried
        return known is not None and (known.number, known.stack_pointer) == (number, stack_pointer)

    def stopped(self) -> None:
        """Going back to sleep after a stop of ours begins no new wait."""
        self._polled_at = -_JUST_BEGUN_S

    def _resumes(self, call: Syscall) -> bool:
        if call.number not in _READS:
            return call.number in _RESUMING or self.is_retried(call.number, call.stack_pointer)
        try:
            return os.readlink(f"/proc/{self._pid}/fd/{call.arguments[0]}").startswith(_FILES_WITHOUT_TIMEOUT)
        except FileNotFoundError:
            return False

    def _read_status(self) -> tuple[bool, int]:
        with open(f"/proc/{self._pid}/status", "rb") as file:
            fields = dict(line.split(b":", 1) for line in file)
        return not fields[b"State"].strip().startswith(b"D"), int(fields[b"voluntary_ctxt_switches"])


def _may_return_short(call: Syscall) -> bool:
    if call.number in _FLAGS_ARGUMENT:
        return bool(call.arguments[_FLAGS_ARGUMENT[call.number]] & _MSG_WAITALL)
    return call.number in _PARTIAL
