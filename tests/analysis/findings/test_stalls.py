"""When a stall is a hang, and what it waits for, on scripted windows."""

import pytest

from opprofd.analysis.classify.labels import GPU_WAIT
from opprofd.analysis.findings import diagnose
from opprofd.analysis.window.merge import merge_all
from opprofd.common.units import SECOND
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from opprofd.protos.v1.verdict_pb2 import OUTCOME_CANNOT_TELL, OUTCOME_HUNG, OUTCOME_NO_BOTTLENECK
from opprofd.protos.v1.window_pb2 import Window
from tests.support.scripted_loops import (
    Piece,
    backward,
    forward,
    healthy,
    library,
    own,
    plain,
    sample,
    saving,
    seconds_of,
    steps,
    together,
    waiting_for_workers,
)

FOR_EVER = 10**9
TRAINING = steps(healthy(50), 3)


def loop(function="search", operator="(python)"):
    return [Piece(1, (own("main", 15), own(function, line)), operator) for line in (90, 91)]


def before_we_came(windows, passes_ever, silent=False):
    for index, window in enumerate(windows):
        window.sources.add(name="steps", method="watchpoint", state=SOURCE_STATE_OK)
        age_ns = (60 + 2 * index) * SECOND
        window.steps.no_steps_series.add(passes_ever=passes_ever, age_ns=age_ns, silence_ns=silent * age_ns)
    return windows


def blocked(piece, **blocker):
    windows = sample([piece], 8)
    for window in windows:
        window.blocker_series.add(**blocker)
    return windows


def assert_no_step_ended(windows, *words):
    verdict = diagnose(windows)
    assert verdict.outcome == OUTCOME_CANNOT_TELL and not verdict.findings
    assert all(word in verdict.headline for word in ("no step has ended for", *words)), verdict.headline


@pytest.mark.parametrize("operator", ["(python)", "aten::norm"])
@pytest.mark.parametrize("seen_stepping", [True, False])
def test_a_loop_in_a_step_that_never_ends_is_hung(operator, seen_stepping):
    spin = loop(operator=operator)
    verdict = diagnose(
        sample(TRAINING, 16, then=spin) if seen_stepping else before_we_came(sample(spin, 12), 500)
    )
    assert (verdict.outcome, verdict.findings[0].function) == (OUTCOME_HUNG, "search")


def test_a_hang_says_from_when_until_when():
    (hang,) = diagnose(sample(steps(healthy(50), 4), 16, then=loop())).findings
    assert seconds_of(hang) == pytest.approx((4, 16), abs=0.1)


@pytest.mark.parametrize("passes_ever", [0, 4])
def test_a_long_step_that_cannot_be_ruled_out_is_said_not_to_have_ended(passes_ever):
    assert_no_step_ended(before_we_came(sample(loop(), 12), passes_ever), "12.0 s", "search", "a long step")


def test_a_stall_must_outlast_the_steps_before_it():
    script = [*loop() * 4000, *healthy(50)] * 3
    assert diagnose(sample(script, 40, then=loop())).outcome != OUTCOME_HUNG
    assert diagnose(sample(script, 54, then=loop())).outcome == OUTCOME_HUNG


@pytest.mark.parametrize(
    "piece",
    [
        loop("validate"),
        loop("load_shards"),
        [forward(FOR_EVER, line=30)],
        [saving(FOR_EVER)],
        [
            Piece(
                FOR_EVER, (own("main", 11), library("torch/_dynamo/convert_frame.py", "_compile")), "(python)"
            )
        ],
    ],
    ids=["named validate", "named load", "evaluating", "saving", "compiling"],
)
def test_what_may_take_long_is_no_hang(piece):
    assert diagnose(sample(TRAINING, 28, then=piece)).outcome != OUTCOME_HUNG


@pytest.mark.parametrize("fills_memory", [False, True])
def test_a_worker_that_loops_is_hung_unless_it_is_loading(fills_memory):
    def job(seconds):
        rss = lambda at_s: 2**30 + fills_memory * 2**23 * at_s  # noqa: E731
        worker = sample(loop("draw"), seconds, pid=200, role=ROLE_WORKER, rss=rss)
        for window in worker:
            window.process.parent_pid = 100
            for row in window.python.stacks:
                row.training = False
        return together(sample(TRAINING, seconds, then=[waiting_for_workers(FOR_EVER)]), worker)

    assert_no_step_ended(job(16), "worker 200", "draw")
    assert (diagnose(job(40)).outcome == OUTCOME_HUNG) is not fills_memory


@pytest.mark.parametrize("silent", [True, False])
def test_a_wait_for_the_gpu_is_a_hang_only_if_no_loop_comes_round(silent):
    windows = before_we_came(sample([plain(FOR_EVER, GPU_WAIT)], 12), 500, silent)
    assert (diagnose(windows).outcome == OUTCOME_HUNG) is silent


