"""The parent of a job that `run` starts.

It only starts the job, forwards signals and waits. All profiling and printing happens in a second child,
the profiler, so nothing that befalls it (an exception, a crash, a hang, the OOM killer) touches the job or
its exit code. The two speak over a pipe: the profiler sends the job's environment or a refusal, and is sent
the job's PID and then each request to stop.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from opprofd.cli.environment import inherited_environment
from opprofd.cli.output import warn
from opprofd.common.errors import OpprofdError

TIMEOUT_S = 30.0
"""For the profiler to get ready, and for each of the two requests that it stop."""

_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_FROM_OUR_WRITES = {signal.SIGPIPE, signal.SIGXFSZ}  # which Python ignores
_BLOCKED = signal.valid_signals() - _JOB_CONTROL - _FROM_OUR_WRITES
_FROM_THE_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
_SKIP_THE_WAIT = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_SENT_TO_GROUPS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_WITNESS_WAIT_S = 0.25
_SI_KERNEL = 0x80


def run_job(
    command: Sequence[str], profile: Callable[[Connection], None], stdout_to_stderr: bool
) -> NoReturn:
    """Exits with the job's code, as a shell gives it. Call it before any thread starts."""
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the kernel drops exit codes
    if callable(signal.getsignal(signal.SIGINT)):
        # Until the job starts, a signal ends us as it would the job.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    profiler, environment = _start_profiler(profile)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)

    def restore_signals() -> None:
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        job = subprocess.Popen(
            command,
            env=environment,
            stdout=2 if stdout_to_stderr else None,
            close_fds=False,
            preexec_fn=restore_signals,
        )
    except OSError as error:
        remedy = f"for a script, write `opprofd run -- python {command[0]}`"
        raise OpprofdError(f"cannot run {command[0]}: {error.strerror}", remedy) from None
    if profiler:
        profiler.send(job.pid)
    code = _forward_signals(job)
    if profiler:
        profiler.stop()
    os._exit(code if code >= 0 else 128 - code)  # a flush that fails at exit would make it 120


def _forward_signals(job: "subprocess.Popen[bytes]") -> int:
    """Until the job ends, and only those that it lacks: a second SIGTERM may abort its checkpoint."""
    witness = _Witness()
    too_early = signal.sigpending()  # the job may not have existed yet
    while job.poll() is None:
        caught = signal.sigwaitinfo(_BLOCKED)
        number = caught.si_signo
        to_group = number in _FROM_THE_TERMINAL and caught.si_code == _SI_KERNEL
        to_group |= witness.saw(number)
        has_it = to_group and number not in too_early and os.getpgid(job.pid) == os.getpgrp()
        too_early.discard(number)
        if number != signal.SIGCHLD and not has_it:
            with contextlib.suppress(PermissionError):  # it has changed its user
                job.send_signal(number)
    return job.returncode


class _Witness:
    """An idle `cat` in our process group and cgroup. It ends with us, as its stdin closes.

    A signal does not tell whether it was sent to us alone, or to all as by `timeout` and Slurm. In the second
    case this process dies of it. A fork of ours would also be hit by `pkill opprofd`, which misses the job.
    """

    def __init__(self) -> None:
        self._process = self._start()

    def saw(self, number: int) -> bool:
        """Also to be called for SIGCHLD, so that a death of its own is not taken for a later signal's."""
        if self._process is None:
            return False
        try:
            code = self._process.wait(_WITNESS_WAIT_S if number in _SENT_TO_GROUPS else 0)
        except subprocess.TimeoutExpired:
            return False
        self._process = self._start() if code < 0 else None
        if code == -number:
            signal.sigtimedwait({number}, 0)  # `timeout` signals us first, and then the group
        return code == -number

    @staticmethod
    def _start() -> "subprocess.Popen[bytes] | None":
        def expose() -> None:
            for number in _SENT_TO_GROUPS:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SENT_TO_GROUPS)

        with contextlib.suppress(OSError):  # then every signal is forwarded
            return subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, preexec_fn=expose
            )
        return None


def _start_profiler(profile: Callable[[Connection], None]) -> "tuple[_Profiler | None, Mapping[str, str]]":
    """With the job's environment. Only a refusal of what the user asked for keeps the job from starting."""
    try:
        profiler = _Profiler(profile)
        if profiler.pipe.poll(TIMEOUT_S):
            if isinstance(answer := profiler.pipe.recv(), OpprofdError):
                raise answer
            return profiler, answer
        os.kill(profiler.pid, signal.SIGKILL)
        why = f"the profiler was not ready after {TIMEOUT_S:g} s"
    except EOFError:
        why = "the profiler could not start"
    except OSError as error:
        why = f"the profiler could not start: {error.strerror}"
    warn(f"{why}, so the job runs without it")
    return None, inherited_environment()


class _Profiler:
    def __init__(self, profile: Callable[[Connection], None]) -> None:
        self.pipe, its_end = Pipe()
        mask = signal.pthread_sigmask(
            signal.SIG_BLOCK, _BLOCKED
        )  # what is sent to the whole group is the job's
        try:
            self.pid = os.fork()
            if not self.pid:
                self.pipe.close()
                _run_and_exit(profile, its_end)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            its_end.close()

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # it has ended
            self.pipe.send(message)

    def stop(self) -> None:
        """Asks it to end in order, then to stop waiting for the daemon, then kills it. Ctrl-C skips a wait."""
        for _ in range(2):
            self.send("stop")
            if self._ends_in_time():
                return
        os.kill(self.pid, signal.SIGKILL)
        warn("the profiler did not finish and was stopped")

    def _ends_in_time(self) -> bool:
        deadline_s = time.monotonic() + TIMEOUT_S
        while not (ended := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG)):
            caught = signal.sigtimedwait(
                {signal.SIGCHLD, *_SKIP_THE_WAIT}, max(deadline_s - time.monotonic(), 0)
            )
            if caught is None or caught.si_signo in _SKIP_THE_WAIT:
                return False
        if ended.si_code != os.CLD_EXITED:
            warn(f"the profiler died of signal {ended.si_status}; `opprofd report` shows what it saved")
        return True


def _run_and_exit(profile: Callable[[Connection], None], pipe: Connection) -> NoReturn:
    try:
        profile(pipe)
        sys.stdout.flush()
    except (EOFError, ConnectionError):  # our parent has gone, or the reader of our output
        pass
    except OpprofdError as error:
        warn(error)
    except Exception as error:
        warn(f"the profiler failed: {error!r} (set OPPROFD_DEBUG=1 to see where)")
        if os.getenv("OPPROFD_DEBUG"):
            traceback.print_exc()
    finally:
        os._exit(0)
