"""A node's half of a job's verdict: each trainer's recent windows, and a few figures of them."""

import zlib
from collections.abc import Iterable, Sequence

from opprofd.analysis.breakdown import activities
from opprofd.analysis.breakdown.gpu_load import uses_gpu
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.missing_rank import standing_place, waits_for_ranks
from opprofd.analysis.findings.evidence.process_stats import ProcessStats
from opprofd.analysis.findings.evidence.progress.slow_period import slow_periods
from opprofd.analysis.findings.evidence.progress.stalled import is_stopped
from opprofd.analysis.findings.evidence.progress.stalls import stall_location, steps_ended
from opprofd.analysis.findings.evidence.ranks.flight_records import groups_of
from opprofd.analysis.findings.evidence.ranks.lags import Loads
from opprofd.analysis.findings.evidence.ranks.waits import device_shares, own_rows, waiting
from opprofd.analysis.window import end_unix_ns
from opprofd.common.units import SECOND
from opprofd.protos.v1.digest_pb2 import RankDigest
from opprofd.protos.v1.verdict_pb2 import Finding, Verdict
from opprofd.protos.v1.window_pb2 import Window

RECENT_NS = 60 * SECOND
_FEWEST_WITH_STEPS = 4
_WINDOWS_READ = 6  # the figures only choose ranks, which the findings then read more closely
_BETWEEN_RANKS = ("hang", "straggler", "communication", "slowdown")


def recent(latest_first: Iterable[Window]) -> list[Window]:
    """Oldest first: the minute up to its last step, or more if steps are long, and all that came since."""
    windows: list[Window] = []
    with_steps: list[Window] = []
    for window in latest_first:
        windows.append(window)
        with_steps += [window] * steps_ended(window)
        if (
            len(with_steps) >= _FEWEST_WITH_STEPS
            and end_unix_ns(with_steps[0]) - window.start_unix_ns >= RECENT_NS
        ):
            break
    return windows[::-1]


def digests_of(trainers: Sequence[Sequence[Window]], verdict: Verdict) -> list[RankDigest]:
    """From the recent windows of each trainer on a node, and the node's own verdict."""
    peers = [ProcessStats(windows, _WINDOWS_READ) for windows in trainers]
    loads = Loads(peers)
    return [_digest(one, loads, verdict) for one in peers]


def _digest(one: ProcessStats, loads: Loads, verdict: Verdict) -> RankDigest:
    is_sampled = bool(one.phases) and one.duration_ns >= thresholds.LEAST_OBSERVED_NS
    device, steps = device_shares(one), one.steps
    found = (f for f in verdict.findings if f.pid == one.process.pid and f.kind not in _BETWEEN_RANKS)
    return RankDigest(
        own_share=own_rows(one).share if is_sampled else None,
        core_share=0 if uses_gpu(one.window) else one.rows.doing(activities.CORE).share,
        waiting_share=waiting(one),
        compute_share=device.compute if device else None,
        sm_share=loads.sm(one) or None,
        finding_share=max((f.share if f.HasField("share") else 1 for f in found), default=0),
        step_ms=steps.mean_ms if steps else None,
        step_unit=steps.unit if steps else "",
    )


def standing(latest: Window) -> RankDigest:
    """The part of a digest that must be fresh: who the trainer is, and where it stands if it is stalled."""
    digest = RankDigest(process=latest.process, ended=latest.last)
    if not latest.last and stall_location(latest) is not None:
        one = ProcessStats([latest], 1)
        calls = sorted((row.entered, row.unfinished.name, row.unfinished.shapes) for row in groups_of(one))
        digest.stalled_at = zlib.crc32(ascii((standing_place(one), calls)).encode())
        digest.awaits_ranks = waits_for_ranks(one) and not is_stopped(one)
    return digest


def still_holds(finding: Finding, whole_run: Iterable[Window]) -> bool:
    """Whether it is one that recent windows cannot show, and is not over. The windows are its process's."""
    if finding.kind != "slowdown":
        return finding.kind == "memory_growth"
    windows = list(whole_run)
    return bool(windows) and any(not period.over for period in slow_periods(ProcessStats(windows, 1)))