def test_a_server_that_waits_for_requests_is_idle_and_a_trainer_that_does_is_hung():
    windows = blocked(plain(FOR_EVER)._replace(waits_for="socket"), kind="socket", action="accept")
    verdict = diagnose(windows)
    assert verdict.outcome == OUTCOME_CANNOT_TELL and "waiting for requests" in verdict.headline
    assert diagnose(before_we_came(windows, 500)).outcome == OUTCOME_HUNG


def test_a_full_pipe_is_told_with_its_reader():
    reader = {"pid": 7, "name": "tee"}
    piece = plain(FOR_EVER)._replace(waits_for="pipe")
    (finding,) = diagnose(
        blocked(piece, kind="pipe", action="write", name="stderr", holders=[reader])
    ).findings
    assert "full pipe (its stderr) that process 7 (tee) should read" in finding.message
    assert "timeout" not in finding.advice


@pytest.mark.parametrize("works", [True, False])
def test_a_wait_for_a_program_is_a_hang_only_if_that_rests(works):
    piece = Piece(FOR_EVER, (own("main", 15), library("subprocess.py", "wait")), waits_for="child")
    windows = blocked(piece, kind="child", child={"pid": 7, "name": "rsync"})
    for index, window in enumerate(windows):
        window.blocker_series[0].children_cpu_ns = works * index * SECOND
    verdict = diagnose(windows)
    assert (verdict.outcome == OUTCOME_HUNG) is not works and "(rsync)" in verdict.headline


@pytest.mark.parametrize("kind", ["file", "socket", "pipe"])
def test_a_wait_in_every_step_is_slow_and_not_stuck(kind):
    (finding,) = diagnose(sample([*healthy(100), plain(150)._replace(waits_for=kind)], 12)).findings
    assert (finding.kind, finding.function) == ("io", "extra") and f"a {kind}" in finding.message
    assert finding.step_ms == pytest.approx(150, rel=0.15)


def test_a_server_whose_wait_times_out_has_no_finding():
    windows = sample([plain(1000)._replace(waits_for="socket"), backward(1e-6)], 12)
    for window in windows:
        window.blocker_series.add(kind="socket", action="accept")
    verdict = diagnose(windows)
    assert not verdict.findings and "waiting for requests" in verdict.headline


GETS = Piece(FOR_EVER, (own("main", 10), library("queue.py", "get"), library("threading.py", "wait")))


@pytest.mark.parametrize(("wakeups", "function"), [(0, "produce"), (2, "main")], ids=["stuck", "heartbeat"])
def test_a_thread_is_blamed_only_if_it_is_stuck(wakeups, function):
    windows = sample([GETS], 8)
    for window, other in zip(windows, sample([plain(FOR_EVER, function="produce")], 8), strict=True):
        thread = Window(stack_table=other.stack_table, python={"stacks": other.python.stacks})
        thread.python.stacks[0].tid, thread.python.stacks[0].training = 101, False
        thread.host_figures.threads.add(tid=101, voluntary_switches=wakeups)
        both = merge_all([window, thread])
        for part in ("stack_table", "python", "host_figures"):
            getattr(window, part).CopyFrom(getattr(both, part))
    (finding,) = diagnose(windows).findings
    assert (finding.kind, finding.function) == ("hang", function)


def test_a_dead_worker_is_blamed_and_not_an_idle_one():
    idle = sample([GETS._replace(stack=(own("serve", 60), *GETS.stack[1:]))], 8, pid=200, role=ROLE_WORKER)
    for window in idle:
        window.process.parent_pid = 100
    trainer = blocked(GETS, kind="lock", zombies=[{"pid": 201, "name": "python"}])
    (finding,) = diagnose(together(trainer, idle)).findings
    assert finding.function == "main" and "process 201 (python) has died" in finding.message


def test_a_for_loop_gets_longer_to_end():
    def job(seconds):
        windows = before_we_came(sample(loop(), seconds), 500)
        windows[-1].steps.no_steps_series[0].in_for_loops = True
        return windows

    assert_no_step_ended(job(20), "search")
    assert diagnose(job(32)).outcome == OUTCOME_HUNG


def test_a_long_step_that_only_the_backward_passes_show_has_ended():
    def verdict(passes):
        windows = sample([forward(3000), backward(5000)], 14, counted=False)
        for window, count in zip(windows, passes, strict=True):
            window.ClearField("steps")
            window.steps.no_steps_series.add(passes_ever=count, age_ns=20 * SECOND)
        return diagnose(windows).headline

    assert "no step has ended for 14" in verdict([1] * 7)
    assert "no step has ended" not in verdict([1] * 4 + [2] * 3)


def test_a_slow_exit_after_the_script_leaves_the_verdict_on_its_steps():
    def verdict(ended):
        windows = sample(
            steps(healthy(100), 20), 32, then=[Piece(FOR_EVER, (library("atexit.py", "run"),), "(python)")]
        )
        for window in windows[11:]:  # an interpreter that shuts down has no stacks
            window.ClearField("python")
        windows[-1].last = windows[-1].ended = ended
        return diagnose(windows)

    assert verdict(ended=True).outcome == OUTCOME_NO_BOTTLENECK
    assert "no step has ended" in verdict(ended=False).headline
