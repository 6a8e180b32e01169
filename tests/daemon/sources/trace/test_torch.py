"""Traced windows of real PyTorch jobs."""

import collections
import json
import sys
from pathlib import Path

import pytest

from opprofd.analysis.report import build_report
from opprofd.analysis.traces import Kind
from opprofd.analysis.window.stacks import decode_stacks
from opprofd.common.units import MS, SECOND
from opprofd.daemon.sources.base import now_ns
from tests.support.needs import need_module
from tests.support.tracing import Tracing, calls_of, line_of, said

SCRIPT = "traced_torch.py"
SCHEDULES = json.loads((Path(__file__).parents[3] / "fixtures/paddle/schedules.json").read_text())


def test_a_window_equals_the_frameworks_own_and_changes_nothing(start_job):
    job = start_job(SCRIPT, "plain")
    with Tracing(job.pid, steps=4, memory=True) as tracing:
        window = tracing.until_captures()
    output = job.finish()
    traced = window.traced

    assert [line.split()[0] for line in output.splitlines()] == ["ready", "identical", "hooks", "calls"]
    assert said(job, "identical") == [True]
    assert said(job, "hooks") == [[0, False]]
    assert [reason.split()[-1] for reason in tracing.reasons] == [
        "mended"
    ]  # PyTorch does not escape the quote
    assert (traced.steps, window.steps.traced.count) == (4, 4)
    assert 0 < traced.stall_ns < traced.cost_ns

    ours = collections.Counter()
    for call in traced.calls:
        ours[f"{call.operator} {call.shapes or '[]'}"] += call.cpu.count
    (theirs,) = said(job, "calls")
    ranges = ("Optimizer.", 'a "quoted"')
    assert ours == {key: 4 * count for key, count in theirs.items() if not key.startswith(ranges)}

    # An operator that makes no Python call still has its own line, and so have its two gradients.
    mixing = line_of(SCRIPT, "hidden @ self.mix")
    products = {
        (call.phase, str(shapes)) for call, shapes, line in calls_of(window, "aten::mm") if line == mixing
    }
    assert products == {
        ("forward", "[[8, 32], [32, 24]]"),
        ("backward", "[[32, 8], [8, 24]]"),
        ("backward", "[[8, 24], [24, 32]]"),
    }
    assert {(call.module, line) for call, _, line in calls_of(window, "aten::addmm")} == {
        ("Net.hidden (Linear)", line_of(SCRIPT, "self.hidden(batch)")),
        ("Net.head (Linear)", line_of(SCRIPT, "self.head(mixed")),
    }
    names = {frame.function for stack in decode_stacks(window.stack_table) for frame in stack}
    assert ("Net.forward" if sys.version_info >= (3, 11) else "forward") in names  # as samples name it
    assert {call.phase for call, _, _ in calls_of(window, "aten::addcdiv_")} == {"optimizer"}
    assert [row.cpu.count for row in traced.ranges if "quoted" in row.name] == [4]
    assert (
        sum(row.allocated_bytes for row in traced.allocations if row.operator == "aten::tanh")
        == 4 * 8 * 24 * 4
    )

    events = tracing.events(tracing.captures[0])
    assert len(events) == tracing.captures[0].events
    assert events.of_kind(Kind.STEP).sum() == 4


def test_windows_by_request_and_by_time(start_job):
    job = start_job(SCRIPT, "slow_loader")

    with Tracing(job.pid, timer_only=True) as tracing:
        tracing.until_steps(10)
    steps = tracing.total.steps
    assert not tracing.total.HasField("traced") and not steps.traced.count
    assert steps.reader.min_ns >= 20 * MS and steps.reader.total_ns < steps.counted.total_ns
    assert 0 < steps.cost_ns < steps.counted.total_ns
    assert build_report([tracing.total]).cost.trace_share == steps.cost_ns / tracing.total.duration_ns

    with Tracing(job.pid, on_request=True) as tracing:
        tracing.until_steps()
        assert not tracing.captures
        at_ns = now_ns() + SECOND
        tracing.tracer.request(2, at_ns)
        assert tracing.until_captures().traced.steps == 2
        assert tracing.captures[0].start_unix_ns > at_ns - 10 * MS

    with Tracing(job.pid, steps=1, every_ns=SECOND) as tracing:
        tracing.until_captures(2)
        first, second = tracing.captures[:2]
        assert second.start_unix_ns - first.start_unix_ns > SECOND // 2
        tracing.pause()  # as a duty cycle does
        tracing.start()
        tracing.until_captures(len(tracing.captures) + 1)

    with Tracing(job.pid, steps=10_000) as tracing:
        tracing.until(lambda: tracing.total.steps.traced.count >= 2, "traced steps")
    (capture,) = tracing.captures
    assert capture.partial_reason == "profiling ended" and capture.steps >= 2
    job.finish()


