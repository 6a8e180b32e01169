"""One job being profiled: follows its processes, keeps the schedule, and hands on each interval's windows."""

import logging
import queue
import threading
from collections.abc import Callable, Collection
from concurrent import futures
from dataclasses import dataclass

from opprofd.analysis.window import JOB_ENDED
from opprofd.analysis.window.jobs import NO_OWNER
from opprofd.common.errors import OpprofdError
from opprofd.common.units import MS, SECOND
from opprofd.daemon.attachment.budget import Budget
from opprofd.daemon.attachment.recorder import Recorder
from opprofd.daemon.attachment.schedule import Interval, next_interval
from opprofd.daemon.sources.base import now_ns
from opprofd.daemon.sources.job_sources import JobSources
from opprofd.daemon.sources.trace.inject.connecting import foresee_failure
from opprofd.daemon.targets.exits import ExitWatch
from opprofd.daemon.targets.job import JobWatcher
from opprofd.daemon.targets.job_id import Basis
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1 import service_pb2
from opprofd.protos.v1.common_pb2 import ROLE_OTHER, JobId, Process
from opprofd.protos.v1.window_pb2 import Window

log = logging.getLogger(__name__)

_TICK_NS = 50 * MS  # a worker that lives 0.2 s must be found while it runs
_LONGEST_TICK_NS = 250 * MS
_TICKS_PER_LULL = 32  # processes that come at any interval are found within this fraction of it
_BESIDE_TRAINER_INTERVALS = 2  # most of a waiting process's cost is py-spy's start for each window
_CUT_TIMEOUT_NS = SECOND
_START_TIMEOUT_S = 5
_LAST_CUT_TIMEOUT_S = 45  # a trace may still be on its way

DURATION_OVER = "the duration is over"


@dataclass(frozen=True)
class NodeServices:
    """What an attachment needs of its daemon."""

    budget: Budget
    covers: Callable[[Target], bool]
    """Whether this process's user and cgroup may be profiled. Both can change."""
    admit: Callable[[Target], bool]
    """Whether there is room for this process, and no other attachment has it."""
    publish: Callable[[service_pb2.StreamWindowsResponse], None]
    user: int | None = None
    """The user who asked for it, and who must get nothing of anyone else's."""


