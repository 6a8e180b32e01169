"""What changed from one profile to another, and whether that is more than noise."""

from dataclasses import replace

from opprofd.analysis.classify.namesakes import files_of, telling_apart
from opprofd.analysis.diff import gate
from opprofd.analysis.diff.breakdown import compare_breakdowns, contention_note
from opprofd.analysis.diff.interval import Ratio
from opprofd.analysis.diff.measures import DiffSide
from opprofd.analysis.diff.memory import compare_memory
from opprofd.analysis.diff.model import SCHEMA, Basis, ComparedRun, Diff, RowDiff, TableDiff, Throughput
from opprofd.analysis.diff.rows import SAMPLED_TABLES, TRACED_TABLES
from opprofd.analysis.diff.steps import StepPair, StepTime, common_steps
from opprofd.analysis.diff.tables import by_function, compare_row, compare_table
from opprofd.analysis.profile import Profile
from opprofd.analysis.steps.summary import HOW_TO_COUNT
from opprofd.analysis.window.jobs import job_names
from opprofd.common.errors import OpprofdError
from opprofd.common.grouping import group_by
from opprofd.common.units import SECOND, ms
from opprofd.protos.v1.verdict_pb2 import OUTCOME_HUNG

__all__ = ["Diff", "compare"]

CHOOSE_JOB = "choose one with --job, or with --job-a and --job-b"
_JOBS_NAMED = 6


def compare(before: Profile, after: Profile, fail_above: float | None = None) -> Diff:
    # Each node may have its own copy of the code, in a folder that is new in every run.
    nodes = (own for one in (before, after) for own in group_by(one.totals, lambda w: w.host).values())
    with telling_apart(*map(files_of, nodes)):
        return _compare(DiffSide(before), DiffSide(after), fail_above)


def several_jobs(profile: Profile) -> str:
    """Says so if it mixes jobs, whose steps have nothing to do with each other."""
    names = sorted(job_names(profile.mixed_jobs()).values())
    listed = ", ".join(names[:_JOBS_NAMED]) + ", ..." * (len(names) > _JOBS_NAMED)
    return f"{profile.name} holds {len(names)} jobs ({listed})" * bool(names)


def _compare(a: DiffSide, b: DiffSide, fail_above: float | None) -> Diff:
    steps = common_steps(a, b)
    ratio = steps.ratio() if steps else None
    step = _step(steps, ratio) if steps else None
    runs = _run(a, steps.before if steps else None), _run(b, steps.after if steps else None)
    sections, checked, notes = _tables(a, b, steps)
    if not sections and not steps and not runs[1].hung:
        raise OpprofdError(
            "the two have nothing that can be compared",
            "record both in the same way: sampled figures are never compared with traced ones",
        )
    breakdown = compare_breakdowns(steps) if steps else []
    if steps:
        notes[:0] = filter(None, [steps.assumption, contention_note(breakdown, steps)])
        doubt = None if fail_above is None else gate.doubt(steps, ratio, fail_above)
    else:
        notes.insert(0, _why_no_steps(*runs))
        has_no_steps = not (a.report.steps or b.report.steps)
        is_per_call = any(section.per != "second" for section in sections)
        doubt = None if has_no_steps and is_per_call else gate.Doubt(notes[0])
        checked = checked if has_no_steps else []
    if pooled := next(filter(None, (several_jobs(side.profile) for side in (a, b))), None):
        notes.insert(0, f"{pooled}, whose steps are pooled here; {CHOOSE_JOB}")
        doubt = doubt if fail_above is None else gate.Doubt(notes[0])
    regressions = [] if fail_above is None else gate.regressions(step, ratio, checked, fail_above)
    if fail_above is not None and runs[1].hung and not runs[0].hung and runs[0].step_ms:
        regressions.insert(0, gate.hang(runs[0].step_ms))
    if regressions and (steps or runs[1].hung):
        doubt = None
    return Diff(
        SCHEMA,
        *runs,
        throughput=_throughput(steps, step, ratio) if steps and step else None,
        step=step,
        breakdown=breakdown,
        memory=compare_memory(a.report, b.report),
        sections=sections,
        notes=notes,
        fail_above=fail_above,
        failed=bool(regressions),
        judged=doubt is None,
        not_judged_because=doubt.reason if doubt else None,
        record_ms=doubt.record_ms if doubt else None,
        regressions=regressions,
    )


