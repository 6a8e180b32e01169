"""A daemon of our own, on a Unix socket, that lives no longer than this process."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading

from opprofd.common.errors import OpprofdError

_LONGEST_FOLDER = 70  # a socket's whole path must fit in 108 bytes
_SHUTDOWN_S = 20


def _make_folder() -> str:
    """In the first place that has room: a full disk is among the reasons to look at a job."""
    for parent in filter(None, (os.getenv("TMPDIR"), "/tmp", "/dev/shm", "/var/tmp")):
        if len(parent := os.path.abspath(parent)) < _LONGEST_FOLDER and "," not in parent:
            with contextlib.suppress(OSError):
                with tempfile.TemporaryFile(dir=parent, buffering=0) as probe:
                    probe.write(b"room?")
                return tempfile.mkdtemp(prefix="opprofd-", dir=parent)
    raise OpprofdError(
        "there is no temporary folder with room for the daemon's socket",
        "set TMPDIR to a short path that you can write in",
    )


class PrivateDaemon:
    """Starts at once and gets ready in the background, while the caller loads its own modules."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OpprofdError(
                "processes can be profiled only on Linux", "use --address to reach a daemon there"
            )
        self._folder = _make_folder()
        self.address = f"unix:{self._folder}/socket"
        self._log = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - closed in close()
        search_path = os.pathsep.join(
            map(os.path.abspath, filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep)))
        )
        self._process = subprocess.Popen(
            [sys.executable, "-m", "opprofd", "serve", "--private", "--listen", self.address],
            stdin=subprocess.PIPE,  # it stops when this closes, which even our SIGKILL brings about
            stdout=subprocess.PIPE,
            stderr=None if os.getenv("OPPROFD_DEBUG") else self._log,
            cwd="/",  # -m searches the working folder, where a job may keep a numpy.py of its own
            env={**os.environ, "PYTHONPATH": search_path},
            start_new_session=True,  # Ctrl-C and Ctrl-Z are for us, not for it
        )
        self.pid = self._process.pid
        self._ready = False
        self._starting = threading.Lock()

    def wait_until_ready(self) -> None:
        assert self._process.stdout is not None
        with self._starting:
            self._ready = self._ready or any(
                line.startswith(b"listening on") for line in self._process.stdout
            )
        if not self._ready:
            self._log.seek(0)
            last_lines = self._log.read().decode(errors="replace").strip().splitlines()[-2:]
            raise OpprofdError(
                f"the daemon did not start: {' '.join(last_lines)}", "set OPPROFD_DEBUG=1 to see its log"
            )

    def close(self) -> None:
        self._process.terminate()  # not by its stdin: a child that we forked may hold that open
        try:
            self._process.communicate(timeout=_SHUTDOWN_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)