def test_steps_between_windows_are_counted_exactly_and_compile_nothing_of_ours(start_job):
    job = start_job("counted_steps.py")
    job.finish(silent=False)
    steps_and_reads = {style: said(job, style)[0] for style in ("nested", "plain", "alternating", "compiled")}
    assert steps_and_reads == {
        "nested": [10, 0],
        "plain": [10, 10],
        "alternating": [10, 0],
        "compiled": [10, 10],
    }
    (converted,) = said(job, "converted")
    assert converted and not [file for file in converted if "/agent/" in file or "frozen opprofd" in file]


def test_a_job_is_traced_in_the_steps_that_a_schedule_names(start_job):
    job = start_job(SCRIPT, "numbered")
    cases = [case for case in SCHEDULES["paddle"]["cases"] if case["form"] == "make_scheduler"]
    cases = [case for case in cases if case["kwargs"]["repeat"] > 1 or case["kwargs"]["skip_first"] == 1]
    for number, case in enumerate(cases, 1):
        with Tracing(job.pid, schedule=case["kwargs"]) as tracing:
            tracing.until_asked()
            job.tell("go")
            job.wait_for("went", number)
        recorded = [
            sorted(json.loads(event.shapes)[0][0] - 2 for event in events if event.name == "aten::sigmoid")
            for events in map(tracing.events, tracing.captures)
        ]
        assert recorded == [trace["steps"] for trace in case["traces"]], case
        assert tracing.total.steps.traced.count == 24 - case["states"].count("C"), case
    job.finish()


def test_steps_are_found_in_every_style_of_loop(start_job):
    job = start_job(SCRIPT, "styles")
    # The number of forward passes in a step, or None where there are no steps.
    styles = [None, None, None, 1, 4, 2, 1, 4, 1]
    for number, passes in enumerate(styles, 1):
        job.wait_for("ready", number)
        style = job.stdout.splitlines()[-1]
        with Tracing(job.pid, steps=2) as tracing:
            traced = tracing.until_captures().traced
        calls = {row.name: row.cpu.count for row in traced.operators}
        if passes is None:
            assert traced.steps == 0 and calls["aten::sigmoid"] > 0, style
            assert any("timed" in reason for reason in tracing.reasons), style
        else:
            assert (traced.steps, calls["aten::sigmoid"], calls["aten::tanh"]) == (2, 2, 2 * passes), style
        job.tell("next")
    job.finish()


def test_a_compiled_model_and_optimizer_are_not_compiled_again(start_job):
    job = start_job(SCRIPT, "compiled")
    with Tracing(job.pid) as tracing:
        window = tracing.until_captures()
    job.finish()
    ((before, after),) = said(job, "compilations")
    assert before == after > 0
    assert window.traced.steps == 3 and not tracing.captures[0].partial_reason
    assert {row.name: row.cpu.count for row in window.traced.operators}["aten::tanh"] == 3


@pytest.mark.matrix
def test_hugging_faces_trainer(start_job):
    need_module("transformers")
    job = start_job("traced_trainer.py")
    with Tracing(job.pid, steps=2) as tracing:
        window = tracing.until_captures()
    job.finish()
    embeddings = {
        call.module: (call.cpu.count, shapes[0]) for call, shapes, _ in calls_of(window, "aten::embedding")
    }
    assert window.traced.steps == 2
    assert embeddings["GPT2LMHeadModel.transformer.wte (Embedding)"] == (4, [50, 16])


def test_ranks_are_traced_together_and_one_alone_times_nobody_out(start_job, tmp_path):
    jobs = [
        start_job(SCRIPT, "ranks", rank, tmp_path / "store", ready=0, env={"GLOO_SOCKET_IFNAME": "lo"})
        for rank in (0, 1)
    ]
    for job in jobs:
        job.wait_for("ready")
    with Tracing(*(job.pid for job in jobs), steps=20) as tracing:
        window = tracing.until_captures(2)
    first, second = sorted(tracing.captures[:2], key=lambda capture: capture.start_unix_ns)
    assert second.start_unix_ns < first.start_unix_ns + first.duration_ns
    assert "gloo:all_reduce" in {row.name for row in window.traced.collectives}

    with Tracing(jobs[1].pid) as tracing:
        assert tracing.until_captures().traced.stall_ns > 0
    jobs[0].tell("stop")
    for job in jobs:
        job.finish()
