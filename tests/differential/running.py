"""Running a list of programs in a job, bare or under back-to-back windows, and keeping all that they show."""

import contextlib
import json
import logging
import os
import re
import select
import socket
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.jobs import JOBS, PATIENCE_S, Job
from tests.support.tracing import Tracing

PROGRAMS = Path(__file__).parent / "programs"
PROCESS = "process/start and exit"

_REOPEN_S = 10
_MOST_UNREAD_WINDOWS = 16  # the daemon drops traces that come faster than it reads them
_VOLATILE = re.compile(
    r"0x[0-9a-f]{6,}|opprofd-job-\w+|\d\d:\d\d:\d\d[.\d]* +\d+(:\d+)?"
)  # the last: time and PID

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    """What one run of one program showed."""

    seen: dict = field(default_factory=dict)
    """Its notes, its output and, if it ended the job, the exit code."""
    noted_unix_ns: list = field(default_factory=list)
    notes_in_windows: int = 0


@dataclass(frozen=True)
class Setup:
    python: str
    families: tuple
    seed: int
    cache: Path
    """For Inductor's compiled C++."""
    memory: bool = False
    timeout_s: int = 200
    """A job that takes longer over one program is killed."""


class Host:
    """One process of programs/host.py."""

    def __init__(self, setup, traced):
        self._socket, theirs = socket.socketpair()
        self._timeout_s = setup.timeout_s
        self._unread = b""
        self._output_read = Counter()
        self._outcomes = []
        self._tracing = None
        environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(JOBS), os.environ.get("PYTHONPATH")])),
            "PYTHONHASHSEED": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(setup.cache),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            # Or only the first run would compile.
            "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
            "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
        }
        with theirs:
            arguments = theirs.fileno(), setup.seed, *setup.families
            self._job = Job(
                PROGRAMS / "host.py",
                *arguments,
                python=setup.python,
                env=environment,
                pass_fds=[theirs.fileno()],
            )
        if traced:
            self._tracing = Tracing(
                self._job.pid,
                schedule={"record": 1, "repeat": 0},
                memory=setup.memory,
                tracer_options={"longest_step_ns": setup.timeout_s * 10**9},
            )
        self.is_ready(PATIENCE_S)
        self._process = Outcome({f"{name} at the start": text for name, text in self._new_output().items()})

    def names(self):
        return self._ask("list", Outcome())

    def is_ready(self, patience_s=_REOPEN_S):
        """Whether it lives and, if it is traced, has a window open."""
        deadline = time.monotonic() + patience_s
        while self._job.process.poll() is None and time.monotonic() < deadline:
            if self._tracing and self._unread_windows() > _MOST_UNREAD_WINDOWS:
                self._wait_for_daemon(_MOST_UNREAD_WINDOWS // 2)
            if self._ask("step", Outcome()) is (self._tracing is not None):
                return True
            time.sleep(0.05)
        return False

    def run(self, name):
        outcome = Outcome()
        self._ask(name, outcome)
        outcome.seen |= self._new_output()
        self._outcomes.append(outcome)
        return outcome

    def finish(self):
        """Lets the job exit in an open window, and fills in which notes were made inside windows."""
        if self._job.process.poll() is None:
            self._socket.shutdown(socket.SHUT_WR)
            self._listen(self._process)
            self._process.seen |= self._new_output()
        if self._tracing:
            self._wait_for_daemon(0)
            self._tracing.pause()
            self._match_windows()
        return self._process

    def close(self):
        self._job.kill()
        self._socket.close()
        if self._tracing:
            self._tracing.tracer.close()

    def _ask(self, command, outcome):
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(f"{command}\n".encode())
        return self._listen(outcome)

    def _listen(self, outcome):
        """Until the job answers or ends."""
        deadline = time.monotonic() + self._timeout_s
        while time.monotonic() < deadline:
            *lines, self._unread = self._unread.split(b"\n")
            for message in map(json.loads, lines):
                if "answer" in message:
                    return message["answer"]
                label = message["label"]
                while label in outcome.seen:
                    label += "'"
                outcome.seen[label] = _VOLATILE.sub("…", message["value"])
                outcome.noted_unix_ns.append(message["unix_ns"])
            ended, data = self._job.process.poll() is not None, b""
            if select.select([self._socket], [], [], 0.1)[0]:
                with contextlib.suppress(ConnectionError):
                    data = self._socket.recv(2**16)
            self._unread += data
            if not data:
                if ended:
                    break
                time.sleep(0.02)
        else:
            self._job.process.kill()
            outcome.seen["raised"] = f"killed after {self._timeout_s} s"
        outcome.seen["exit code"] = str(self._job.process.wait())
        return None

    def _new_output(self):
        output = {}
        for name, text in (("stdout", self._job.stdout), ("stderr", self._job.stderr)):
            output[name] = _VOLATILE.sub("…", text[self._output_read[name] :])
            self._output_read[name] = len(text)
        return output

    def _unread_windows(self):
        return sum(source._parsing for source in self._tracing._sources)

    def _wait_for_daemon(self, most):
        while self._unread_windows() > most:
            time.sleep(0.05)

    def _match_windows(self):
        """By what the daemon received and read: the job's word that the profiler was on is not taken for it."""
        for capture in self._tracing.captures:
            start_ns, end_ns = capture.start_unix_ns, capture.start_unix_ns + capture.duration_ns
            for outcome in self._outcomes:
                outcome.notes_in_windows += sum(start_ns <= ns <= end_ns for ns in outcome.noted_unix_ns)


def run_all(setup, choose, traced):
    """The outcome of each program in `choose(names)`. A job that ends or can no longer be traced is replaced."""
    outcomes, waiting = {}, None
    while waiting != []:
        with contextlib.closing(Host(setup, traced)) as host:
            waiting = list(choose(host.names())) if waiting is None else waiting
            while waiting:
                name = waiting.pop(0)
                log.info("%s: %s", "traced" if traced else "bare", name)
                outcomes[name] = host.run(name)
                if not host.is_ready():
                    break
            process = host.finish()
            if "exit code" in process.seen:
                outcomes[PROCESS] = process
    return outcomes
