"""The verdict when nothing was found: all is well, or there was no way to know."""

from opprofd.analysis.classify.labels import NO_WORK, is_operator
from opprofd.analysis.classify.rules import MODEL_PHASES, Activity, Phase
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.evidence.hotspots import at, hottest, who
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.kinds.hang import Stall
from opprofd.common.units import format_ms, format_share
from opprofd.protos.v1.verdict_pb2 import OUTCOME_CANNOT_TELL, OUTCOME_NO_BOTTLENECK, Verdict

_MOST_ASKED = 8


def cannot_tell(reason: str) -> Verdict:
    return Verdict(outcome=OUTCOME_CANNOT_TELL, headline=f"cannot tell, because {reason}")


def conclude(job: JobStats, stalls: list[Stall]) -> Verdict:
    for stall in stalls:
        if stall.duration_ns >= thresholds.PAUSE_NS:
            one, stalled = next(iter(stall.by_trainer.items()))
            how = "idle" if stall.idle else "in one call"
            duration = format_ms(stall.duration_ns / 1e6)
            where = at(hottest(stalled.training))
            return cannot_tell(
                f"{who(one)} has been {how}{where} for {duration}: a long wait, or a hang{_longer(one)}"
            )
    asked = sorted(job.trainers, key=lambda one: -one.duration_ns)[:_MOST_ASKED]
    doubts = list(map(_doubt, asked))
    if all(doubts):
        return cannot_tell(doubts[0])
    return Verdict(
        outcome=OUTCOME_NO_BOTTLENECK, headline="no bottleneck found" + _summary(asked[doubts.index("")])
    )


def _longer(one: ProcessStats) -> str:
    return "; it has ended" if one.windows[-1].ended else "; watch for longer (--duration)"


def _doubt(one: ProcessStats) -> str:
    traced = one.traced.traced
    if traced.kernels and not one.phases and one.gpu_busy is None:
        return "the trace has too few kernels to show how busy the GPU is; trace several whole steps"
    if traced.operators:
        return ""
    if one.duration_ns < thresholds.LEAST_OBSERVED_NS:
        return f"only {format_ms(one.duration_ns / 1e6)} of the job has been seen"
    if not one.phases:
        status = next((row for row in one.windows[-1].sources if row.name == "python" and row.reason), None)
        why = f": {status.reason}" + f" ({status.remedy})" * bool(status.remedy) if status else ""
        return f"no Python stacks were read{why}"
    for activity, doing in (
        (Activity.COMPILE, "compiling or importing"),
        (Activity.CHECKPOINT, "saving or loading"),
    ):
        if (share := one.share(activity)) >= thresholds.NOT_TRAINING:
            where = at(hottest(one.sites(activity)))
            return f"it was {doing}{where} for {format_share(share)} of the time{_longer(one)}"
    paths = {site.path for site in one.training}
    if one.share(Activity.COLLECTIVE) >= thresholds.ONE_PLACE and len(paths) == 1:
        return f"{who(one)} waited for other ranks all the time{_longer(one)}"
    in_model = sum(one.phases[phase] for phase in (*MODEL_PHASES, Phase.EVALUATION))
    if one.operators is None and one.gil(training=True) is None and in_model < thresholds.NOT_TRAINING:
        return "most of the time is outside the model, and no native samples show what runs there"
    return ""


def _summary(one: ProcessStats) -> str:
    if (one.gpu_busy or 0) >= thresholds.GPU_KEPT_BUSY:
        return f": the GPU is busy {format_share(one.gpu_busy or 0)} of the time"
    operators = {name: cores for name, cores in (one.operators or {}).items() if name not in NO_WORK}
    in_operators = sum(cores for name, cores in operators.items() if is_operator(name))
    if in_operators > sum(operators.values()) / 2:
        return f": {format_share(in_operators / sum(operators.values()))} of the CPU time is in operators"
    if not one.phases:
        return " in the trace (a trace cannot show all kinds: attach to the job for the rest)"
    if one.operators is None:
        return " (without native samples, garbage collection and tiny operators cannot be seen)"
    return ""
