"""The processes of a job, and how they belong together."""

from collections import defaultdict
from collections.abc import Sequence

from opprofd.analysis.findings.evidence.process_stats import ProcessStats, SiteCache
from opprofd.analysis.window import ProcessKey, process_key
from opprofd.protos.v1.common_pb2 import ROLE_LAUNCHER, ROLE_TRAINER, ROLE_WORKER
from opprofd.protos.v1.window_pb2 import Window

# Reading a window's stacks is the main cost, so the more trainers there are, the fewer of each are read.
_WINDOWS_READ = 600
_FEWEST_EACH = 3
_MOST_EACH = 12


class JobStats:
    def __init__(self, windows: Sequence[Window]) -> None:
        by_process: dict[ProcessKey, list[Window]] = defaultdict(list)
        for window in windows:
            if window.duration_ns > 0:
                by_process[process_key(window)].append(window)
        cache = SiteCache(_MOST_EACH)
        self.processes = [ProcessStats(own, cache) for own in by_process.values()]
        self.trainers = (
            [one for one in self.processes if one.process.role == ROLE_TRAINER]
            or [one for one in self.processes if one.process.role not in (ROLE_WORKER, ROLE_LAUNCHER)]
            or self.processes
        )
        cache.most_windows = min(max(_WINDOWS_READ // max(len(self.trainers), 1), _FEWEST_EACH), _MOST_EACH)
        trainers = set(self.trainers)
        self._children: dict[tuple[str, int], list[ProcessStats]] = defaultdict(list)
        for one in self.processes:
            if one not in trainers:
                self._children[one.host, one.process.parent_pid].append(one)

    def helpers(self, trainer: ProcessStats) -> list[ProcessStats]:
        """Its descendants that do not train: a fork server may stand between it and its workers."""
        found = dict.fromkeys(self._children.get((trainer.host, trainer.process.pid), ()))
        for child in list(found):
            found.update(dict.fromkeys(self._children.get((child.host, child.process.pid), ())))
        return list(found)

    def peer_groups(self) -> list[list[ProcessStats]]:
        """The trainers that may wait for each other: the ranks of one job, or else siblings."""
        # Ranks may run different scripts. Only a rank that occurs twice shows that there are two jobs.
        ranks = [(one.process.world_size, one.rank) for one in self.trainers if one.rank is not None]
        several_jobs = len(set(ranks)) < len(ranks)
        peer_groups: dict[tuple[object, ...], list[ProcessStats]] = defaultdict(list)
        for one in self.trainers:
            process = one.process
            ranked = process.name * several_jobs, process.world_size, process.labels.get("slurm_job")
            peer_groups[(one.host, process.parent_pid) if one.rank is None else ranked].append(one)
        return list(peer_groups.values())
