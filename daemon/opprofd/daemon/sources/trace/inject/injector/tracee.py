"""One thread under ptrace, on x86-64."""

import contextlib
import ctypes
import enum
import errno
import os
import signal
from collections.abc import Callable

_PTRACE_CONT = 7
_PTRACE_GETREGS, _PTRACE_SETREGS = 12, 13
_PTRACE_DETACH = 17
_PTRACE_SYSCALL = 24
_PTRACE_GETREGSET, _PTRACE_SETREGSET = 0x4204, 0x4205
_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207
_PTRACE_GETSIGMASK, _PTRACE_SETSIGMASK = 0x420A, 0x420B
_PTRACE_O_TRACESYSGOOD = 1
_PTRACE_EVENT_STOP = 128
_SYSCALL_TRAP = signal.SIGTRAP | 0x80
_NT_X86_XSTATE = 0x202
_WALL = 0x40000000
_LARGEST_XSTATE = 32 * 1024
_SIGSET_BYTES = 8
_SYS_READ, _SYS_CLOSE, _SYS_GETRANDOM = 0, 3, 318
_ENDLESS_FILES = ("/dev/zero", "/dev/random", "/dev/urandom")
ERESTARTNOINTR, ERESTARTNOHAND = 513, 514

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
_libc.ptrace.restype = ctypes.c_long

_USER_REGS_STRUCT = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss "
    "fs_base gs_base ds es fs gs"
)


class Registers(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _USER_REGS_STRUCT.split()]

    def replace(self, **values: int) -> "Registers":
        changed = Registers.from_buffer_copy(self)
        for name, value in values.items():
            setattr(changed, name, value)
        return changed


class _Iovec(ctypes.Structure):
    _fields_ = (("base", ctypes.c_void_p), ("length", ctypes.c_size_t))


class Stop(enum.Enum):
    INTERRUPT = enum.auto()
    GROUP = enum.auto()  # job control has stopped the process
    SIGNAL = enum.auto()  # one is about to be delivered, and resuming passes it on
    SYSCALL = enum.auto()


class Tracee:
    def __init__(self, tid: int) -> None:
        self._tid = tid
        self._signal = 0
        self._request(_PTRACE_SEIZE, 0, _PTRACE_O_TRACESYSGOOD)

    def _request(self, request: int, address: int = 0, data: object = 0) -> None:
        if _libc.ptrace(request, self._tid, address, data) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def interrupt(self) -> None:
        self._request(_PTRACE_INTERRUPT)

    def stop(self, retries: Callable[[int, int], bool] = lambda number, stack_pointer: False) -> Stop:
        """Has the kernel restart a call that the stop made fail, unless the thread `retries` it itself.

        If a signal's handler runs first, the call still gives EINTR, as it would without us.
        """
        self.interrupt()
        stop = self.wait()
        registers = self.registers()
        # A `close` that fails has closed the descriptor all the same.
        failed = (
            registers.rax == -errno.EINTR and registers.orig_rax >= 0 and registers.orig_rax != _SYS_CLOSE
        )
        if failed and not retries(registers.orig_rax, registers.rsp):
            self.set_registers(registers.replace(rax=-ERESTARTNOHAND))
        elif self._filled_part(registers):
            self.set_registers(registers.replace(rax=-ERESTARTNOINTR))
        return stop

    def _filled_part(self, registers: Registers) -> bool:
        """With zeros or random bytes. Such a call never sleeps, so it cannot be seen coming, but it can be repeated."""
        if registers.orig_rax == _SYS_READ and 0 < registers.rax < registers.rdx:
            with contextlib.suppress(FileNotFoundError):
                return os.readlink(f"/proc/{self._tid}/fd/{registers.rdi}") in _ENDLESS_FILES
        return bool(registers.orig_rax == _SYS_GETRANDOM and 0 < registers.rax < registers.rsi)

    def wait(self) -> Stop:
        # Without WNOWAIT the kernel forgets the signal of this stop, and our death would lose it.
        event = os.waitid(os.P_PID, self._tid, os.WSTOPPED | os.WEXITED | os.WNOWAIT | _WALL)
        if event is None or event.si_code != os.CLD_TRAPPED:
            raise ProcessLookupError
        number = event.si_status & 0xFF
        self._signal = 0
        if event.si_status >> 8 == _PTRACE_EVENT_STOP:
            return Stop.INTERRUPT if number == signal.SIGTRAP else Stop.GROUP
        if number == _SYSCALL_TRAP:
            return Stop.SYSCALL
        self._signal = number
        return Stop.SIGNAL

    def resume(self, until_syscall: bool = False) -> Stop:
        self._request(_PTRACE_SYSCALL if until_syscall else _PTRACE_CONT, 0, self._signal)
        return self.wait()

    def detach(self) -> None:
        self._request(_PTRACE_DETACH, 0, self._signal)

    def registers(self) -> Registers:
        registers = Registers()
        self._request(_PTRACE_GETREGS, 0, ctypes.byref(registers))
        return registers

    def set_registers(self, registers: Registers) -> None:
        self._request(_PTRACE_SETREGS, 0, ctypes.byref(registers))

    def xstate(self) -> bytes:
        buffer = ctypes.create_string_buffer(_LARGEST_XSTATE)
        vector = _Iovec(ctypes.addressof(buffer), len(buffer))
        self._request(_PTRACE_GETREGSET, _NT_X86_XSTATE, ctypes.byref(vector))
        return buffer.raw[: vector.length]

    def set_xstate(self, xstate: bytes) -> None:
        buffer = ctypes.create_string_buffer(xstate, len(xstate))
        vector = _Iovec(ctypes.addressof(buffer), len(buffer))
        self._request(_PTRACE_SETREGSET, _NT_X86_XSTATE, ctypes.byref(vector))

    def signal_mask(self) -> int:
        mask = ctypes.c_uint64()
        self._request(_PTRACE_GETSIGMASK, _SIGSET_BYTES, ctypes.byref(mask))
        return mask.value

    def set_signal_mask(self, mask: int) -> None:
        self._request(_PTRACE_SETSIGMASK, _SIGSET_BYTES, ctypes.byref(ctypes.c_uint64(mask)))
