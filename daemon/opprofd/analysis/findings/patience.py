"""How long `diagnose` watches a job when it is not told."""

from collections.abc import Sequence

from opprofd.analysis.breakdown import activities
from opprofd.analysis.classify.rules import Phase
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.no_finding import is_unreadable
from opprofd.analysis.findings.verdict import diagnose
from opprofd.common.units import SECOND
from opprofd.protos.v1.verdict_pb2 import OUTCOME_CANNOT_TELL, OUTCOME_HUNG, Verdict
from opprofd.protos.v1.window_pb2 import Window

SHORTEST_NS, USUAL_NS, LONGEST_NS = 6 * SECOND, 12 * SECOND, 45 * SECOND
FEWEST_STEPS = 4
# More time could change the account of any other kind, as of a cost that grows.
_SURE_EARLY = ("data_loading", "gc", "gil", "small_operators", "python_overhead")


def has_seen_enough(windows: Sequence[Window], watched_ns: int) -> bool:
    if watched_ns < SHORTEST_NS or not (trainers := JobStats(windows).trainers):
        return watched_ns >= USUAL_NS
    one, verdict = max(trainers, key=lambda one: one.duration_ns), diagnose(windows)
    steps = one.steps.count if one.steps else 0
    if watched_ns < USUAL_NS:
        awaits_trace = any(source.name == "trace" for source in one.window.sources)
        if not (kind := _plain_fault(verdict)) or steps < 2 * FEWEST_STEPS or awaits_trace:
            return False
        # One that has only just passed its threshold may be gone again in the last window.
        latest = {window.attachment_id: window.sequence for window in windows}
        earlier = [window for window in windows if window.sequence < latest[window.attachment_id]]
        return _plain_fault(diagnose(earlier)) == kind
    if verdict.outcome == OUTCOME_HUNG or is_unreadable(one):
        return True
    compiles = one.rows.in_phase(Phase.COMPILE) - one.rows.doing(activities.CORE)
    if compiles.weight >= thresholds.LOST_TIME and all(f.kind == "cpu_contention" for f in verdict.findings):
        return False  # only time tells whether the compiling ends
    return verdict.outcome != OUTCOME_CANNOT_TELL and (steps >= FEWEST_STEPS or not _is_counted(one))


def _plain_fault(verdict: Verdict) -> str | None:
    large = (first.kind for first in verdict.findings[:1] if first.share >= thresholds.MOST)
    return next((kind for kind in large if kind in _SURE_EARLY), None)


def _is_counted(one: ProcessStats) -> bool:
    """Whether waiting will bring steps. Backward passes are also counted in a job that has none."""
    steps = one.window.steps
    passes = steps.HasField("backward_passes") and one.rows.in_phase(Phase.BACKWARD)
    return bool(steps.loops or steps.counted.count or passes)
