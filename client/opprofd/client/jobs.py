"""Each node's part of a job put together, and finding the job that a name means."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from opprofd.analysis.window.jobs import JobKey
from opprofd.common.errors import NotFoundError, OpprofdError, UsageError
from opprofd.protos.v1.service_pb2 import Job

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
    def full_name(self) -> str:
        """It means this job alone, also where another user has the same id."""
        return f"{self.user}/{self.id}"

    @property
    def running(self) -> bool:
        """Whether it is being profiled on any node."""
        return any(part.running_attachment_ids for part in self.parts.values())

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
        named = [job for job in self.jobs if job.key.is_named(name)]
        named = [job for job in named if name in (job.id, job.full_name)] or named
        if not named:
            raise self._unknown(name)
        if running and not (named := [job for job in named if job.running]):
            raise NotFoundError(
                f"job {name} is no longer being profiled{self._but_for_failed()}",
                f"`opprofd report --job {name}` reads its history from the same daemons",
            )
        if len(named) > 1:
            raise UsageError(
                f"{len(named)} jobs are called {name}",
                f"give one of {_some([job.full_name for job in named])}",
            )
        return named[0]

    def _unknown(self, name: str) -> OpprofdError:
        ids = list(dict.fromkeys(job.id for job in self.jobs))
        remedy = f"their jobs are {_some(ids)}" if ids else "they profile no job, and remember none"
        return NotFoundError(f"the daemons know no job {name!r}{self._but_for_failed()}", remedy)

    def _but_for_failed(self) -> str:
        for address, error in self.failed.items():
            return f", but {len(self.failed)} did not tell (such as {address}: {error.cause})"
        return ""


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
