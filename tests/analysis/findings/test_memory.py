"""Memory that grows or runs out, on scripted windows."""

import math
import random

import pytest

from opprofd.analysis.findings import diagnose
from opprofd.analysis.window import add_duration, add_reading, end_unix_ns
from opprofd.analysis.window.merge import merge_all
from opprofd.common.units import MS, SECOND
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from tests.support.made_windows import START_NS, blank
from tests.support.scripted_loops import healthy, own, plain, sample, steps, together

MIB, GIB = 2**20, 2**30
STEP_MS = 100
KEEPS, INPUTS, MODEL = own("track", 31), own("main", 9), own("forward", 40)


def job(seconds, mib, script=None, **options):
    windows = sample(script or healthy(STEP_MS), seconds, **options)
    for window in windows:
        window.process.framework = "torch"
        window.host_figures.rss_bytes.last = mib((end_unix_ns(window) - START_NS) / SECOND) * MIB
    return windows


def add(window, fill):
    """Gives a window more tables, whose stacks join its own."""
    draft = blank(window.sequence)
    fill(draft)
    merged = merge_all([window, draft.window])
    for part in ("traced", "agent_figures"):
        if merged.HasField(part):
            getattr(window, part).CopyFrom(getattr(merged, part))
    window.stack_table.CopyFrom(merged.stack_table)


def traced(windows, lines, device="cpu"):
    """Two steps of the second window kept these: a line, and its tensors and MiB in each step."""

    def fill(draft):
        draft.window.traced.allocations.add(operator="aten::empty", device=device)
        for line, tensors, mib in lines:
            row = draft.window.traced.kept.add(device=device, stack=draft.stacks.index((line,)), steps=2)
            row.tensors, row.size_bytes, row.duration_ns = 2 * tensors, int(2 * mib * MIB), 2 * STEP_MS * MS

    add(windows[1], fill)
    return windows


def snapshot(window, lines, peak_bytes=None, at_error=False):
    """What is alive on the GPU: a line and its number of tensors, of 64 MiB each."""

    def fill(draft):
        figures, at_ns = draft.window.agent_figures, end_unix_ns(window)
        for line, tensors in lines.items():
            row = figures.alive.add(device="cuda:0", stack=draft.stacks.index((line,)), at_error=at_error)
            add_reading(row.tensors, tensors, 1, at_ns)
            add_reading(row.size_bytes, tensors * 64 * MIB, 1, at_ns)
        allocated = sum(lines.values()) * 64 * MIB
        row = figures.allocators.add(device="cuda:0", max_allocated_bytes=peak_bytes or allocated)
        add_reading(row.allocated_bytes, allocated, 1, at_ns)

    add(window, fill)


def fail(window, requested=1, allocated=78, reserved=79, free=0.5):
    def fill(draft):
        row = draft.window.agent_figures.out_of_memory.add(device="cuda:0", count=1)
        row.stack = draft.stacks.index((MODEL,))
        sizes = {"requested": requested, "allocated": allocated, "reserved": reserved, "free": free}
        for name, gib in {**sizes, "capacity": 80}.items():
            add_reading(getattr(row, f"{name}_bytes"), gib * GIB, 1, end_unix_ns(window) - MS)

    add(window, fill)


def found(windows, kind="memory_growth"):
    return next((finding for finding in diagnose(windows).findings if finding.kind == kind), None)


def test_without_tracing_no_line_is_named():
    finding = found(job(12, lambda s: 500 + 10 * s, [*healthy(STEP_MS), plain(20, "(python)")]))
    assert "600 MiB a minute" in finding.message and "--trace-memory" in finding.advice
    assert not finding.file and "train.py" not in " ".join([finding.message, *finding.evidence])


def test_a_short_traced_run_names_the_line_that_keeps_the_graph_and_not_its_input():
    lines = [(INPUTS, 1, 0.06), (KEEPS, 4, 0.04)]
    finding = found(traced(job(8, lambda s: 500 + s), lines))
    assert (finding.function, finding.line) == (KEEPS.function, KEEPS.line)
    assert not found(job(8, lambda s: 500 + s))


def test_objects_that_grow_get_no_line_under_tracing():
    finding = found(traced(job(12, lambda s: 500 + 10 * s), []))
    assert not finding.file and "kept no tensors" in finding.advice


