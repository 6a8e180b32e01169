"""So many operators, each so small, that calling them costs more than what they compute."""

from collections.abc import Callable

from opprofd.analysis.breakdown import Slice, activities
from opprofd.analysis.breakdown.gpu_load import uses_gpu
from opprofd.analysis.breakdown.places import place_of
from opprofd.analysis.classify.matching import meaning_of
from opprofd.analysis.classify.rules import MODEL_PHASES, OPERATOR, Activity, Mark, Phase
from opprofd.analysis.classify.user_code import package_of
from opprofd.analysis.findings import thresholds
from opprofd.analysis.findings.claims import Claim
from opprofd.analysis.findings.evidence.failed_samples import too_many_failures
from opprofd.analysis.findings.evidence.model import (
    FRAMEWORKS,
    activity_of,
    called,
    is_array_work,
    is_autograds,
    is_housekeeping,
)
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.kinds.gpu_idle import FEWER_LAUNCHES
from opprofd.analysis.findings.rows import Rows
from opprofd.analysis.findings.wording import at
from opprofd.analysis.window.stacks import Frame, Stack
from opprofd.common.units import format_share

_BATCH = (
    "Do the work of many calls in one: replace the loop that makes them with operations on a whole batch."
)
_JIT = "Put the whole step under jax.jit, with its gradient and its update."
_SCAN = " jax.vmap and jax.lax.scan do that for any function."
_JAX = ("jax", "flax", "optax")
_LOOP_MS = 2  # of overhead in a step, which is some hundred calls
_LOOP_THEMSELVES = ("RNN.forward", "GRU.forward", "LSTM.forward")
_RUNNING = (activities.OPERATOR, activities.PYTHON, activities.NATIVE, activities.GIL, activities.UNKNOWN)


def claim(trainer: ProcessStats, rows: Rows, job: JobStats) -> Claim | None:
    is_overhead, running = _overhead_test(trainer), rows.doing(*_RUNNING)
    # JAX has phases only while Python runs its transformations, which under jit it does once.
    in_jax = running.where(_is_in_jax)
    lacks_jit = in_jax.in_phase(*MODEL_PHASES).weight >= thresholds.PURE_WASTE
    flood = running * 0
    phases = (Phase.FORWARD, Phase.OTHER, Phase.EVALUATION, *[Phase.OPTIMIZER] * lacks_jit)
    # A line is claimed whole, so its overhead must suffice even if every sample that failed was of real work.
    failures = too_many_failures(trainer.window)
    least = thresholds.CALL_OVERHEAD + (failures.share if failures else 0)
    for line in running.in_phase(*phases).by(lambda row: row.frame).values():
        direct = line.where(_is_direct)
        overhead, calls = direct.where(is_overhead), direct.where(_is_in_operator_call)
        if overhead.part_of(line) >= least and calls.part_of(line) >= thresholds.RUNS_OPERATORS:
            flood |= line
    overhead = flood.where(is_overhead)
    if not flood or not (lacks_jit or _loops(overhead, running.where(is_overhead), trainer, bool(in_jax))):
        return None
    backward = running.where(is_autograds)
    backward *= backward.where(is_overhead).part_of(backward) >= thresholds.CALL_OVERHEAD / 2
    # The rest of it belongs to the other lines of the forward pass.
    backward *= flood.part_of(flood | trainer.rows.doing(*_RUNNING).in_phase(Phase.FORWARD))
    cause = f"calling tiny operators{' outside jax.jit' * lacks_jit}{flood.at}"
    cause += f" for the loop{at(loop)}" if (loop := _loop_around(flood.stack)) else ""
    cause += ", and their backward pass" * (backward.share > flood.share / 4)
    common = ", ".join(
        list(flood.where(lambda row: row.frame == flood.line).by(lambda row: row.operator))[:3]
    )
    evidence = [
        f"{format_share(overhead.part_of(flood))} of the time there goes to making the calls, not to computing",
        f"the operators at that line are mostly {common}" if common else "",
    ]
    advice = _JIT if lacks_jit else _BATCH + _SCAN * bool(in_jax)
    advice = FEWER_LAUNCHES if advice == _BATCH and uses_gpu(trainer.window) else advice
    return Claim("small_operators", flood | backward, cause, advice, evidence, behind=(trainer, flood))


def _loops(overhead: Rows, all_overhead: Rows, trainer: ProcessStats, in_jax: bool) -> bool:
    """Any small model is mostly overhead. But its optimizer visits every layer too, and so is a yardstick."""
    if in_jax:  # a jitted step leaves no optimizer in sight
        step_ms = trainer.ms_a_step(overhead.share)
        return step_ms is None or step_ms >= _LOOP_MS
    optimizer = all_overhead.in_phase(Phase.OPTIMIZER).share
    calls = (overhead | all_overhead.in_phase(Phase.BACKWARD)).share
    # A loop comes back to one place, where a deep model has many.
    one_place = overhead.largest(lambda row: row.stack).share
    return calls >= thresholds.CALLS_BEYOND_OPTIMIZER * optimizer and one_place >= min(
        optimizer, overhead.share / 3
    )


def _is_in_jax(row: Slice) -> bool:
    return row.package == "jaxlib" or any(package_of(frame.file) in _JAX for frame in called(row))


def _loop_around(stack: Stack) -> Frame | None:
    """A comprehension is the one kind of loop that shows in a stack."""
    loops = {(frame.file, frame.line) for frame in stack if frame.function.endswith(("comp>", "<genexpr>"))}
    callers = place_of(stack).site.path[:-1]
    return next((frame for frame in reversed(callers) if (frame.file, frame.line) in loops), None)


def _overhead_test(trainer: ProcessStats) -> Callable[[Slice], bool]:
    """A trace file does not show Python's time, but it has the duration of each call."""
    window = trainer.window
    traced = () if window.native.operators else window.traced.operators
    tiny = {row.name for row in traced if row.self_ns < thresholds.TINY_OPERATOR_NS * row.cpu.count}

    def is_overhead(row: Slice) -> bool:
        if row.operator:
            return row.operator in tiny or Mark.PER_CALL in meaning_of(OPERATOR, row.operator).marks
        in_framework = row.package in FRAMEWORKS and not is_array_work(row)
        return in_framework or row.activity in (activities.PYTHON, activities.GIL)

    return is_overhead


def _is_direct(row: Slice) -> bool:
    """Where another library makes the calls, the user has no loop to replace."""
    frames = called(row)
    inside = (frame for frame in frames if package_of(frame.file) or frame is frames[0])
    return all(
        activity_of(frame) in (Activity.FRAMEWORK, Activity.GPU_SYNC)
        and not (is_housekeeping(frame) or frame.function in _LOOP_THEMSELVES)
        for frame in inside
    )


def _is_in_operator_call(row: Slice) -> bool:
    in_framework = Activity.FRAMEWORK in map(activity_of, called(row)[:1])
    return (
        in_framework or row.package == "jaxlib" or row.activity == activities.OPERATOR or is_array_work(row)
    )
