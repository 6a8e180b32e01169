"""One process of a job, Python or not, and the facts about it from which its role follows."""

import time

from opprofd.analysis.classify.rules import RoleHint
from opprofd.common.units import MS, SECOND
from opprofd.daemon.linux import procfs
from opprofd.daemon.targets.command_line import Command, Program, parse_command
from opprofd.daemon.targets.labels import Ranks, ranks_from, read_environment, read_labels
from opprofd.daemon.targets.runtime import DEEP_LEARNING_FRAMEWORKS, Runtime, read_runtime
from opprofd.daemon.targets.target import Target

# A child that is about to call exec looks like its parent until it does.
_EXEC_GRACE_NS = 20 * MS
# A process changes most while young: it calls exec, imports a framework, joins a process group.
_READS_PER_AGE = 8
_LONGEST_GAP_NS = 2 * SECOND
_LONGEST_DETAILS_GAP_NS = 30 * SECOND
_ANSWER_NS = 300 * MS
_DATA_WORKER_NAME = "pt_data_worker"
_COLLECTIVE_THREADS = ("pt_gloo", "gloo_tcp", "pt_nccl", "NCCL")
_MOST_THREADS_NAMED = 256


class Member:
    def __init__(self, target: Target, parent: "Member | None") -> None:
        self.target = target
        self.parent = parent
        self.command = Command("", Program.SCRIPT)
        self.runtime: Runtime | None = None
        """None while it is not Python."""
        self.ranks = Ranks()
        self.labels: dict[str, str] = {}
        self.environment: dict[str, str] = {}
        """Only the variables that tell of ranks and jobs."""
        self.forked = False
        self.in_process_group = False
        self.ended = False
        self._program: tuple[str, Command] | None = None
        self._role_hint = RoleHint.UNKNOWN
        self._awaits_labels = False
        self._next_read_ns = 0
        self._next_details_ns = 0

    @property
    def is_ours(self) -> bool:
        return self.command.kind in (Program.OPPROFD_CLIENT, Program.OPPROFD_DAEMON)

    @property
    def has_framework(self) -> bool:
        return self.runtime is not None and self.runtime.framework in DEEP_LEARNING_FRAMEWORKS

    def refresh(self) -> bool:
        """Looks at the process again if that is due, and says whether anything has changed."""
        now_ns = time.monotonic_ns()
        vanished = not self.target.read_cpu() and self.target.last_cpu_reading is not None
        if now_ns < self._next_read_ns and not vanished and self._role_hint == self.target.role_hint:
            return False
        before = self._facts()
        stat = self.target.stat()
        if stat is None or stat.ended:
            self.ended = True
        elif not (stat.forked and self.parent is not None and stat.age_ns() < _EXEC_GRACE_NS):
            self._read(stat, now_ns)
        return self._facts() != before

    def _facts(self) -> object:
        role_facts = (self.command, self.runtime, self.ranks, self.in_process_group, self._role_hint)
        return (self.ended, self.labels, role_facts)

    def _read(self, stat: procfs.Stat, now_ns: int) -> None:
        pid = self.target.pid
        gap_ns = stat.age_ns() // _READS_PER_AGE
        self._next_read_ns = now_ns + min(gap_ns, _LONGEST_GAP_NS)
        program = (procfs.executable(pid), parse_command(procfs.command_line(pid), stat.name))
        if program != self._program:
            self._begin_program(program, stat.forked)
        elif self._awaits_labels:
            self._read_labels()
        if stat.name == _DATA_WORKER_NAME:
            self.target.role_hint = RoleHint.LOADS_DATA
        self._role_hint = self.target.role_hint
        if now_ns >= self._next_details_ns:
            self._next_details_ns = now_ns + min(2 * gap_ns, _LONGEST_DETAILS_GAP_NS)
            self._read_details()

    def _begin_program(self, program: tuple[str, Command], forked: bool) -> None:
        """The process is new to us, or has called exec."""
        if self._program is not None:
            self.target.role_hint = RoleHint.UNKNOWN
        self._program, self.command = program, program[1]
        # An orphan was forked too, but not from the process that is now its parent.
        self.forked = forked and self.parent is not None and self.parent._program == program
        self.runtime = self.parent.runtime if self.forked and self.parent is not None else None
        self.in_process_group = False
        self._next_details_ns = 0
        self.environment = environment = read_environment(self.target.pid)
        self.ranks = ranks_from(environment)
        self._read_labels()
        if self._awaits_labels:  # the answer should be there for the first window
            self._next_read_ns = min(self._next_read_ns, time.monotonic_ns() + _ANSWER_NS)

    def _read_labels(self) -> None:
        labels = read_labels(self.target.pid, self.environment)
        self.labels = {name: value for name, value in labels.items() if value is not None}
        self._awaits_labels = len(self.labels) < len(labels)

    def _read_details(self) -> None:
        """The costlier facts, each read only until it is known."""
        pid = self.target.pid
        if not self.has_framework:
            self.runtime = read_runtime(pid) or self.runtime
        if self.has_framework and not self.in_process_group and self._role_hint < RoleHint.LOADS_DATA:
            names = (procfs.thread_name(pid, tid) for tid in procfs.thread_ids(pid)[:_MOST_THREADS_NAMED])
            self.in_process_group = any(name.startswith(_COLLECTIVE_THREADS) for name in names)
