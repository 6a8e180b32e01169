"""Standing rules: attaching to processes that match, with no operator at hand."""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from opprofd.common.errors import LimitError, OpprofdError, UsageError
from opprofd.common.settings_files import SETTING_READERS, convert, parse_json, read_keys, settings_from_keys
from opprofd.common.text import read_text
from opprofd.daemon.access.policy import Policy, cgroup_path, user_id
from opprofd.daemon.inspection.candidates import list_candidates
from opprofd.daemon.linux import procfs
from opprofd.daemon.node.node import Node
from opprofd.daemon.sources.nvml import require_gpu_processes
from opprofd.daemon.targets.labels import LABELS
from opprofd.protos.v1.common_pb2 import Process
from opprofd.protos.v1.inspect_pb2 import Candidate
from opprofd.protos.v1.service_pb2 import AttachRequest, Settings

log = logging.getLogger(__name__)

_SCAN_PERIOD_S = 2
_SCAN_CORES = 0.01
_COMMAND_CHARS = 4096
_NVML_REMEDY = (
    "install NVIDIA's driver; a container needs NVIDIA's runtime (Kubernetes: runtimeClassName: nvidia)"
)


class _RuleSpec(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    command: str | None = None
    user: str | int | None = None
    cgroup: str | None = None
    gpu: bool = False
    labels: dict[str, str] = {}
    settings: dict[str, Any] = {}


class _RulesFile(msgspec.Struct, forbid_unknown_fields=True):
    rules: list[_RuleSpec]


@dataclass(frozen=True)
class AttachRule:
    name: str
    command: re.Pattern[str] | None
    owners: Policy
    """Whose processes it is for."""
    gpu: bool
    labels: dict[str, str]
    settings: Settings

    def matches(self, process: Process, uses_gpu: bool) -> bool:
        if any(process.labels.get(name) != value for name, value in self.labels.items()):
            return False
        pid = process.pid
        if (self.gpu and not uses_gpu) or not self.owners.covers(pid):
            return False
        command_line = " ".join(procfs.command_line(pid)).rstrip()[:_COMMAND_CHARS] if self.command else ""
        return self.command is None or bool(self.command.search(command_line))

    def obstacle(self, policy: Policy, sees_gpus: bool) -> OpprofdError | None:
        """Why it can match nothing under the daemon's `policy`, whatever runs."""
        if policy.uids and not self.owners.uids <= policy.uids:
            return OpprofdError("--allow-user leaves out its user", "allow that user, or change the rule")
        if self.gpu and not sees_gpus:  # the driver is asked no more than it must be while jobs run
            try:
                require_gpu_processes()
            except OpprofdError as error:
                return OpprofdError(f"it asks for a GPU, but {error.cause}", error.remedy or _NVML_REMEDY)
        return None


class RuleStatus(NamedTuple):
    name: str
    matches: int
    """The living processes that it matches, attached or not."""
    obstacle: OpprofdError | None


def load_rules(path: Path, policy: Policy) -> list[AttachRule]:
    text = read_text(path, "the rules file")
    try:
        specs = convert(parse_json(text), "$", _RulesFile).rules
        return [_named_rule(spec, f"$.rules[{index}]", policy) for index, spec in enumerate(specs)]
    except UsageError as error:
        remedy = error.remedy or "docs/reference/settings.md describes the rules file"
        raise UsageError(f"{path}: {error.cause}", remedy) from None


def _named_rule(spec: _RuleSpec, place: str, policy: Policy) -> AttachRule:
    given = read_keys(spec.settings, SETTING_READERS, f"{place}.settings")
    try:
        return _rule(spec, settings_from_keys(given), policy)
    except UsageError as error:
        raise UsageError(f"rule {spec.name!r}: {error.cause}", error.remedy) from None


def _rule(spec: _RuleSpec, settings: Settings, policy: Policy) -> AttachRule:
    uids = frozenset() if spec.user is None else frozenset([user_id(str(spec.user))])
    cgroups = () if spec.cgroup is None else (cgroup_path(spec.cgroup),)
    if not (spec.command or uids or cgroups or spec.gpu or spec.labels):
        raise UsageError("it would match every process", "give command, user, cgroup, gpu or labels")
    if unknown := sorted(spec.labels.keys() - LABELS):
        raise UsageError(f"there is no label {unknown[0]!r}", f"choose among {', '.join(LABELS)}")
    if settings.HasField("trace") or settings.HasField("on_slow"):
        if not (uids or any(cgroups)):
            raise UsageError(
                "it traces, and anyone can choose a command line or use a GPU", "name a user or a cgroup too"
            )
        if not policy.allow_trace:
            raise UsageError("it traces, which this daemon may not", "add --allow-trace")
    try:
        command = re.compile(spec.command) if spec.command else None
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(
            f"its command is not a regular expression: {error}", "escape special characters"
        ) from None
    return AttachRule(spec.name, command, Policy(uids=uids, cgroups=cgroups), spec.gpu, spec.labels, settings)


class RuleWatcher:
    """The first rule that matches a process decides. A process is attached once, so a detach holds."""

    def __init__(self, rules: list[AttachRule], node: Node, ready_file: Path | None = None) -> None:
        self._rules = rules
        self._node = node
        self.statuses: list[RuleStatus] = []
        """As of the latest scan. Any thread may read it."""
        self._handled: set[tuple[int, int]] = set()
        self._waiting: set[tuple[int, int]] = set()
        self._ready_file = ready_file
        self.set_ready(True)  # so that a wrong path is refused at once
        self.set_ready(False)

    def set_ready(self, ready: bool) -> None:
        if self._ready_file is not None:
            try:
                self._ready_file.touch() if ready else self._ready_file.unlink(missing_ok=True)
            except OSError as error:
                cause = f"cannot write {self._ready_file}: {error.strerror}"
                raise UsageError(cause, "give --ready-file a path in a writable folder") from None

    def replace(self, rules: list[AttachRule]) -> None:
        """What the old ones attached goes on."""
        self._rules = rules

    async def run(self) -> None:
        while True:
            try:
                cpu_s = await asyncio.to_thread(self._scan)
                self.set_ready(not any(status.obstacle for status in self.statuses))
            except Exception:
                log.exception("matching the rules failed")
                cpu_s = 0
            await asyncio.sleep(max(_SCAN_PERIOD_S, cpu_s / _SCAN_CORES))

    def _scan(self) -> float:
        began_s = time.thread_time()
        candidates = {candidate.process.pid: candidate for candidate in list_candidates()}
        keys = {pid: (pid, candidate.process.start_ticks) for pid, candidate in candidates.items()}
        attached = self._node.attachment_ids_by_pid()
        self._handled = {key for pid, key in keys.items() if pid in attached or key in self._handled}
        # Ranks reach their GPUs one after another, and the first speaks for all.
        on_gpu = {_job_of(candidate) for candidate in candidates.values() if candidate.gpu_uuids}
        rules = self._rules
        matches = {
            pid: [rule for rule in rules if rule.matches(candidate.process, _job_of(candidate) in on_gpu)]
            for pid, candidate in candidates.items()
            if self._node.policy.covers(pid)
        }
        counts = Counter(name for found in matches.values() for name in {rule.name for rule in found})
        self._report(rules, counts, sees_gpus=bool(on_gpu))
        matched = {
            pid: found[0] for pid, found in matches.items() if found and keys[pid] not in self._handled
        }
        jobs: dict[tuple[str, Hashable], list[int]] = {}
        for pid, rule in matched.items():
            # A descendant of a match comes with its ancestor.
            parent = keys.get(candidates[pid].process.parent_pid)
            if parent not in self._handled and matched.keys().isdisjoint(_ancestors(pid)):
                jobs.setdefault((rule.name, _job_of(candidates[pid])), []).append(pid)
        waited, self._waiting = self._waiting, set()
        for pids in jobs.values():
            rule, job = matched[pids[0]], {keys[pid] for pid in pids}
            try:
                request = AttachRequest(pids=pids, settings=rule.settings)
                self._node.attach(request, f"rule {rule.name}", rule.owners, by_rule=True)
            except OpprofdError as error:
                if not job <= waited:
                    log.warning("rule %s could not attach to %s: %s", rule.name, pids, error)
                if isinstance(error, LimitError):  # tried again, since a place may come free
                    self._waiting |= job
                    continue
            self._handled |= job
        return time.thread_time() - began_s

    def _report(self, rules: list[AttachRule], matches: Counter[str], sees_gpus: bool) -> None:
        """Rules that share a name count as one."""
        before = {status.name: status.obstacle for status in self.statuses}
        obstacles: dict[str, OpprofdError | None] = {}
        for rule in rules:
            obstacles[rule.name] = obstacles.get(rule.name) or rule.obstacle(self._node.policy, sees_gpus)
        for name, obstacle in obstacles.items():
            if obstacle is None and before.get(name):
                log.info("rule %s can match now", name)
            elif obstacle is not None and str(obstacle) != str(before.get(name)):
                log.warning("rule %s cannot match: %s", name, obstacle)
        self.statuses = [RuleStatus(name, matches[name], obstacle) for name, obstacle in obstacles.items()]


def _job_of(candidate: Candidate) -> Hashable:
    """The same for the ranks that one launcher started with one script, for one user."""
    process = candidate.process
    return (
        (process.parent_pid, process.name, process.labels.get("user"))
        if process.HasField("rank")
        else process.pid
    )


def _ancestors(pid: int) -> Iterator[int]:
    while pid := procfs.ask(pid, psutil.Process.ppid) or 0:
        yield pid
