"""What each process of a job did over a time range, as shares, and how the processes belong together."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import accumulate

from opprofd.analysis.breakdown.gpu_load import KEPT_BUSY, gpu_busy, uses_gpu
from opprofd.analysis.breakdown.limit import GPU, Limit, limit_of
from opprofd.analysis.breakdown.slices.rough import ThreadKey, any_slices, other_threads
from opprofd.analysis.findings.evidence.model import Model
from opprofd.analysis.findings.rows import Rows
from opprofd.analysis.steps.summary import StepSummary, step_summary
from opprofd.analysis.window import process_key, rank_of
from opprofd.analysis.window.merge import merge_all
from opprofd.common.grouping import group_by, sum_by_key
from opprofd.protos.v1.common_pb2 import ROLE_LAUNCHER, ROLE_TRAINER, ROLE_WORKER
from opprofd.protos.v1.gpu_pb2 import Gpu
from opprofd.protos.v1.window_pb2 import Window

# Reading a window's stacks is the main cost, so the more trainers there are, the fewer of each are read.
_WINDOWS_READ = 600
_FEWEST_EACH = 3
_MOST_EACH = 12
_PROCESSES_READ = 8


class _Phases(dict[str, float]):
    def __missing__(self, phase: str) -> float:
        return 0.0


class ProcessStats:
    """Figures are worked out when first asked for, a long range's from evenly spread windows. Unknown is None."""

    def __init__(self, windows: Sequence[Window], most_windows: int, weights: Sequence[float] = ()) -> None:
        self.windows = windows
        self.most_windows = most_windows
        """How many are read of a long range."""
        self.host, self.process, self.rank = windows[-1].host, windows[-1].process, rank_of(windows[-1])
        self.key = process_key(windows[-1])
        self.unread_ranks: Collection[int] = ()
        """The ranks of its job that are observed too, but whose windows are not at hand."""
        self.may_have_episode = True
        """False once every kind has been asked, and none claimed rows that came all at once."""
        self._weights = weights

    def during(self, windows: Sequence[Window]) -> "ProcessStats":
        part = ProcessStats(windows, self.most_windows)
        part.unread_ranks = self.unread_ranks
        return part

    @cached_property
    def duration_ns(self) -> int:
        return sum(window.duration_ns for window in self.windows)

    @cached_property
    def _picked(self) -> list[tuple[Window, float]]:
        """Windows, each with the factor by which it stands for others."""
        if self._weights or len(self.windows) <= self.most_windows or self.duration_ns <= 0:
            return list(zip(self.windows, self._weights or [1.0] * len(self.windows), strict=True))
        stride = self.duration_ns / self.most_windows
        picked, taken = [], 0
        for window, end_ns in zip(self.windows, accumulate(w.duration_ns for w in self.windows), strict=True):
            if (reached := round(end_ns / stride)) > taken:
                picked.append((window, (reached - taken) * stride / window.duration_ns))
                taken = reached
        return picked

    @cached_property
    def thirds(self) -> list["ProcessStats"]:
        total_ns = sum(window.duration_ns * weight for window, weight in self._picked)
        parts: dict[int, list[tuple[Window, float]]] = defaultdict(list)
        passed_ns = 0.0
        for window, weight in self._picked:
            middle_ns = passed_ns + window.duration_ns * weight / 2
            parts[min(int(3 * middle_ns / max(total_ns, 1)), 2)].append((window, weight))
            passed_ns += window.duration_ns * weight
        return [
            ProcessStats([w for w, _ in part], self.most_windows, [k for _, k in part])
            for part in parts.values()
        ]

    @cached_property
    def window(self) -> Window:
        """Its windows merged. Take ratios from it, not totals: of a long range it holds only a part."""
        picked = [window for window, _ in self._picked]
        return picked[0] if len(picked) == 1 else merge_all(picked)

    @cached_property
    def rows(self) -> Rows:
        """The breakdown of its training thread, or else its main thread."""
        return Rows.of(any_slices(self.window))

    @cached_property
    def model(self) -> Model:
        return Model(self.rows)

    @cached_property
    def threads(self) -> dict[ThreadKey, Rows]:
        """Its other Python threads, of which little is known beyond their stacks."""
        return {thread: Rows.of(slices) for thread, slices in other_threads(self.window).items()}

    @cached_property
    def steps(self) -> StepSummary | None:
        return step_summary([self.window])

    def ms_a_step(self, share: float = 1.0) -> float | None:
        return self.steps.ms_a_step(share) if self.steps else None

    @property
    def is_alive(self) -> bool:
        """As far as its windows tell. That of a trace file never is."""
        return bool(self.windows[-1].attachment_id) and not self.windows[-1].ended

    @cached_property
    def phases(self) -> dict[str, float]:
        rows = (row for window in self.windows for row in window.python.phases)
        wall_ns = sum_by_key((row.name, row.wall_ns) for row in rows if row.wall_ns > 0)
        return _Phases({name: ns / sum(wall_ns.values()) for name, ns in wall_ns.items()})

    # Host figures

    def rate(self, counter: Callable[[Window], int]) -> float | None:
        """A host counter's growth in each nanosecond."""
        observed_ns = self._total(lambda window: window.host_figures.observed_ns)
        return self._total(counter) / observed_ns if observed_ns else None

    @cached_property
    def cpu(self) -> float | None:
        return self.rate(lambda window: window.host_figures.user_cpu_ns + window.host_figures.system_cpu_ns)

    @cached_property
    def training_tid(self) -> int:
        rows = (row for window, _ in reversed(self._picked) for row in window.python.stacks)
        return next((row.tid for row in rows if row.training), 0) or self.process.pid

    # GPU and traces

    @cached_property
    def gpus(self) -> list[Gpu]:
        """The devices that this process is known to use."""
        gpus = list(self.window.gpus)
        is_the_only_one = len(gpus) == 1 and uses_gpu(self.window)
        return gpus if is_the_only_one else [gpu for gpu in gpus if gpu.used_by_process]

    @cached_property
    def gpu_busy(self) -> float | None:
        return gpu_busy(self.window)

    @cached_property
    def limit(self) -> Limit | None:
        return limit_of(self.window, self.rows.shares.items())

    @property
    def host_matters(self) -> bool:
        """Whether a faster host would make a faster job. It would not while the GPU is, or may be, kept busy."""
        if self.gpu_busy is not None:
            return self.gpu_busy < KEPT_BUSY
        return not uses_gpu(self.window) or (self.limit is not None and self.limit.by != GPU)

    @cached_property
    def traced(self) -> Window:
        """The latest traced windows, added up."""
        windows = [window for window in self.windows if window.HasField("traced")][-self.most_windows :]
        parts = [Window(traced=window.traced, stack_table=window.stack_table) for window in windows]
        return merge_all(parts) if len(parts) > 1 else next(iter(parts), Window())

    def _total(self, amount: Callable[[Window], int]) -> float:
        return sum(amount(window) * weight for window, weight in self._picked)


