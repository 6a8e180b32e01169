"""With no flag and no optimizer, the step is an iteration of the right loop. The jobs sleep, so several run at once."""

import os
import sys
import time

import pytest

from opprofd.common.units import SECOND
from opprofd.daemon.sources.cpython.layouts import LAYOUTS
from tests.support.cli import opprofd_json
from tests.support.needs import need_python, need_root
from tests.support.steps import logged, marked_line, watchpoints_of

pytestmark = pytest.mark.privileged
SCRIPT = "loop_shapes.py"


def check_shapes(start_job, count, pythons, shapes):
    jobs = {
        (python, shape): start_job(SCRIPT, shape, python=python) for python in pythons for shape in shapes
    }
    countings = {key: count(job.pid) for key, job in jobs.items()}
    for (python, shape), counting in countings.items():
        counting.wait_for(30)
        assert counting.units() == [marked_line(SCRIPT, shape)], (python, shape)
        counting.assert_agrees(lambda job=jobs[python, shape]: job.stdout)
    for job in jobs.values():
        job.finish()


def test_the_loop_is_found_and_each_iteration_counted(start_job, count):
    check_shapes(
        start_job, count, [sys.executable], ["plain", "skipping", "epochs", "tested", "layers", "forking"]
    )


def test_an_epochs_steps_are_counted_though_the_time_goes_to_waiting_after_them(start_job, count):
    check_shapes(start_job, count, [sys.executable], ["queued", "queued_inline", "whole_batches"])


@pytest.mark.matrix
@pytest.mark.parametrize("shape", ["skipping", "tested"])
def test_on_every_python(start_job, count, shape):
    check_shapes(start_job, count, [need_python(f"3.{minor}") for _, minor in LAYOUTS], [shape])


def test_a_loop_that_precedes_training_is_no_step(start_job, count):
    check_shapes(start_job, count, [sys.executable], ["prepared"])


def test_steps_of_2_ms_are_all_counted_in_a_short_series(start_job, count):
    job = start_job(SCRIPT, "plain", env={"STEP_S": "0.0018"})
    counting = count(job.pid)
    counting.wait_for(1200)
    counting.assert_agrees(lambda: job.stdout)
    runs = counting.runs()
    assert len(runs) < len(counting.windows) + 2 * sum(run.duration_ns for run in runs) / (SECOND / 20)


def test_when_one_loop_follows_another_each_has_its_own_row(start_job, count):
    job = start_job(SCRIPT, "two_phases")
    counting, units = count(job.pid), [marked_line(SCRIPT, name) for name in ("first phase", "two_phases")]
    counting.wait_for(10)
    job.tell("next")
    counting.wait_for(20, units[1])
    assert counting.units() == units
    counting.assert_agrees(lambda: job.stdout, unit=units[1])


def test_no_watchpoint_stays_on_the_memory_of_a_freed_function(start_job, count):
    job = start_job(SCRIPT, "first_of_each")
    counting = count(job.pid)
    counting.wait_for(10)
    job.tell("next0")
    counting.wait_for(20, "loop1.py:2")
    assert counting.units() == ["loop0.py:2", "loop1.py:2"]
    assert watchpoints_of(os.getpid()) == 1
    for unit in counting.units():
        counting.assert_agrees(lambda: job.stdout, unit=unit)


def test_the_last_steps_of_a_job_are_kept(start_job, count):
    job = start_job(SCRIPT, "plain")
    counting = count(job.pid)
    counting.wait_for(10)
    time.sleep(0.3)
    marks = logged(job.finish())
    assert not counting.cut(last=True).reason
    assert marks[-3] < counting.runs()[-1].end_unix_ns / SECOND < marks[-1]


def test_an_ordinary_user_counts_steps(start_job, count):
    need_root()
    # Both may read any file, as the checkout and its Python may be in root's home.
    launcher = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    launcher += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    job = start_job(SCRIPT, "plain", launcher=launcher)
    env = {**os.environ, "HOME": str(job.folder), "XDG_STATE_HOME": str(job.folder)}
    steps = opprofd_json("diagnose", job.pid, "-d", 3, launcher=launcher, code=None, env=env)["steps"]
    assert (steps["method"], steps["unit"]) == ("counted", marked_line(SCRIPT, "plain"))