def _step(steps: StepPair, ratio: Ratio | None) -> RowDiff:
    before, after = steps.before.estimate, steps.after.estimate
    row = compare_row("step time", before, after, max(before.ms, after.ms))
    if ratio:
        row.outcome = "slower" if ratio.low > 0 else "faster" if ratio.high < 0 else "same"
    return row


def _throughput(steps: StepPair, step: RowDiff, ratio: Ratio | None) -> Throughput:
    before, after = ms(SECOND) / steps.before.mean_ms, ms(SECOND) / steps.after.mean_ms
    low, high = (ratio.low, ratio.high) if ratio else (None, None)
    return Throughput(steps.after.unit, before, after, before / after - 1, low, high, step.outcome)


def _run(side: DiffSide, steps: StepTime | None) -> ComparedRun:
    """With the steps that are compared, or else with its own."""
    report = side.report
    hung = side.profile.verdict.outcome == OUTCOME_HUNG
    run = ComparedRun(side.profile.name, report.start, report.duration_ms, hung=hung)
    if steps:
        run.steps, run.step_method = steps.count.durations.count, steps.count.counter.method
        run.step_unit, run.step_ms = steps.unit, steps.mean_ms
    elif own := report.steps:
        run.steps, run.step_method, run.step_unit, run.step_ms = own.count, own.method, own.unit, own.mean_ms
    return run


def _why_no_steps(before: ComparedRun, after: ComparedRun) -> str:
    runs = {"A": before, "B": after}
    if hung := [name for name, run in runs.items() if run.hung and not run.steps]:
        return f"{hung[-1]} hangs, so it has no steps to compare"
    if unknown := [name for name, run in runs.items() if not run.step_method]:
        return f"no steps were counted in {' or '.join(unknown)}. Record for ten steps at least, and {HOW_TO_COUNT}"
    if estimated := [name for name, run in runs.items() if run.step_method != "counted"]:
        return (
            f"the steps of {' and '.join(estimated)} were only estimated, by an older release. Record again"
        )
    if before.step_unit == after.step_unit:
        return "the steps of the two were not counted alike. Record both with the same --step and --trace"
    units = f"A counts {before.step_unit!r} and B counts {after.step_unit!r}"
    return f"{units}, which may be different things. Name one line for both with --step, or use --trace"


def _tables(
    a: DiffSide, b: DiffSide, steps: StepPair | None
) -> tuple[list[TableDiff], list[TableDiff], list[str]]:
    """The tables to show, those whose rows can fail a run, and notes on those that only one side has."""
    step_a, step_b = (steps.before.estimate, steps.after.estimate) if steps else (None, None)
    sampled = {name: (a.sampled(of, step_a), b.sampled(of, step_b)) for name, of in SAMPLED_TABLES.items()}
    traced = {name: (a.traced(timings), b.traced(timings)) for name, timings in TRACED_TABLES.items()}
    sections, notes = [], []
    per: Basis = "step" if steps else "second"
    for method, tables in (("sampled", sampled), ("traced", traced)):
        for name, (first, second) in tables.items():
            if first and second:
                if method == "traced" and not steps:  # their steps may be different things
                    first, second = replace(first, units=0), replace(second, units=0)
                sections.append(compare_table(name, first, second, per))
            elif name == "operators" and (first or second):
                notes.append(
                    f"only {'A' if first else 'B'} has {method} operators, so those are not compared"
                )
    checked = [section for section in sections if section.name in ("operators", "kernels")]
    first, second = sampled["lines"]
    if first and second:  # by function, since an edit above a line moves it
        checked.append(compare_table("functions", by_function(first), by_function(second), per))
    return sections, checked, notes