@pytest.mark.parametrize(
    "mib",
    [
        lambda s: 900,
        lambda s: 500 + 10 * min(s, 7),
        lambda s: 600 - 100 * math.exp(-s / 2),
        lambda s: 500 + 200 * (s > 5),
    ],
    ids=["full buffer", "fills up", "warms up", "one jump"],
)
def test_what_levels_off_is_no_growth_though_new_tensors_are_kept(mib):
    assert not found(traced(job(12, mib), [(KEEPS, 1, 1)]))


def test_a_cache_that_filled_late_in_a_long_run_is_no_growth():
    assert not found(job(120, lambda s: 500 + 10 * min(s, 85) + 0.01 * s))


def test_the_swings_of_a_step_are_seldom_taken_for_growth():
    chance = random.Random(0)
    runs = [traced(job(12, lambda _: chance.uniform(500, 600)), [(KEEPS, 1, 1)]) for _ in range(40)]
    assert not any(map(found, runs))


def test_a_few_kept_scalars_are_no_growth_however_long_the_run():
    assert not found(traced(job(300, lambda s: 2000 + 0.15 * s), [(KEEPS, 1, 0.015)]))


def test_a_worker_that_grows_is_named():
    worker = job(12, lambda s: 300 + 10 * s, [plain(100, "(python)")], pid=200, role=ROLE_WORKER)
    for window in worker:
        window.process.parent_pid = 100
    finding = found(together(job(12, lambda _: 500), worker))
    assert finding.pid == 200 and "worker 200" in finding.message and "--trace-memory" not in finding.advice


def test_a_slowdown_does_not_hide_the_growth():
    windows = job(12, lambda s: 500 + 10 * s, steps(healthy(100), 7), then=[*healthy(100), plain(200)])
    assert {"slowdown", "memory_growth"} <= {finding.kind for finding in diagnose(windows).findings}


@pytest.mark.parametrize("peak_bytes", [None, 70 * GIB], ids=["at the peak", "beneath an earlier one"])
def test_snapshots_name_what_the_traced_steps_did_not_keep(peak_bytes):
    windows = traced(job(14, lambda _: 500), [], "cuda:0")
    for number, window in enumerate(windows):
        snapshot(window, {MODEL: 30 + number % 2, KEEPS: 1 + 4 * number}, peak_bytes)
    finding = found(windows)
    assert "GPU memory" in finding.message and finding.line == KEEPS.line


def test_tensors_that_replace_older_ones_on_the_gpu_are_no_growth():
    windows = job(14, lambda _: 500)
    for number, window in enumerate(windows):
        snapshot(window, {own("(before tracing)", 0): 100 - 4 * number, KEEPS: 1 + 4 * number})
    assert not found(windows)


def stepping(seconds=8):
    windows = job(seconds, lambda _: 500)
    for window in windows:
        add_duration(window.steps.counted, STEP_MS * MS)
    return windows


def test_an_error_leads_with_its_line_and_says_what_was_alive():
    windows = stepping()
    snapshot(windows[-1], {KEEPS: 1000, MODEL: 200}, at_error=True)
    fail(windows[-1])
    windows[-1].ended = True
    finding = diagnose(windows).findings[0]
    assert (finding.kind, finding.line) == ("out_of_memory", MODEL.line)
    assert finding.since_unix_ns == finding.until_unix_ns == end_unix_ns(windows[-1]) - MS
    assert finding.message.endswith(
        "1.00 GiB, and then ended; tensors made in track (train.py:31) held 62.5 GiB"
    )
    assert "alive: 62.5 GiB in 1000 tensors from track (train.py:31)" in " ".join(finding.evidence).replace(
        ",", ""
    )


def test_an_error_that_training_survives_is_told_unless_it_came_before_the_first_step():
    windows = stepping()
    fail(windows[2])
    assert found(windows, "out_of_memory").message.endswith("and went on")
    for window in windows[:2]:
        window.steps.ClearField("counted")
    assert not found(windows, "out_of_memory")


@pytest.mark.parametrize(
    ("gib", "words"),
    [
        ({"requested": 200}, "could never fit"),
        ({"allocated": 20, "reserved": 21}, "other processes"),
        ({"allocated": 50}, "expandable_segments"),
        ({}, "smaller batch"),
    ],
)
def test_the_advice_follows_from_the_allocators_figures(gib, words):
    windows = stepping()
    fail(windows[-1], **gib)
    assert words in found(windows, "out_of_memory").advice
