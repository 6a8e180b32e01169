"""Each node's part of a job put together, and finding the job that a name means."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from opprofd.analysis.window import DAEMON_STOPPING
from opprofd.analysis.window.jobs import JobKey, job_names, jobs_called
from opprofd.analysis.window.wording import counted
from opprofd.common.errors import NotFoundError, OpprofdError, UsageError
from opprofd.protos.v1.service_pb2 import Job, Part, StreamWindowsRequest, StreamWindowsResponse

_MOST_NAMED = 12


@dataclass(frozen=True)
class FleetJob:
    key: JobKey
    parts: dict[str, Job]
    """By the address of each daemon that has had some of it."""

    @property
    def id(self) -> str:
        return self.key.id

    @property
    def user(self) -> str:
        return self.key.user

    @property
    def attachment_ids(self) -> list[str]:
        return [name for part in self.parts.values() for name in part.attachment_ids]

    @property
    def running_attachment_ids(self) -> list[str]:
        return [name for part in self.parts.values() for name in part.running_attachment_ids]

    @property
    def running(self) -> bool:
        """Whether it is being profiled on any node."""
        return bool(self.running_attachment_ids)

    @property
    def name(self) -> str:
        return Counter(part.name for part in self.parts.values()).most_common(1)[0][0]

    @property
    def hosts(self) -> list[str]:
        return sorted({part.host for part in self.parts.values()})

    @property
    def ranks(self) -> list[int]:
        """Of a running job, those on the nodes that still profile it."""
        return sorted({rank for part in self._current for rank in part.ranks})

    @property
    def world_size(self) -> int | None:
        return max((part.world_size for part in self._current), default=0) or None

    @property
    def start_unix_ns(self) -> int | None:
        return min(filter(None, (part.start_unix_ns for part in self.parts.values())), default=None)

    @property
    def end_unix_ns(self) -> int | None:
        """Of its latest window."""
        return max(part.end_unix_ns for part in self.parts.values()) or None

    @property
    def step_unit(self) -> str | None:
        units = Counter(part.step_unit for part in self._current if part.HasField("step_ms"))
        return units.most_common(1)[0][0] if units else None

    @property
    def step_ms(self) -> float | None:
        unit = self.step_unit
        times = [
            part.step_ms for part in self._current if part.HasField("step_ms") and part.step_unit == unit
        ]
        return median(times) if times else None

    @property
    def _current(self) -> list[Job]:
        parts = list(self.parts.values())
        return [part for part in parts if part.running_attachment_ids] or parts


@dataclass(frozen=True)
class JobList:
    jobs: list[FleetJob]
    """The running ones first, and then the newest."""
    failed: dict[str, OpprofdError]
    """By address: why a daemon gave no list. It may hold more jobs, or more of these."""

    def __iter__(self) -> Iterator[FleetJob]:
        return iter(self.jobs)

    def __len__(self) -> int:
        return len(self.jobs)

    def one(self, name: str, running: bool = False) -> FleetJob:
        """The job with this id, USER/ID or Kubernetes name. With `running`, one that has ended will not do."""
        jobs = {job.key: job for job in self.jobs}
        named = jobs_called(name, jobs)
        if running and named and not (named := [key for key in named if jobs[key].running]):
            raise NotFoundError(
                f"job {name} is no longer being profiled{self._but_for_failed()}",
                f"`opprofd report --job {name}` reads its history from the same daemons",
            )
        return jobs[choose_job(named or jobs, name, self._but_for_failed())]

    def _but_for_failed(self) -> str:
        for address, error in self.failed.items():
            return f", but {counted(len(self.failed), 'daemon')} could not tell ({address}: {error.cause})"
        return ""


class JobEnd:
    """Tells from a job's stream when its last attachment has ended. Without a job, that is never."""

    def __init__(self, job: FleetJob | None) -> None:
        self._running = set(job.running_attachment_ids) if job else None

    @property
    def has_come(self) -> bool:
        return self._running == set()

    def note(self, message: StreamWindowsResponse) -> None:
        if self._running is None:
            return
        if message.end_reason not in ("", DAEMON_STOPPING):
            self._running.discard(message.attachment_id)
        elif message.HasField("verdict"):  # a stored interval has none, and its attachment may be long over
            self._running.add(message.attachment_id)


def stream_request(
    job: FleetJob, parts: Sequence[Part.ValueType], since_unix_ns: int | None
) -> StreamWindowsRequest:
    """For one daemon. By default it starts where the listing ended, so that the job's end cannot be missed."""
    if since_unix_ns is None:
        since_unix_ns = job.end_unix_ns or job.start_unix_ns
    return StreamWindowsRequest(job=job.key.full_name, parts=parts, since_unix_ns=since_unix_ns)


def choose_job(jobs: Collection[JobKey], name: str, doubt: str = "") -> JobKey:
    named = jobs_called(name, jobs)
    if not named:
        ids = list(dict.fromkeys(job.id for job in jobs))
        raise NotFoundError(
            f"there is no job {name!r}{doubt}",
            f"the jobs are {_some(ids)}" if ids else "no job has been seen",
        )
    if len(named) > 1:
        choices = _some(list(job_names(named).values()))
        raise UsageError(f"{len(named)} jobs are called {name}", f"give one of {choices}")
    return named[0]


def job_among(parts: Sequence[Job], name: str, also_named: object = None, running: bool = True) -> FleetJob:
    """`parts` are one daemon's list."""
    if also_named:
        raise UsageError("a job was named along with attachments or a process", "give only one of them")
    return merge_jobs({"": parts}).one(name, running)


def merge_jobs(answers: Mapping[str, Sequence[Job] | OpprofdError]) -> JobList:
    """`answers` are by address. If no daemon gave a list, it raises the first one's error."""
    failed = {address: answer for address, answer in answers.items() if isinstance(answer, OpprofdError)}
    if failed and len(failed) == len(answers):
        raise next(iter(failed.values()))
    parts: dict[JobKey, dict[str, Job]] = {}
    for address, answer in answers.items():
        for part in () if isinstance(answer, OpprofdError) else answer:
            parts.setdefault(JobKey.of(part.job), {})[address] = part
    jobs = [FleetJob(key, own) for key, own in parts.items()]
    return JobList(
        sorted(jobs, key=lambda job: (not job.running, -(job.start_unix_ns or 0), job.key)), failed
    )


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more; see `opprofd jobs`" if rest > 0 else "")
