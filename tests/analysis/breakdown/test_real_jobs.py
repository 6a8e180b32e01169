"""Real jobs, whose lines are known to do one thing each. Shares depend on the machine's load, so few are checked."""

import os
import re
import subprocess
from collections import Counter

import pytest

from opprofd.analysis.loading import load
from opprofd.client import Client, Collector, make_settings
from opprofd.protos.v1.service_pb2 import PART_BREAKDOWN
from tests.support.cli import Served
from tests.support.jobs import JOBS
from tests.support.needs import need_module

FIXTURE = JOBS.parent / "fixtures" / "format1.opprof"
SCRIPT = "known_times.py"
LINES = {
    match[1]: number
    for number, text in enumerate((JOBS / SCRIPT).read_text().splitlines(), 1)
    if (match := re.search(r"  # (\w+)$", text))
}
LONGEST_S = 100


@pytest.fixture(scope="module")
def client():
    with Served("--allow-trace") as served, Client(served.address) as connected:
        yield connected


def watch(client, pid, is_enough, parts=(), **settings):
    """The rows, as soon as there are enough of them."""
    attachment = client.attach(pid, make_settings(duration=LONGEST_S, rate=100, **settings))
    collector = Collector()
    for message in client.stream(attachment.id, parts):
        collector.add(message)
        if is_enough(rows := collector.report().breakdown):
            break
    else:
        pytest.fail(f"too little was seen: {rows}")
    client.detach(attachment.id)
    for own in {row.pid for row in rows}:
        assert sum(row.share for row in rows if row.pid == own) == pytest.approx(1)
    return rows


def at(rows, comment):
    return [row for row in rows if row.frame and row.frame.line == LINES[comment]]


def seen(*comments, ms=300):
    return lambda rows: all(sum(row.wall_ms for row in at(rows, comment)) >= ms for comment in comments)


def mostly(rows, *fields):
    """What more than half of the rows' time has in these fields, or None."""
    times = Counter()
    for row in rows:
        times[tuple(getattr(row, field) for field in fields)] += row.wall_ms
    return next((values for values, ms in times.items() if ms > times.total() / 2), None)


@pytest.mark.parametrize("parts", [(), (PART_BREAKDOWN,)], ids=["derived here", "derived by the daemon"])
def test_it_says_what_a_sleeping_thread_waits_for(client, start_job, parts):
    job = start_job(SCRIPT, "waits")
    expected = {
        "pipe": ("io", "pipe"),
        "socket": ("io", "socket"),
        "lock": ("lock", "lock"),
        "sleep": ("sleep", None),
        "child": ("lock", "child"),
    }
    rows = watch(client, job.pid, seen(*expected), parts)
    job.finish()
    assert {name: mostly(at(rows, name), "activity", "waits_for") for name in expected} == expected


def test_a_wait_for_the_disk_is_for_a_file(client, start_job, tmp_path):
    if "tmpfs" in subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True):
        pytest.skip("needs a temporary folder on a disk")
    job = start_job(SCRIPT, "saving", tmp_path / "data")
    rows = watch(client, job.pid, lambda rows: any(row.waits_for for row in at(rows, "file")))
    job.finish()
    assert mostly([row for row in at(rows, "file") if row.waits_for], "activity", "waits_for") == (
        "io",
        "file",
    )


def test_running_time_is_told_apart_and_a_busy_neighbour_blames_no_line(client, start_job):
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    job, neighbour = (start_job(SCRIPT, "work", launcher=one_core) for _ in range(2))
    rows = watch(client, job.pid, seen("gc", "python"))
    neighbour.finish()
    job.finish()
    assert mostly(at(rows, "gc"), "activity") == ("gc",)
    assert mostly(at(rows, "python"), "activity") == ("python",)
    assert sum(row.share for row in rows if row.activity == "core" and not row.frame) > 0.4


def test_a_trainer_with_a_worker_and_an_evaluation(client, start_job):
    job = start_job(SCRIPT, "training")
    each_line = seen("data", "worker", "forward", "backward", "evaluation", ms=200)
    rows = watch(client, job.pid, lambda rows: each_line(rows) and any(r.phase == "evaluation" for r in rows))
    job.finish()
    assert mostly(at(rows, "data"), "role", "activity", "waits_for") == ("trainer", "data", "worker")
    assert mostly(at(rows, "worker"), "role", "activity", "phase") == ("worker", "sleep", "data")
    assert mostly(at(rows, "forward"), "operator", "phase") == ("aten::addmm", "forward")
    assert mostly(at(rows, "backward"), "operator", "phase") == ("aten::mm", "backward")
    assert mostly(at(rows, "evaluation"), "operator", "phase") == ("aten::addmm", "evaluation")


def test_a_wait_for_gloo_inside_the_backward_pass_is_communication(client, start_job, tmp_path):
    def rank(number):
        environment = {"RANK": str(number), "GLOO_SOCKET_IFNAME": "lo"}
        return start_job(SCRIPT, "ranks", tmp_path / "store", env=environment, ready=0)

    early, _ = rank(0), rank(1)
    early.wait_for("ready")
    rows = watch(client, early.pid, seen("ddp", ms=1000))
    assert mostly(at(rows, "ddp"), "activity", "phase") == ("collective", "communication")


def test_tracing_names_modules_and_its_stall_is_ours(client, start_job):
    job = start_job(SCRIPT, "training")

    def is_enough(rows):
        return any(row.activity == "profiler" for row in rows) and any(r.module for r in at(rows, "forward"))

    rows = watch(client, job.pid, is_enough, trace=True, trace_every=1, max_overhead="50%")
    job.finish()
    assert {(row.phase, row.frame) for row in rows if row.activity == "profiler"} == {("other", None)}
    assert "Sequential.* (Linear)" in {row.module for row in at(rows, "forward")}


@pytest.mark.matrix
def test_jax_compiles_in_a_phase_of_its_own(client, start_job):
    need_module("jax")
    job = start_job(SCRIPT, "recompiling", env={"JAX_PLATFORMS": "cpu"})
    rows = watch(client, job.pid, seen("compile", ms=1000))
    job.finish()
    assert mostly(at(rows, "compile"), "activity", "phase") == ("compile", "compile")


@pytest.mark.matrix
def test_the_threads_of_xla_stand_in_for_their_caller(client, start_job):
    need_module("jax")
    job = start_job(SCRIPT, "handing_over", env={"JAX_PLATFORMS": "cpu"})
    rows = watch(client, job.pid, seen("xla", ms=1000))
    job.finish()
    assert mostly(at(rows, "xla"), "activity") == ("operator",)


def test_format_1_has_the_kernels_totals_and_lines_but_no_operators():
    report = load([FIXTURE]).report
    rows, (thread, *_) = report.breakdown, report.threads
    assert sum(row.share for row in rows) == pytest.approx(1)
    assert sum(row.wall_ms for row in rows if row.state == "running") == pytest.approx(thread.cpu_ms)
    assert sum(row.wall_ms for row in rows if row.activity == "core") == pytest.approx(thread.run_queue_ms)
    largest = next(row for row in rows if row.frame)
    assert (largest.phase, largest.activity, largest.frame.line) == ("backward", "operator", 32)
    assert largest.estimated and not any(row.operator for row in rows)
    assert any(row.activity == "profiler" for row in rows)
