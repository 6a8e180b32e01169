"""The recovery frame: a signal frame from which rt_sigreturn restores a thread, as the kernel's own would be.

See arch/x86/kernel/signal_64.c and fpu/signal.c in Linux.
"""

import struct
from typing import NamedTuple

from .tracee import ERESTARTNOHAND, ERESTARTNOINTR, Registers

_RED_ZONE_BYTES = 128
_XSAVE_ALIGNMENT = 64

_SIGCONTEXT_ORDER = "r8 r9 r10 r11 r12 r13 r14 r15 rdi rsi rbp rbx rdx rax rcx rsp rip eflags"
# uc_flags, uc_stack.ss_flags; the registers, cs, ss, fpstate; uc_sigmask
_UCONTEXT = struct.Struct("<Q16xi12x" + "18qH4xH32xQ64x" + "Q")
_SIGINFO_BYTES = 128
_UC_FP_XSTATE, _UC_SIGCONTEXT_SS, _UC_STRICT_RESTORE_SS = 1, 2, 4
# SS_ONSTACK | SS_DISABLE is invalid, so the thread's alternate stack (faulthandler's) stays as it is.
_KEEP_ALTERNATE_STACK = 3

_SW_BYTES = struct.Struct("<IIQI28x")  # magic1, extended_size, xfeatures, xstate_size
_SW_BYTES_OFFSET = 464  # where ptrace puts the enabled features
_XSTATE_BV_OFFSET = 512
_FP_XSTATE_MAGIC1 = 0x46505853
_FP_XSTATE_MAGIC2 = struct.pack("<I", 0x46505845)
_XFEATURE_TILE_DATA = 1 << 18
_TILE_DATA_BYTES = 8192  # the last component of the state

_ERESTARTSYS, _ERESTART_RESTARTBLOCK = 512, 516
RESTART_CODES = (-_ERESTARTSYS, -ERESTARTNOINTR, -ERESTARTNOHAND, -_ERESTART_RESTARTBLOCK)
_SYSCALL_INSTRUCTION_BYTES = 2


class ThreadState(NamedTuple):
    registers: Registers
    xstate: bytes
    signal_mask: int


def build_frame(state: ThreadState) -> tuple[int, bytes]:
    """The frame's address, a multiple of 16, and its bytes. rt_sigreturn wants that address in rsp."""
    registers = _restarted(state.registers)
    fpstate = signal_fpstate(state.xstate)
    fpstate_address = (registers.rsp - _RED_ZONE_BYTES - len(fpstate)) & -_XSAVE_ALIGNMENT
    address = (fpstate_address - _SIGINFO_BYTES - _UCONTEXT.size) & -16
    context = _UCONTEXT.pack(
        _UC_FP_XSTATE | _UC_SIGCONTEXT_SS | _UC_STRICT_RESTORE_SS,
        _KEEP_ALTERNATE_STACK,
        *(getattr(registers, name) for name in _SIGCONTEXT_ORDER.split()),
        registers.cs,
        registers.ss,
        fpstate_address,
        state.signal_mask,
    )
    return address, context.ljust(fpstate_address - address, b"\0") + fpstate


def signal_fpstate(xstate: bytes) -> bytes:
    """ptrace's extended state, in the form that a signal frame needs.

    With AMX, ptrace always includes the tiles, but a thread that has not used them may present only the
    rest. Given more, the kernel silently restores just x87 and SSE. Some kernels look for the closing word
    at the size we state and some at the thread's own, so it stands at both.
    """
    (features,) = struct.unpack_from("<Q", xstate, _SW_BYTES_OFFSET)
    (in_use,) = struct.unpack_from("<Q", xstate, _XSTATE_BV_OFFSET)
    size = len(xstate)
    fpstate = bytearray(xstate + _FP_XSTATE_MAGIC2)
    if features & _XFEATURE_TILE_DATA and not in_use & _XFEATURE_TILE_DATA:
        features &= ~_XFEATURE_TILE_DATA
        size -= _TILE_DATA_BYTES
        fpstate[size : size + len(_FP_XSTATE_MAGIC2)] = _FP_XSTATE_MAGIC2
    extended_size = size + len(_FP_XSTATE_MAGIC2)
    _SW_BYTES.pack_into(fpstate, _SW_BYTES_OFFSET, _FP_XSTATE_MAGIC1, extended_size, features, size)
    return bytes(fpstate)


def _restarted(registers: Registers) -> Registers:
    """The kernel's rule for an interrupted system call, which it does not apply after rt_sigreturn.

    By then it has forgotten the time that was left, so the call begins anew: restart_syscall would give EINTR.
    """
    if registers.orig_rax < 0 or registers.rax not in RESTART_CODES:
        return registers
    return registers.replace(rax=registers.orig_rax, rip=registers.rip - _SYSCALL_INSTRUCTION_BYTES)