class Attachment:
    def __init__(
        self, spec: service_pb2.Attachment, watcher: JobWatcher, sources: JobSources, daemon: NodeServices
    ) -> None:
        self.spec = spec
        self._watcher = watcher
        self._sources = sources
        self._daemon = daemon
        self._recorders: dict[Target, Recorder] = {}
        self._cuts: list[tuple[Recorder, futures.Future[Window]]] = []
        self._exits = ExitWatch()
        self._trace_requests: queue.SimpleQueue[tuple[int | None, int | None]] = queue.SimpleQueue()
        self._traces_taken = threading.Event()
        """Set once the tracer has its sources and a request."""
        self._sequence = 0
        self._sampling = False
        self._end_reason = ""
        self._found_ns = now_ns()
        self.job = JobId(id=watcher.root_job_id(spec.host))
        """Replaced whole, since other threads read it."""
        self._basis = Basis.PROCESS
        self._identify()
        self._owners = frozenset(watcher.owners() if daemon.user is None else [daemon.user])

    @property
    def owner(self) -> int:
        """Who may see it besides the operators. Once it has had processes of two users, nobody may."""
        owners = [owner for owner in self._owners if owner is not None]
        return owners[0] if len(owners) == 1 else NO_OWNER

    def start(self, first_sequence: int = 1) -> None:
        self._sequence = first_sequence
        threading.Thread(target=self._run, name=f"attachment-{self.spec.id}", daemon=True).start()

    def stop(self, reason: str) -> None:
        self._end_reason = self._end_reason or reason

    def request_trace(self, steps: int | None = None, at_unix_ns: int | None = None) -> None:
        self._trace_requests.put((steps, at_unix_ns))

    def trace_failures(self, deadline_ns: int) -> list[OpprofdError]:
        """Why a requested trace will miss some trainers. It waits for their agents to be loaded."""
        while not (self._traces_taken.is_set() or self._end_reason) and now_ns() < deadline_ns:
            self._traces_taken.wait(_TICK_NS / SECOND)
        if self._sampling and (tracer := self._sources.tracer):
            return tracer.await_agents(max(0, deadline_ns - now_ns()) / SECOND)
        # In a pause nothing is loaded, but most refusals can be foreseen.
        trainers = [recorder.target for recorder in list(self._recorders.values()) if recorder.is_trainer]
        return [error for target in trainers if (error := foresee_failure(target))]

    def targets(self) -> list[Target]:
        return list(self._recorders)

    def describe(self) -> service_pb2.Attachment:
        described = service_pb2.Attachment(processes=[target.process for target in self.targets()])
        described.MergeFrom(self.spec)
        described.job.CopyFrom(self.job)
        for process in described.processes:
            process.job.CopyFrom(self.job)
        return described

    def _identify(self) -> None:
        """A launcher tells its rendezvous only to its ranks, and may give them another after a failure."""
        if self._basis < Basis.SCHEDULER:
            basis, name, user = self._watcher.identify()
            if basis > self._basis or (user and self._basis == Basis.PROCESS):
                self._basis, self.job = basis, JobId(id=name or self.job.id, user=user)

    def _note_owners(self, targets: Collection[Target]) -> None:
        if self._daemon.user is None:
            self._owners |= {target.owner() for target in targets}

    def _run(self) -> None:
        try:
            self._keep_schedule()
        except Exception as error:
            log.exception("attachment %s failed", self.spec.id)
            self.stop(f"internal error: {type(error).__name__}")
        finally:
            self._finish()

    def _keep_schedule(self) -> None:
        settings, origin_ns, first = self.spec.settings, self.spec.start_unix_ns, True
        boundary_ns = now_ns()
        if self._sequence == 1:
            # The duration counts from when the sources run, however long they took to start.
            self._sampling = True
            self._follow_job(0)
            futures.wait([recorder.start() for recorder in self._recorders.values()], _START_TIMEOUT_S)
            origin_ns = boundary_ns = now_ns()
        while interval := next_interval(settings, origin_ns, boundary_ns, first):
            if not self._sample(interval) or interval.is_last:
                break
            self._end_interval(interval, first)
            boundary_ns, first = max(interval.end_ns, now_ns() - _CUT_TIMEOUT_NS), False
        else:
            self._follow_until(origin_ns + settings.duration_ns)
        self.stop(DURATION_OVER)

    def _sample(self, interval: Interval) -> bool:
        if not self._sampling:
            if not self._follow_until(interval.start_ns):
                return False
            self._release_uncovered()
            self._sampling = True
            _start_together(self._recorders.values())
        return self._follow_until(interval.end_ns)

    def _end_interval(self, interval: Interval, first: bool) -> None:
        self._release_uncovered()
        self._sampling = not interval.then_pause
        busy = {recorder for recorder, cut in self._cuts if not cut.done()}
        has_trainer = any(recorder.is_trainer for recorder in self._recorders.values())
        for turn, recorder in enumerate(self._recorders.values()):
            least = _BESIDE_TRAINER_INTERVALS if has_trainer and not (first or recorder.is_trainer) else 1
            # Long windows end in turn, so that their py-spy starts do not all fall together.
            due = (self._sequence + turn) % max(recorder.intervals(interval.usual_ns), least) == 0
            if (due and recorder not in busy) or interval.then_pause:
                self._cut(recorder, last=False)
        sequence, self._sequence = self._sequence, self._sequence + 1
        deadline_ns = now_ns() + _CUT_TIMEOUT_NS
        waiting = True
        while waiting and now_ns() < deadline_ns:
            waiting = bool(futures.wait([cut for _, cut in self._cuts], self._tick_ns() / SECOND).not_done)
            self._follow_job(0)
        self._publish(sequence)

    def _follow_until(self, deadline_ns: int) -> bool:
        """False if the attachment must end first."""
        while not self._end_reason and (left_ns := deadline_ns - now_ns()) > 0:
            self._follow_job(min(left_ns, self._tick_ns()))
        return not self._end_reason

    def _tick_ns(self) -> int:
        lull_ns = now_ns() - self._found_ns
        tick_ns = max(lull_ns // _TICKS_PER_LULL, _TICK_NS) if self._sampling else _LONGEST_TICK_NS
        return min(tick_ns, _LONGEST_TICK_NS)

    def _follow_job(self, wait_ns: int) -> None:
        for target in self._exits.wait(wait_ns):
            self._release(target)
        found = []
        for target in filter(self._daemon.admit, filter(self._daemon.covers, self._watcher.poll())):
            self._note_owners([target])
            settings = self.spec.settings
            rate_hz = settings.rate_hz if settings.HasField("rate_hz") else None
            self._recorders[target] = Recorder(target, self._sources.of(target), self._daemon.budget, rate_hz)
            self._exits.add(target)
            self._found_ns = now_ns()
            found.append(self._recorders[target])
        if found:
            self._identify()
        if self._sampling:
            _start_together(found)
        while not self._trace_requests.empty():
            self._release_uncovered()
            self._note_owners(self._recorders)
            if (tracer := self._sources.tracer) is None:
                tracer = self._sources.begin_tracing()
                for target, recorder in self._recorders.items():
                    recorder.add(tracer.source(target))
            tracer.request(*self._trace_requests.get())
            self._traces_taken.set()
        if not self._recorders and self._watcher.finished():
            self.stop(JOB_ENDED)

    def _release_uncovered(self) -> None:
        for target in self.targets():
            if not self._daemon.covers(target):
                self._release(target)

    def _release(self, target: Target) -> None:
        if recorder := self._recorders.pop(target, None):
            self._cut(recorder, last=True)

    def _cut(self, recorder: Recorder, last: bool) -> None:
        header = Window(host=self.spec.host, attachment_id=self.spec.id, sequence=self._sequence, last=last)
        cut = recorder.cut(header, go_on=self._sampling and not last)
        self._cuts.append((recorder, cut))

    def _publish(self, sequence: int, end_reason: str = "") -> None:
        """A window that is not ready goes out with a later interval."""
        message = service_pb2.StreamWindowsResponse(
            attachment_id=self.spec.id, sequence=sequence, end_unix_ns=now_ns(), end_reason=end_reason
        )
        self._identify()
        self._note_owners([recorder.target for recorder, _ in self._cuts])
        late: list[tuple[Recorder, futures.Future[Window]]] = []
        for recorder, cut in self._cuts:
            if not cut.done() or any(recorder is other for other, _ in late):
                late.append((recorder, cut))
            elif error := cut.exception():
                log.error("a window of process %d was lost", recorder.target.pid, exc_info=error)
                message.dropped_windows += 1
            else:
                message.windows.append(self._labelled(cut.result(), recorder.target))
        self._cuts = late
        if end_reason:
            message.dropped_windows += len(late)
        self._daemon.publish(message)

    def _labelled(self, window: Window, target: Target) -> Window:
        if self._daemon.user is None or target.owner() in (self._daemon.user, None):
            window.process.CopyFrom(target.process)  # its own stacks may have just revealed the role
        else:  # it has run a setuid program meanwhile
            window = Window(
                host=window.host,
                attachment_id=window.attachment_id,
                process=Process(pid=target.pid, start_ticks=target.start_ticks, role=ROLE_OTHER),
                sequence=window.sequence,
                start_unix_ns=window.start_unix_ns,
                duration_ns=window.duration_ns,
                last=window.last,
            )
        window.process.job.CopyFrom(self.job)
        window.process.owner_uid = self.owner
        return window

    def _finish(self) -> None:
        try:
            for target in self.targets():
                self._release(target)
            futures.wait([cut for _, cut in self._cuts], _LAST_CUT_TIMEOUT_S)
            self._exits.close()
            self._sources.close()
            self._watcher.poll()  # for the roles
        finally:
            self._publish(self._sequence, self._end_reason)


def _start_together(recorders: Collection[Recorder]) -> None:
    for recorder in recorders:
        recorder.announce()
    for recorder in recorders:
        recorder.start()