class JobStats:
    def __init__(self, windows: Sequence[Window], unread_ranks: Collection[int] = ()) -> None:
        by_process = group_by((window for window in windows if window.duration_ns > 0), process_key)
        self.processes = [ProcessStats(own, _MOST_EACH) for own in by_process.values()]
        self.trainers = (
            [one for one in self.processes if one.process.role == ROLE_TRAINER]
            or [one for one in self.processes if one.process.role not in (ROLE_WORKER, ROLE_LAUNCHER)]
            or self.processes
        )
        for one in self.processes:
            one.most_windows = min(max(_WINDOWS_READ // len(self.trainers), _FEWEST_EACH), _MOST_EACH)
            one.unread_ranks = unread_ranks
        trainers = set(self.trainers)
        others = (one for one in self.processes if one not in trainers)
        self._children = group_by(others, lambda one: (one.host, one.process.parent_pid))

    def helpers(self, trainer: ProcessStats) -> list[ProcessStats]:
        """Its descendants that do not train: a fork server may stand between it and its workers."""
        found = dict.fromkeys(self._children.get((trainer.host, trainer.process.pid), ()))
        for child in list(found):
            found.update(dict.fromkeys(self._children.get((child.host, child.process.pid), ())))
        return list(found)

    def peers(self, trainer: ProcessStats) -> list[ProcessStats]:
        """Itself too."""
        return next((group for group in self.peer_groups if trainer.key in (one.key for one in group)), [])

    @cached_property
    def peer_groups(self) -> list[list[ProcessStats]]:
        """The trainers that may wait for each other: the ranks of one job, or else siblings."""
        # Ranks may run different scripts. Only a rank that occurs twice shows that there are two jobs.
        ranks = [(one.process.world_size, one.rank) for one in self.trainers if one.rank is not None]
        several_jobs = len(set(ranks)) < len(ranks)

        def key(one: ProcessStats) -> tuple[object, ...]:
            process = one.process
            ranked = process.name * several_jobs, process.world_size, process.labels.get("slurm_job")
            return (one.host, process.parent_pid) if one.rank is None else ranked

        return list(group_by(self.trainers, key).values())


def longest_seen(processes: Sequence[ProcessStats]) -> list[ProcessStats]:
    """A few that speak for all, where reading each would cost too much."""
    return sorted(processes, key=lambda one: -one.duration_ns)[:_PROCESSES_READ]
