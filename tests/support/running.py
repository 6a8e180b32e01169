"""An opprofd command that is left running while the test acts on it."""

import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.cli import OPPROFD
from tests.support.jobs import PATIENCE_S, wait_until


class Running:
    """Use it in a `with`."""

    def __init__(self, *args, launcher=(), env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        with open(self._out, "wb") as out, open(self._err, "wb") as err:
            command = list(map(str, [*launcher, *OPPROFD, *args]))
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env, start_new_session=True
            )
        self.pid = self.process.pid

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def reports(self):
        """The whole JSON lines so far."""
        return [json.loads(line) for line in self.stdout.split("\n")[:-1]]

    def wait_until(self, condition, what):
        def holds():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"it ended before {what}:\n{self.stdout[-2000:]}\n{self.stderr}"
            return result

        return wait_until(holds, what)

    def wait_for_reports(self, count):
        self.wait_until(lambda: self.stdout.count("\n") >= count, f"{count} JSON lines")
        return self.reports()

    def finish(self, code=0, signal_number=None):
        if signal_number:
            self.process.send_signal(signal_number)
        assert self.process.wait(PATIENCE_S) == code, self.stderr
        assert "Traceback" not in self.stderr, self.stderr

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.process.wait()
        self._folder.cleanup()
