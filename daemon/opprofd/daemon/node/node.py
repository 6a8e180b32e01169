"""The attachments of one daemon. Its methods block, and may be called from any thread."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opprofd.analysis.window import DAEMON_STOPPING
from opprofd.analysis.window.jobs import NO_OWNER
from opprofd.analysis.window.wording import counted
from opprofd.common.errors import (
    DeniedError,
    LimitError,
    NotFoundError,
    OpprofdError,
    UnreachableError,
    UsageError,
)
from opprofd.common.settings import check_settings, check_trace_steps
from opprofd.common.units import MS
from opprofd.daemon.access.audit import Audit
from opprofd.daemon.access.caller import AccessRole, Caller, operator
from opprofd.daemon.access.policy import ANYONE, Policy
from opprofd.daemon.access.shares import MAX_USER_RATE_HZ, share_of
from opprofd.daemon.attachment.attachment import Attachment, NodeServices
from opprofd.daemon.attachment.budget import Budget
from opprofd.daemon.attachment.digests import Digests
from opprofd.daemon.attachment.publisher import Publisher, Sink
from opprofd.daemon.attachment.triggers import Triggers
from opprofd.daemon.inspection.dump import dump_processes
from opprofd.daemon.linux.owner import real_user
from opprofd.daemon.node.jobs import Jobs
from opprofd.daemon.node.storage import LatestEvents
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.job_sources import JobSources
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.targets.job import JobWatcher
from opprofd.daemon.targets.target import LIST_REMEDY, Target
from opprofd.protos.v1 import service_pb2
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.inspect_pb2 import JobDump

if TYPE_CHECKING:  # a private daemon does not load it
    from opprofd.analysis.recording import NodeHistory

DETACHED = "detached"
_DETACH_TIMEOUT_S = 55
_LOADING_TIMEOUT_NS = 30_000 * MS
_REMEMBERED_OWNERS = 4096


@dataclass
class NodeEntry:
    attachment: Attachment
    request: service_pb2.AttachRequest
    roots: list[Target]
    who: str
    owners: Policy
    digests: Digests
    uid: int | None
    """The real user of its first process, against whose share it counts."""
    ended: threading.Event = field(default_factory=threading.Event)


class Node:
    def __init__(
        self, host: str, policy: Policy, budget: Budget, storage: "NodeHistory | LatestEvents", audit: Audit
    ) -> None:
        self.host = host
        self.policy = policy
        self.budget = budget
        self.storage = storage
        self.audit = audit
        self.jobs = Jobs(host, storage.attachments)
        self.sinks: list[Sink] = []
        """Each gets every interval, after it has been stored."""
        self.on_change: Callable[[], None] = lambda: None
        self.has_users: Callable[[], bool] = lambda: False
        """Whether there are users for whom the rules must leave room."""
        self.stopping = False
        self._lock = threading.Lock()
        self._entries: dict[str, NodeEntry] = {}
        self._ending: dict[str, NodeEntry] = {}
        self._ended_owners: OrderedDict[str, int] = OrderedDict()

    def entries(self) -> list[NodeEntry]:
        return list(self._entries.values())

    def entries_of(self, caller: Caller) -> list[NodeEntry]:
        return [entry for entry in self.entries() if caller.sees(entry.attachment.owner)]

    def described(self, caller: Caller) -> list[service_pb2.Attachment]:
        described = [entry.attachment.describe() for entry in self.entries()]
        # Asked afterwards, since an attachment may take in another user's process at any moment.
        described = [attachment for attachment in described if self.shows(caller, attachment.id)]
        for attachment in described:  # the operator may have named root's launcher of a user's job
            attachment.pids[:] = list(filter(caller.sees_running, attachment.pids))
        return described

    def shows(self, caller: Caller, attachment_id: str) -> bool:
        """Also for a while after its end, as streams and metrics still tell of it."""
        entry = self._entries.get(attachment_id)
        return caller.sees(entry.attachment.owner if entry else self._ended_owners.get(attachment_id))

    def has(self, attachment_id: str) -> bool:
        return attachment_id in self._entries or attachment_id in self._ending

    def attachment_ids_by_pid(self) -> dict[int, str]:
        return {
            target.pid: entry.attachment.spec.id
            for entry in self.entries()
            for target in (*filter(Target.alive, entry.roots), *entry.attachment.targets())
        }

    def attach(
        self,
        request: service_pb2.AttachRequest,
        who: str,
        owners: Policy = ANYONE,
        resumed: service_pb2.Attachment | None = None,
        by_rule: bool = False,
    ) -> service_pb2.Attachment:
        """`owners` confines the job's descendants too. `resumed` is what it was before the daemon restarted."""
        with self._lock:
            self._check(request, Caller(AccessRole.CONTROL, who, owners.user))
            uid = real_user(request.pids[0])
            is_rationed = owners.user is not None or (by_rule and self.has_users())
            if is_rationed:
                self._check_share(uid)
            settings = service_pb2.Settings()
            settings.CopyFrom(request.settings)
            if settings.HasField("on_slow") and not settings.HasField("trace") and self.policy.allow_trace:
                settings.trace.on_request = True  # the agent counts the steps that the trigger watches
            watcher = JobWatcher(
                list(dict.fromkeys(request.pids)),
                take_snapshot,
                children=not settings.no_children,
                ranks=set(settings.ranks),
                wait_for_python=request.wait_for_python,
                user=owners.user,
            )
            spec = service_pb2.Attachment(
                id=resumed.id if resumed else secrets.token_hex(4),
                host=self.host,
                pids=request.pids,
                settings=settings,
                start_unix_ns=resumed.start_unix_ns if resumed else now_ns(),
            )
            roots = [Target(pid) for pid in request.pids]
            attachment, digests = self._assemble(spec, watcher, owners, uid if is_rationed else None)
            self._entries[spec.id] = NodeEntry(attachment, request, roots, who, owners, digests, uid)
        self.audit.record(
            "resume" if resumed else "attach",
            who,
            attachment=spec.id,
            pids=list(dict.fromkeys(spec.pids)),
            trace=settings.HasField("trace"),
        )
        self.on_change()
        # No interval is as short as a millisecond, so this is above every number used before the restart.
        attachment.start(max((now_ns() - spec.start_unix_ns) // MS, 2) if resumed else 1)
        return attachment.describe()

    def detach(
        self, attachment_ids: Sequence[str] | None, caller: Caller, reason: str = DETACHED
    ) -> list[str]:
        """None means all. Returns when their last windows are out."""
        entries = self._find(attachment_ids, caller)
        for entry in entries:
            self.audit.record("detach", caller.name, attachment=entry.attachment.spec.id, reason=reason)
            entry.attachment.stop(reason)
        for entry in entries:
            entry.ended.wait(_DETACH_TIMEOUT_S)
        return [entry.attachment.spec.id for entry in entries]

    def trace(
        self,
        attachment_ids: Sequence[str] | None,
        caller: Caller,
        steps: int | None = None,
        at_unix_ns: int | None = None,
    ) -> list[str]:
        self.policy.require_tracing()
        check_trace_steps(steps)
        entries = self._find(attachment_ids, caller)
        for entry in entries:
            self.audit.record("trace", caller.name, attachment=entry.attachment.spec.id)
            entry.attachment.request_trace(steps, at_unix_ns)
        return [entry.attachment.spec.id for entry in entries]

    def confirm_trace(self, attachment_ids: Sequence[str]) -> None:
        """Waits for the agents that `trace` needs, and raises why one cannot be loaded."""
        deadline_ns = now_ns() + _LOADING_TIMEOUT_NS
        attachments = [e.attachment for e in self.entries() if e.attachment.spec.id in attachment_ids]
        if failures := [error for each in attachments for error in each.trace_failures(deadline_ns)]:
            first, trainers = failures[0], sum(map(_count_trainers, attachments))
            if trainers <= 1:
                raise type(first)(first.cause, first.remedy)
            raise type(first)(
                f"{len(failures)} of {trainers} trainers are not traced: {first.cause}", first.remedy
            )

    def dump(self, attachment_ids: Sequence[str] | None, caller: Caller) -> JobDump:
        attachments = [entry.attachment for entry in self._find(attachment_ids, caller)]
        targets = [(target, attachment.job) for attachment in attachments for target in attachment.targets()]
        dump = dump_processes([target for target, _ in targets], self.host, caller.uid)
        jobs = {target.pid: job for target, job in targets}
        for dumped in dump.processes:
            dumped.process.job.CopyFrom(jobs[dumped.process.pid])
        return dump

    def stop(self) -> None:
        with self._lock:
            self.stopping = True
        self.detach(None, operator("daemon"), DAEMON_STOPPING)

    def _find(self, attachment_ids: Sequence[str] | None, caller: Caller) -> list[NodeEntry]:
        entries = {entry.attachment.spec.id: entry for entry in self.entries_of(caller)}
        for attachment_id in attachment_ids or ():
            if attachment_id not in entries:
                raise NotFoundError(
                    f"there is no attachment {attachment_id[:64]}", "`opprofd ps --address ADDR` lists them"
                )
        return (
            list(entries.values()) if attachment_ids is None else [entries[name] for name in attachment_ids]
        )

    def _check(self, request: service_pb2.AttachRequest, caller: Caller) -> None:
        if request.settings.HasField("trace"):
            self.policy.require_tracing()
        check_settings(request.settings)
        if caller.uid is not None and request.settings.rate_hz > MAX_USER_RATE_HZ:
            raise DeniedError(
                f"a user may ask this daemon for at most {MAX_USER_RATE_HZ} samples a second", "lower --rate"
            )
        if self.stopping:
            raise UnreachableError(DAEMON_STOPPING, "try again once it has restarted")
        if not request.pids or min(request.pids) <= 0:
            raise UsageError("a process id is a number above zero", LIST_REMEDY)
        attached = self.attachment_ids_by_pid()
        for pid in request.pids:
            caller.require_own(pid)
            self.policy.require_covered(pid)
            if pid in attached and not self.shows(caller, attached[pid]):
                raise OpprofdError(
                    f"process {pid} is already profiled for the daemon's operator", "ask them to detach it"
                )
            if pid in attached:
                raise OpprofdError(
                    f"process {pid} is already profiled, as attachment {attached[pid]}",
                    "watch it with `opprofd top --address ADDR`, "
                    f"or end that with `opprofd detach {attached[pid]} --address ADDR`",
                )
        if len(self._entries) >= self.policy.max_attachments:
            raise LimitError(
                f"the daemon has {len(self._entries)} attachments", "detach one, or raise --max-attachments"
            )

    def _check_share(self, uid: int | None) -> None:
        most = share_of(self.policy.max_attachments)
        if sum(entry.uid == uid for entry in self.entries()) >= most:
            raise LimitError(
                f"one user's share of this daemon is {counted(most, 'attachment')}, and it is used up",
                "detach one, or have --max-attachments raised",
            )

    def _assemble(
        self, spec: service_pb2.Attachment, watcher: JobWatcher, owners: Policy, rationed_uid: int | None
    ) -> tuple[Attachment, Digests]:
        def admit(target: Target) -> bool:
            held = sum(
                len(entry.attachment.targets()) for entry in self.entries() if entry.uid == rationed_uid
            )
            return (rationed_uid is None or held < share_of(self.policy.max_processes)) and self._admit(
                target
            )

        def covers(target: Target) -> bool:
            return self.policy.covers(target.pid) and owners.covers(target.pid)

        def trace_on_slow() -> None:
            if spec.id in self._entries:
                self.trace([spec.id], operator("--on-slow"))

        def dump_on_hang() -> JobDump:
            """It goes into a window that the owner may read."""
            owner = None if attachment.owner == NO_OWNER else attachment.owner
            return dump_processes(attachment.targets(), self.host, owner)

        triggers = Triggers(spec.settings, trace_on_slow if self.policy.allow_trace else None, dump_on_hang)
        publisher = Publisher(triggers, [self._store, self._retire, *self.sinks, self._confirm_end])
        sources = JobSources(spec.settings, self.storage.add_events)
        services = NodeServices(self.budget, covers, admit, publisher.publish, owners.user)
        attachment = Attachment(spec, watcher, sources, services)
        return attachment, publisher.digests

    def _admit(self, target: Target) -> bool:
        profiled = {
            (other.pid, other.start_ticks) for entry in self.entries() for other in entry.attachment.targets()
        }
        is_free = (target.pid, target.start_ticks) not in profiled
        return is_free and len(profiled) < self.policy.max_processes

    def _store(self, message: service_pb2.StreamWindowsResponse) -> None:
        self.storage.add(list(message.windows), self.jobs.observe(message))

    def _retire(self, message: service_pb2.StreamWindowsResponse) -> None:
        """Before subscribers hear of the end, so that they can attach again at once."""
        if message.end_reason:
            entry = self._ending[message.attachment_id] = self._entries[message.attachment_id]
            self._ended_owners[message.attachment_id] = entry.attachment.owner
            if len(self._ended_owners) > _REMEMBERED_OWNERS:
                self._ended_owners.popitem(last=False)
            del self._entries[message.attachment_id]

    def _confirm_end(self, message: service_pb2.StreamWindowsResponse) -> None:
        if message.end_reason:
            self.audit.record("end", "daemon", attachment=message.attachment_id, reason=message.end_reason)
            self._ending.pop(message.attachment_id).ended.set()
            self.on_change()


def _count_trainers(attachment: Attachment) -> int:
    return sum(target.process.role == ROLE_TRAINER for target in attachment.targets())
