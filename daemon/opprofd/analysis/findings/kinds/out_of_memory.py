"""An allocation on the GPU failed. Only the agent sees that, and only where memory is traced."""

from opprofd.analysis.classify.user_code import user_frame
from opprofd.analysis.findings.claims import finding
from opprofd.analysis.findings.evidence.process_stats import JobStats, ProcessStats
from opprofd.analysis.findings.evidence.tensors import NO_STACK, Tensors, alive, last_error
from opprofd.analysis.findings.wording import FEW_LISTED, at, call_path, clock, function_at, who, who_all
from opprofd.analysis.window import end_unix_ns
from opprofd.analysis.window.stacks import decode_stacks
from opprofd.analysis.window.wording import counted
from opprofd.common.units import format_bytes
from opprofd.protos.v1.agent_pb2 import OutOfMemory
from opprofd.protos.v1.verdict_pb2 import Finding

_MUCH = 0.25
"""Of the device's memory."""


def find(job: JobStats) -> list[Finding]:
    """One for the job, since its ranks mostly run out together."""
    found = [(one, result) for one in job.trainers if (result := _find(one))]
    if others := [one for one, _ in found[1:]]:
        found[0][1].evidence.append(f"also on {who_all(others)}")
    return [result for _, result in found[:1]]


def _find(one: ProcessStats) -> Finding | None:
    failed = [window for window in one.windows if window.agent_figures.out_of_memory]
    error = last_error(failed[-1]) if failed else None
    if error is None:
        return None
    at_ns = error.requested_bytes.last_unix_ns
    went_on = any(w.steps.counted.count and w.start_unix_ns > at_ns for w in one.windows)
    # Finding a batch size, or cuDNN's fastest algorithm, fails on purpose as a job starts.
    stepped_before = any(w.steps.counted.count and end_unix_ns(w) < at_ns for w in one.windows)
    count = sum(row.count for window in failed for row in window.agent_figures.out_of_memory)
    if went_on and not stepped_before:
        return None
    stack = decode_stacks(failed[-1].stack_table)[error.stack]
    line = user_frame(stack)
    outcome = ", and went on" if went_on else ", and then ended" if one.windows[-1].ended else ""
    times = f" {count} times, last" if count > 1 else ""
    message = (
        f"{who(one)} ran out of memory on {error.device}{times}{at(line)}, "
        f"asking for {format_bytes(error.requested_bytes.last)}{outcome}"
    )
    lines = [row for row in alive(failed[-1], at_error=True) if row.device == error.device]
    if lines and lines[0].line and lines[0].size_bytes > error.allocated_bytes.last / 2:
        message += f"; tensors made{at(lines[0].line)} held {format_bytes(lines[0].size_bytes)}"
    evidence = [
        f"at {clock(at_ns)}, {format_bytes(error.allocated_bytes.last)} were allocated and "
        f"{format_bytes(error.reserved_bytes.last)} reserved, of {format_bytes(error.capacity_bytes.last)}; "
        f"{format_bytes(error.free_bytes.last)} of the device were free",
        "alive: " + "; ".join(map(_described, lines[:FEW_LISTED])) if lines else "",
        call_path(stack),
    ]
    return finding("out_of_memory", one, None, message, line, evidence, _advice(error), during=(at_ns, at_ns))


def _described(row: Tensors) -> str:
    origin = function_at(row.line) if row.stack else NO_STACK
    return f"{format_bytes(row.size_bytes)} in {counted(row.tensors, 'tensor')} from {origin}"


def _advice(error: OutOfMemory) -> str:
    requested, allocated, reserved = (
        size.last for size in (error.requested_bytes, error.allocated_bytes, error.reserved_bytes)
    )
    capacity = error.capacity_bytes.last
    if requested > capacity:
        return "That one tensor could never fit. Check its shape, or compute it in parts."
    if capacity - reserved - error.free_bytes.last >= max(_MUCH * capacity, requested):
        return "Much of the device is held outside PyTorch's allocator. Look for other processes on it."
    if reserved - allocated >= max(_MUCH * capacity / 2, requested):
        return (
            "Enough was reserved, but in pieces that are too small. "
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    return (
        "If a line has ever more tensors alive, stop keeping them. "
        "Otherwise use a smaller batch, activation checkpointing or mixed precision."
    )
