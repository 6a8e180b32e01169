"""Real child processes to profile. The other half of the handshake is tests/jobs/harness.py."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = Path(__file__).parent.parent / "jobs"
PATIENCE_S = 120


def wait_until(condition, what, timeout=PATIENCE_S):
    """Polls until `condition()` is true and returns it. The timeout only ends a test that has failed."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


class Job:
    """Runs `script` (absolute, or under tests/jobs) and waits until it has said `ready` that many times.

    `launcher` goes before the interpreter and `python_args` after it.
    """

    def __init__(
        self, script, *args, python=sys.executable, launcher=(), python_args=(), env=None, ready=1, **popen
    ):
        self._folder = tempfile.TemporaryDirectory(prefix="opprofd-job-")
        self.folder = Path(self._folder.name)
        self.folder.chmod(0o777)  # some jobs run as another user
        environment = {
            **os.environ,
            "PYTHONPATH": str(JOBS),
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "JOB_FOLDER": str(self.folder),
            **(env or {}),
        }
        with open(self.folder / "stdout", "wb") as stdout, open(self.folder / "stderr", "wb") as stderr:
            self.process = subprocess.Popen(
                [*map(str, launcher), str(python), *python_args, str(JOBS / script), *map(str, args)],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=environment,
                start_new_session=True,
                **popen,
            )
        self.pid = self.process.pid
        try:
            self.wait_for("ready", ready)
        except BaseException:
            self.kill()
            raise

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    def wait_for(self, text, count=1):
        def said():
            ended = self.process.poll() is not None
            found = self.stdout.count(text) >= count
            assert found or not ended, f"the job ended before saying {text!r}:\n{self.stdout}\n{self.stderr}"
            return found

        wait_until(said, f"the job to say {text!r}")

    def tell(self, word):
        """Makes `harness.told(word)` true in the job."""
        (self.folder / word).touch()

    def await_end(self):
        """Leaves it a zombie, from which any kernel can tell how it ended."""
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    def finish(self, code=0, silent=True):
        """Asks the job to end, checks that it was unharmed, and returns its stdout."""
        self.tell("stop")
        assert self.process.wait(PATIENCE_S) == code, self.stderr
        assert not (silent and self.stderr), self.stderr
        return self.stdout

    def kill(self):
        with contextlib.suppress(OSError):
            self.tell("stop")
        if self.process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.process.wait()
        self._folder.cleanup()
