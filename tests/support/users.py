"""Real other users, known only by their numbers, and a daemon that serves them."""

import contextlib
import json
import shutil
import signal
import tempfile
from pathlib import Path

from opprofd.client import Client, Credentials
from tests.support.cli import Served
from tests.support.jobs import JOBS, Job, wait_until
from tests.support.needs import need_python, need_root, need_tool

ADA, BOB = 41001, 41002


def as_user(uid):
    """A launcher for opprofd's own commands, which may be installed where only root can read."""
    keeps = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return [need_tool("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *keeps]


def token_of(user):
    """`user` is a number, or any word for a token that is bound to nobody."""
    return f"the-token-of-{user}".ljust(32, "x")


def reload(daemon):
    """Sends SIGHUP, and returns whether the reload succeeded."""

    def reloads():
        return [json.loads(line) for line in daemon.log.split("\n")[:-1] if '"audit": "reload"' in line]

    before = len(reloads())
    daemon.process.send_signal(signal.SIGHUP)
    return not wait_until(lambda: reloads()[before:], "the reload")[0]["failed"]


class SharedNode(contextlib.ExitStack):
    """A folder that all may enter, with the jobs and the daemons started in it. Use it in a `with`."""

    def __init__(self):
        super().__init__()
        need_root()
        self.python = need_python("3.12")
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="opprofd-")))
        self.folder.chmod(0o755)
        self.user_socket = f"unix:{self.folder}/run/users"
        self.state_dir = self.folder / "state"
        shutil.copy(JOBS / "harness.py", self.folder)
        bound = [f"{token_of(user)} user={user}" for user in (ADA, BOB, "root")]
        (self.folder / "tokens").write_text("\n".join([token_of("operator"), *bound]))

    def job(self, uid, name, *args, script="sleeps", env=None, **options):
        """It runs as `name`, which so marks whatever tells of it."""
        source = _SLEEPS if script == "sleeps" else (JOBS / script).read_text()
        (self.folder / name).write_text(source)
        ids = {"user": uid, "group": uid, "extra_groups": [], "cwd": "/"}
        environment = {"PYTHONPATH": str(self.folder), **(env or {})}
        job = Job(self.folder / name, *args, python=self.python, env=environment, **ids, **options)
        self.callback(job.kill)
        return job

    def privileged_python(self, mode):
        """A copy that is Bob's, with this setuid or setgid mode."""
        real = self.python.resolve()
        home = self.folder / f"python-{mode:o}"
        (home / "bin").mkdir(parents=True)
        (home / "lib").symlink_to(real.parent.parent / "lib")
        copy = Path(shutil.copy(real, home / "bin"))
        shutil.chown(copy, BOB, BOB)
        copy.chmod(mode)
        return copy

    def serve(self, *flags):
        access = ["--token-file", self.folder / "tokens", "--user-socket", self.user_socket]
        self.daemon = Served(*access, *flags, state_dir=self.state_dir)
        return self.daemon

    def client(self, user):
        return self.enter_context(Client(self.daemon.address, Credentials(token_of(user))))


_SLEEPS = """
import harness, time
harness.ready()
while harness.running():
    time.sleep(0.05)
"""
