"""A PyTorch job whose losses are compared with those of a process that nobody profiles."""

import re

import psutil

from tests.support.jobs import Job, wait_until


def start_server():
    """The process that trains once untouched, and then forks each `Trainee`."""
    return Job("torch_forkserver.py", env={"JOB_LIFETIME_S": "86400"})


class Trainee:
    """One job of tests/jobs/torch_forkserver.py."""

    def __init__(self, server, number):
        self._server, self._name, self._number = server, f"job {number}", number
        self._state = server.folder / f"state-{number}"
        (server.folder / "new").write_bytes(bytes(3))
        (server.folder / "new").rename(self._state)
        self.pid = int(self._said(f"{self._name} is"))

    def _said(self, words):
        return wait_until(lambda: re.search(rf"{words} (\S+)\.\n", self._server.stdout), words)[1]

    def _flag(self, index):
        assert psutil.pid_exists(self.pid), (
            f"the job died:\n{self._server.stdout[-300:]}{self._server.stderr}"
        )
        return self._state.read_bytes()[index]

    def in_window(self):
        return bool(self._flag(0))

    def hooked(self):
        return bool(self._flag(1))

    def wait_for_a_step(self):
        last = self._flag(2)
        wait_until(lambda: (self._flag(2) - last) % 256 > 1, "the job to go on")

    def finish(self):
        self._server.tell(f"end-{self._number}")
        assert self._said(f"{self._name} left with") == "0", self._server.stderr
        assert self._said(f"{self._name} saw") == self._said("untouched"), "the losses changed"
        assert not self._server.stderr, self._server.stderr
