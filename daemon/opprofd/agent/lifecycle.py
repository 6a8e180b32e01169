"""One agent a process: its thread, and what becomes of it at a fork and at exit."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import re
import signal
import sys
import warnings
from typing import Any

from .server import Server

THREAD_NAME = "opprofd-agent"
_EXIT_WAIT_S = 2.0
_IMPORT_WAIT_S = 5.0  # bounded, since the forking thread may be importing what ours waits for
_FORK_WARNING_FILTER = (
    "ignore",
    re.compile(r"This process .* is multi-threaded"),
    DeprecationWarning,
    None,
    0,
)

_server: Server | None = None
_starting = _thread.allocate_lock()
_hooked = False
_follow_forks = False


def start(method: str, follow_forks: bool) -> None:
    global _server, _hooked, _follow_forks
    with _starting:
        _follow_forks |= follow_forks
        if _server is not None and _server.reachable():
            return
        if not _hooked:
            _hooked = True
            atexit.register(stop)
            os.register_at_fork(
                before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork
            )
        server = _server = Server(method)
        # The thread inherits this mask, so it never takes a signal that is meant for the job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            # Not a threading.Thread: the job would see it, and might join it.
            _thread.start_new_thread(_run, (server,))
        except RuntimeError:
            server.release()
            _server = None
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run(server: Server) -> None:
    with contextlib.suppress(OSError), open("/proc/thread-self/comm", "wb", buffering=0) as name:
        name.write(THREAD_NAME.encode())
    with contextlib.suppress(BaseException):
        server.run()


def stop() -> None:
    """Python is about to end our thread where it stands. In an import, that would leave the import lock held."""
    with contextlib.suppress(Exception):
        if _server is not None and not _server.stopping:
            _server.stop(_EXIT_WAIT_S)
            _server.importing.acquire(timeout=_IMPORT_WAIT_S)


def _before_fork() -> None:
    """A module that our thread is importing would stay locked in the child for ever."""
    if _server is not None:
        _server.importing.acquire(timeout=_IMPORT_WAIT_S)
    _hide_fork_warning()


def _after_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # it was not acquired
        if _server is not None:
            _server.importing.release()


def _hide_fork_warning() -> None:
    """Python 3.12 warns of a fork with threads. The job hears of it only if it has threads of its own."""
    if sys.version_info < (3, 12):
        return
    with contextlib.suppress(Exception):
        filters: Any = warnings.filters
        if _FORK_WARNING_FILTER in filters:
            filters.remove(_FORK_WARNING_FILTER)
        if _server is not None and len(os.listdir("/proc/self/task")) == 2:
            filters.insert(0, _FORK_WARNING_FILTER)


def _after_fork() -> None:
    """The child has the parent's sockets but not its thread."""
    global _server, _starting
    inherited, _server, _starting = _server, None, _thread.allocate_lock()
    with contextlib.suppress(Exception):
        if inherited is not None:
            inherited.release(forked=True)
        if _follow_forks:
            start("import", follow_forks=True)
