"""Running the real command line, and a real long-lived daemon."""

import contextlib
import json
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from tests.support.jobs import PATIENCE_S, wait_until

OPPROFD = [sys.executable, "-m", "opprofd"]


def opprofd(*args, code=0, launcher=(), **options):
    """Runs a command to its end, and checks its exit code (unless None) and that it showed no traceback."""
    command = [*map(str, launcher), *OPPROFD, *map(str, args)]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=2 * PATIENCE_S, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert code is None or result.returncode == code, result.stdout[-2000:] + result.stderr
    return result


def opprofd_json(command, *args, **options):
    return json.loads(opprofd(command, "--json", *args, **options).stdout)


def source(report, name, pid=None):
    return next(row for row in report["sources"] if row["name"] == name and pid in (None, row["pid"]))


class Served:
    """`opprofd serve`, on a Unix socket unless `listen` says otherwise. Use it in a `with`."""

    def __init__(self, *args, listen=None, state_dir=None, launcher=(), env=None):
        self._folder = tempfile.TemporaryDirectory(prefix="opprofd-")  # short, as a socket's path must be
        self.folder = Path(self._folder.name)
        self.state_dir = Path(state_dir or self.folder / "state")
        listen = listen or f"unix:{self.folder}/socket"
        command = [*launcher, *OPPROFD, "serve", "--listen", listen, "--state-dir", self.state_dir, *args]
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
            )
        self.pid = self.process.pid
        wait_until(lambda: "listening on " in self.log or self.process.poll() is not None, "the daemon")
        assert "listening on " in self.log, self.log
        self.address = self.log.partition("listening on ")[2].split()[0]

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    @property
    def metrics_address(self):
        return self.log.partition("metrics on ")[2].split()[0]

    def metric(self, name):
        """The value of one of the daemon's own figures, under --metrics-open."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = direct.open(f"http://{self.metrics_address}/metrics").read().decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.process.kill()
        self.process.wait()
        log = self.log
        self._folder.cleanup()
        assert "Traceback" not in log, log
