"""A job that `run` starts: it gets our signals, our terminal and nothing else of ours."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence

from opprofd.analysis.errors import OpprofdError

_FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80


def hold_signals() -> set[int | signal.Signals]:
    """Call it before any thread starts: they inherit the mask. Returns the mask that the job is to have."""
    return signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)


class Job:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        mask: set[int | signal.Signals],
        stdout_to_stderr: bool,
    ) -> None:
        try:
            self.pid = os.posix_spawnp(
                command[0],
                list(command),
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)] if stdout_to_stderr else [],
                setsigmask=mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
            )
        except OSError as error:
            remedy = f"for a script, write `opprofd run -- python {command[0]}`"
            raise OpprofdError(f"cannot run {command[0]}: {error.strerror}", remedy) from None
        self._lock = threading.Lock()
        self._reaped = False

    def forward_signals(self, after_its_end: Callable[[], None]) -> None:
        threading.Thread(target=self._forward, args=(after_its_end,), daemon=True).start()

    def wait(self) -> int:
        """Its exit code, as a shell gives it."""
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        with self._lock:  # once it is reaped, its PID may be another process's
            self._reaped = True
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return code if code >= 0 else 128 - code

    def _forward(self, after_its_end: Callable[[], None]) -> None:
        while True:
            caught = signal.sigwaitinfo(_FORWARDED)
            with self._lock, contextlib.suppress(ProcessLookupError):
                if self._reaped:
                    after_its_end()
                elif caught.si_code != _SI_KERNEL or caught.si_signo == signal.SIGHUP:
                    os.kill(self.pid, caught.si_signo)  # the terminal sends its Ctrl-C to the job by itself
