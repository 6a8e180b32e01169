"""What sampling puts on the timeline: the training thread's frames, and the GPU and memory counters."""

import math

from opprofd.analysis.classify.user_code import is_user_file
from opprofd.analysis.exports.chrome.writer import ChromeWriter, microseconds, to_json
from opprofd.analysis.window import mean
from opprofd.analysis.window.stacks import Frame, decode_stacks
from opprofd.protos.v1.window_pb2 import Window

_SAMPLED_TID = 2**22 + 1
"""A track of its own, above any real thread's id: sampled times would not nest with traced ones."""


def write_sampled_frames(out: ChromeWriter, window: Window, pid: int) -> None:
    """A slice for each run of samples that share a frame and all of its callers."""
    python = window.python
    if not python.stack_series:
        return
    out.thread(pid, _SAMPLED_TID, "training thread (sampled)")
    stacks = decode_stacks(window.stack_table)
    labels = {index: [_label(frame) for frame in stacks[index]] for index in set(python.stack_series)}
    count = len(python.stack_series)
    slices: list[tuple[int, int, int, str]] = []
    running: list[tuple[str, int]] = []
    for number, stack in enumerate([*map(labels.__getitem__, python.stack_series), []]):
        now_ns = python.series_start_unix_ns + python.series_duration_ns * number // count
        shared = 0
        while shared < min(len(stack), len(running)) and stack[shared] == running[shared][0]:
            shared += 1
        slices += [
            (since, depth, now_ns, name) for depth, (name, since) in enumerate(running[shared:], shared)
        ]
        running[shared:] = [(name, now_ns) for name in stack[shared:]]
    for start_ns, _, end_ns, name in sorted(slices):  # viewers nest slices of equal times in file order
        out.record(
            f'"ph":"X","cat":"sampled_python","name":{to_json(name)},"pid":{pid},"tid":{_SAMPLED_TID},'
            f'"ts":{out.time(start_ns)},"dur":{microseconds(end_ns - start_ns)}'
        )


def _label(frame: Frame) -> str:
    """Only the user's frames are split by line, which keeps a long timeline small."""
    place = f"{frame.file}:{frame.line}" if is_user_file(frame.file) else frame.file
    return f"{frame.function} ({place})"


def write_counters(out: ChromeWriter, window: Window, pid: int) -> None:
    """Each has the window's mean from the window's start."""
    gauges = [("resident bytes", window.host_figures.rss_bytes, 1)]
    for gpu in window.gpus:
        device = f"{gpu.name} {gpu.uuid[:12]}"
        gauges += [
            (f"utilization %, {device}", gpu.utilization, 100),
            (f"memory used bytes, {device}", gpu.memory_used_bytes, 1),
            (f"power W, {device}", gpu.power_watts, 1),
            (f"SM clock MHz, {device}", gpu.sm_clock_mhz, 1),
        ]
    for name, gauge, scale in gauges:
        value = mean(gauge)
        if value is not None and math.isfinite(value * scale):
            out.counter(name, pid, window.start_unix_ns, round(value * scale, 3))
