"""Traced windows of real Paddle and JAX jobs."""

import re

import pytest

from opprofd.common.units import SECOND
from tests.support.needs import need_module
from tests.support.tracing import Tracing, calls_of, line_of, said

pytestmark = pytest.mark.matrix

PADDLE = "traced_paddle.py"


def trace_paddle(start_job, mode, **settings):
    need_module("paddle")
    job = start_job(PADDLE, mode)
    with Tracing(job.pid, **settings) as tracing:
        window = tracing.until_captures()
    job.finish()
    assert said(job, "identical") == [True]
    return window, said(job, "calls")[0]


def plain(name):
    """Paddle's several spellings of one operator, reduced to one."""
    return re.sub(r"pd_op\.|Global_| dygraph|node|_", "", name, flags=re.IGNORECASE).lower()


def assert_same_calls(window, theirs):
    ours = {plain(row.name): row.cpu.count for row in window.traced.operators}
    assert ours == {plain(name): window.traced.steps * count for name, count in theirs.items()}


def sites(window, operator):
    return {(call.phase, str(shapes), line) for call, shapes, line in calls_of(window, operator)}


def test_paddle_dynamic(start_job):
    window, theirs = trace_paddle(start_job, "with_helper", steps=2, memory=True)
    assert_same_calls(window, theirs)
    assert theirs["cos dygraph"] == 1  # on a thread that had ended when the window did
    products = {
        ("[[8, 16], [16, 32]]", line_of(PADDLE, "self.hidden(batch)")),
        ("[[8, 32], [32, 24]]", line_of(PADDLE, "hidden @ self.mix")),
    }
    assert sites(window, "matmul") == {("forward", *product) for product in products}
    assert sites(window, "matmul_grad") == {("backward", *product) for product in products}
    ((add, shapes, _),) = calls_of(window, "add")
    assert (shapes, add.dtypes, add.module) == (
        [[8, 32], [32]],
        '["float32","float32"]',
        "Net.hidden (Linear)",
    )
    assert [(row.name, row.cpu.count) for row in window.traced.ranges] == [("my range", 2)]
    assert "matmul" in {row.operator for row in window.traced.allocations}


def test_paddle_static(start_job):
    window, theirs = trace_paddle(start_job, "static")
    assert_same_calls(window, theirs)
    products = {
        ("[[8, 16], [16, 32]]", line_of(PADDLE, "first = ")),
        ("[[8, 32], [32, 24]]", line_of(PADDLE, "second = ")),
    }
    assert sites(window, "matmul") == {("forward", *product) for product in products}
    assert sites(window, "matmul_grad") == {("backward", *product) for product in products}


def test_paddle_to_static(start_job):
    window, theirs = trace_paddle(start_job, "to_static")
    assert_same_calls(window, theirs)


def test_paddle_inference_is_timed(start_job):
    window, _ = trace_paddle(start_job, "inference")
    assert window.traced.steps == 0
    assert ("forward", "[[8, 24]]", line_of(PADDLE, "paddle.tanh(mixed)")) in sites(window, "tanh")


def test_paddles_own_profiler_gets_the_slot(start_job):
    need_module("paddle")
    job = start_job(PADDLE, "dynamic")
    job.tell("profile")
    with Tracing(job.pid, every_ns=SECOND) as tracing:
        tracing.until_reason("the job's own profiler started")
        tracing.until_captures(2)
    job.finish()
    during, alone = said(job, "calls")
    assert during == alone


def test_jax_that_is_imported_after_we_came(start_job):
    need_module("jax")
    job = start_job("traced_jax.py")
    with Tracing(job.pid, every_ns=1) as tracing:
        tracing.until_asked()
        job.tell("import")
        tracing.until(lambda: any(row.name == "my range" for row in tracing.total.traced.ranges), "a window")
        tracing.until(
            lambda: any(call.module == "jit_update" for call in tracing.total.traced.calls), "a step"
        )
        for number in range(1, 4):  # windows follow each other closely, so these fall into some
            tracing.until_open(len(tracing.captures) + 1)
            job.tell("profile")
            job.wait_for("profiled", number)
    job.finish()
    traced = tracing.total.traced
    assert any("dot" in row.name for row in traced.operators)
    assert list((job.folder / "own").glob("**/*.xplane.pb"))
