"""Stopping one thread for as long as it takes to copy its stack.

The thread is seized and interrupted, which sends no signal, and is let go at its first stop. Whenever this
process dies, the kernel lets it go instead, with any signal that was on its way still to be delivered.
"""

import contextlib
import ctypes
import errno
import os
import signal
import time
from operator import attrgetter
from typing import NamedTuple

from .protocol import STACK_BYTES

_PTRACE_POKEUSER = 6
_PTRACE_GETREGS = 12
_PTRACE_DETACH = 17
_PTRACE_SEIZE = 0x4206
_PTRACE_INTERRUPT = 0x4207
_PTRACE_EVENT_STOP = 128
_WALL = 0x40000000
_ERESTARTNOHAND = 514
_SYS_TIMER_CREATE, _SYS_TIMER_SETTIME = 222, 223
_CLOCK_MONOTONIC = 1
_SIGEV_SIGNAL = 0
_RESETS_PER_TIMEOUT = 10

_WAITS = {
    "epoll_wait": 232,
    "epoll_pwait": 281,
    "epoll_pwait2": 441,
    "rt_sigtimedwait": 128,
    "semop": 65,
    "semtimedop": 220,
    "io_getevents": 208,
    "io_uring_enter": 426,  # it returns a count instead if it has submitted anything
}
_TRANSFERS = {"read": 0, "write": 1, "readv": 19, "writev": 20, "accept": 43, "accept4": 288}
_TRANSFERS |= {"sendto": 44, "recvfrom": 45, "sendmsg": 46, "recvmsg": 47, "recvmmsg": 299, "sendmmsg": 307}
_TRANSFERS |= {"sendfile": 40, "splice": 275, "preadv2": 327, "pwritev2": 328}
_SLEEPS = {"poll": 7, "select": 23, "nanosleep": 35, "wait4": 61, "futex": 202, "clock_nanosleep": 230}
_SLEEPS |= {"pselect6": 270, "ppoll": 271}
# Any stop makes these fail with EINTR, having done nothing. See signal(7).
_SAFE_TO_RESTART = frozenset((_WAITS | _TRANSFERS).values())
_IDLING = frozenset((_WAITS | _SLEEPS).values())
_USER_REGS = """r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss
    fs_base gs_base ds es fs gs"""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
_libc.ptrace.restype = _libc.process_vm_readv.restype = ctypes.c_long


class _UserRegs(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64 if name in ("rax", "orig_rax") else ctypes.c_uint64)
        for name in _USER_REGS.split()
    )


class _IoVec(ctypes.Structure):
    _fields_ = (("base", ctypes.c_uint64), ("length", ctypes.c_uint64))


class _SigEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_uint64),
        ("signo", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("padding", ctypes.c_byte * 48),
    )


class _TimerSpec(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_long) for name in ("interval_s", "interval_ns", "value_s", "value_ns"))


class StackCopy(NamedTuple):
    registers: tuple[int, ...]
    """As in a Note."""
    stack: bytes
    in_syscall: bool
    idling: bool
    """It was about to sleep or had just woken, which is not where its CPU time went."""


_registers = _UserRegs()
_noted = attrgetter("rip", "rsp", "rbx", "rbp", "r12", "r13", "r14", "r15")
_stack = ctypes.create_string_buffer(STACK_BYTES)
_local = _IoVec(ctypes.addressof(_stack), STACK_BYTES)
_remote = _IoVec(0, STACK_BYTES)


def seize(tid: int) -> None:
    """Raises OSError if the thread may not be traced, or is being traced already."""
    _ptrace(_PTRACE_SEIZE, tid)


def interrupt(tid: int, pid: int) -> None:
    """Asks a seized thread to stop. One that has called exec meanwhile has the process's id."""
    for its_id in (tid, pid):
        with contextlib.suppress(OSError):  # if it has ended, that is reported instead
            _ptrace(_PTRACE_INTERRUPT, its_id)
            return


def release_one() -> tuple[int, StackCopy | None] | None:
    """Copies and lets go a thread that has stopped or ended. Raises ChildProcessError if none is seized."""
    # WNOWAIT leaves a signal with the thread, where it survives our death.
    event = os.waitid(os.P_ALL, 0, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT | _WALL)
    if event is None:
        return None
    tid = event.si_pid
    if event.si_code not in (os.CLD_TRAPPED, os.CLD_STOPPED):
        os.waitpid(tid, _WALL)  # only now does its parent hear of it
        return tid, None
    is_signal = event.si_status >> 8 != _PTRACE_EVENT_STOP
    try:
        _ptrace(_PTRACE_GETREGS, tid, 0, ctypes.addressof(_registers))
        if _registers.rax == -errno.EINTR and _registers.orig_rax in _SAFE_TO_RESTART:
            # It entered the call after we saw it running. The kernel now restarts it, unless a handler runs.
            _ptrace(_PTRACE_POKEUSER, tid, _UserRegs.rax.offset, -_ERESTARTNOHAND)
        _remote.base = _registers.rsp
        one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
        size = _libc.process_vm_readv(tid, ctypes.byref(_local), one, ctypes.byref(_remote), one, no_flags)
        _ptrace(_PTRACE_DETACH, tid, 0, event.si_status if is_signal else 0)
    except ProcessLookupError:  # it has been killed, and its exit is still to be waited for
        return None
    stack, syscall = ctypes.string_at(_stack, max(size, 0)), _registers.orig_rax
    return tid, StackCopy(_noted(_registers), stack, syscall >= 0, syscall in _IDLING)


class Watchdog:
    """A timer that kills this process. The kernel keeps it, so it works even if we are stopped."""

    def __init__(self, timeout_ns: int) -> None:
        self._timer = ctypes.c_int()
        self._reset_interval_ns, self._next_reset_ns = timeout_ns // _RESETS_PER_TIMEOUT, 0
        self._setting = _TimerSpec(0, 0, *divmod(timeout_ns, 1_000_000_000))
        event = _SigEvent(signo=signal.SIGKILL, notify=_SIGEV_SIGNAL)
        _check(
            _libc.syscall(_SYS_TIMER_CREATE, _CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer))
        )

    def feed(self) -> None:
        if (now_ns := time.monotonic_ns()) >= self._next_reset_ns:
            self._next_reset_ns = now_ns + self._reset_interval_ns
            _check(_libc.syscall(_SYS_TIMER_SETTIME, self._timer, 0, ctypes.byref(self._setting), None))


def _ptrace(request: int, tid: int, address: int = 0, data: int = 0) -> None:
    _check(_libc.ptrace(request, tid, address, data))


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
