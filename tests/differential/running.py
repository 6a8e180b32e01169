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
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support.jobs import JOBS, PATIENCE_S, Job
from tests.support.tracing import Tracing

PROGRAMS = Path(__file__).parent / "programs"
START, EXIT = "process/start", "process/exit"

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
    complaints: set = field(default_factory=set)
    """What the daemon said of its job."""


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
    cut_after_s: float | None = None
    """The agent ends a window in the middle of a step that lasts longer."""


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
            "MALLOC_PERTURB_": "165",  # so that a use of freed memory shows
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(setup.cache),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCHINDUCTOR_VEC_ISA_OK": "1",  # spares the trial compilations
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
                tracer_options={"longest_step_ns": round((setup.cut_after_s or setup.timeout_s) * 1e9)},
            )
        self.start = Outcome()
        self._await_window(self.start, PATIENCE_S)

    def names(self):
        return self._ask("list", Outcome())

    def run(self, name):
        """What happens as its last window closes counts as the program's too."""
        outcome = Outcome()
        self._outcomes.append(outcome)
        self._ask(name, outcome)
        self._await_window(outcome, _REOPEN_S)
        if self._tracing:
            self._tracing.until(lambda: True, "")  # a status holds only the latest complaint
        return outcome

    def exit(self):
        """In an open window."""
        outcome = Outcome()
        self._socket.shutdown(socket.SHUT_WR)
        self._listen(outcome)
        outcome.seen |= self._new_output()
        return outcome

    def match_windows(self):
        """Goes by what the daemon received and read, and not by the job's word that the profiler was on."""
        if self._tracing:
            self._wait_for_daemon(0)
            self._tracing.pause()
            for outcome in self._outcomes:
                outcome.complaints = self._tracing.reasons
            for capture in self._tracing.captures:
                start_ns, end_ns = capture.start_unix_ns, capture.start_unix_ns + capture.duration_ns
                for outcome in self._outcomes:
                    outcome.notes_in_windows += sum(start_ns <= ns <= end_ns for ns in outcome.noted_unix_ns)

    def close(self):
        self._job.kill()
        self._socket.close()
        if self._tracing:
            self._tracing.tracer.close()

    def _await_window(self, outcome, patience_s):
        if self._tracing and self._unread_windows() > _MOST_UNREAD_WINDOWS:
            self._wait_for_daemon(_MOST_UNREAD_WINDOWS // 2)
        self.usable, deadline = False, time.monotonic() + patience_s
        while "exit code" not in outcome.seen and time.monotonic() < deadline:
            if self._ask("step", outcome) is (self._tracing is not None):
                self.usable = True
                break
            time.sleep(0.05)
        if not self.usable and "exit code" not in outcome.seen:
            outcome.seen["afterwards"] = "no window opens any more"
        outcome.seen |= self._new_output()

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


def run_all(setup, choose, traced):
    """The outcome of each program in `choose(names)`. A job that ends or can no longer be traced is replaced."""
    outcomes, waiting = {}, None
    while waiting != []:
        with contextlib.closing(Host(setup, traced)) as host:
            if waiting is None:
                outcomes[START], waiting = host.start, [*choose(host.names()), EXIT]
            while True:
                name = waiting.pop(0)
                log.info("%s: %s", "traced" if traced else "bare", name)
                outcomes[name] = host.exit() if name == EXIT else host.run(name)
                if not (waiting and host.usable):
                    break
            host.match_windows()
        families = {name.partition("/")[0] for name in waiting}
        setup = replace(setup, families=tuple(family for family in setup.families if family in families))
    return outcomes
