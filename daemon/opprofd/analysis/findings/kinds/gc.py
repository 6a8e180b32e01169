"""Python's cyclic garbage collector takes the time. Stacks charge it to whichever line allocates."""

from opprofd.analysis.classify.labels import GARBAGE_COLLECTION
from opprofd.analysis.classify.rules import Activity
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import call_path, finding, function_at, hottest
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.common.units import format_share
from opprofd.protos.v1.verdict_pb2 import Finding

_ADVICE = (
    "Call gc.freeze() once set-up is done, raise gc.set_threshold(), or keep fewer Python objects alive "
    "(arrays in place of lists and dicts). If the line calls gc.collect(), do so less often."
)


def find(trainer: ProcessStats, job: JobStats) -> Finding | None:
    share = trainer.steady(_collecting, thresholds.GC)
    if share is None:
        return None
    spot = hottest(trainer.sites(Activity.UNCLASSIFIED, Activity.LOADING))
    if spot and spot.share < share / 2:
        spot = hottest(trainer.training)
    message = f"{format_share(share)} of the time goes to garbage collection"
    if spot and spot.line:
        message += f", set off in {function_at(spot.line)}"
    evidence = ["native samples found the interpreter inside its collector", call_path(spot)]
    return finding("gc", trainer, share, message, spot, evidence, _ADVICE)


def _collecting(one: ProcessStats) -> float:
    return one.as_wall((one.operators or {}).get(GARBAGE_COLLECTION, 0.0))
