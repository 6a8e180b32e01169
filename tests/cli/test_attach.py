import os
import signal
import subprocess

import psutil
import pytest

from tests.support.cli import OPPROFD, opprofd, opprofd_json, source
from tests.support.jobs import PATIENCE_S
from tests.support.running import Running

INTERFACE_KEYS = {
    *("schema", "start", "duration_ms", "processes", "sources", "phases", "stacks", "operators"),
    *("calls", "kernels", "gpu_time", "gpus", "steps", "findings"),
}


def test_an_unprepared_torch_job_shows_its_operators_lines_and_phases(start_job, tmp_path):
    job = start_job("torch_mlp.py", 2)
    report = opprofd_json("attach", job.pid, "-d", "4", "-o", tmp_path / "run.opprof")
    assert job.finish().endswith("done\n")

    assert report.keys() >= INTERFACE_KEYS
    assert sorted(process["role"] for process in report["processes"]) == ["trainer", "worker", "worker"]
    assert report["duration_ms"] >= 4000
    sampled = {row["name"]: row["sampled"] for row in report["operators"]}
    assert sampled["aten::mm"]["share"] + sampled["aten::addmm"]["share"] > 0.3
    assert sum(row["share"] for row in sampled.values()) == pytest.approx(1)
    assert {"forward", "backward"} <= {phase["name"] for phase in report["phases"]}
    assert any(row["frame"]["function"].endswith("forward") for row in report["lines"])
    assert not any("site-packages" in row["frame"]["file"] for row in report["lines"])
    assert report["calls"] == [] and report["gpu_time"] is None
    assert opprofd_json("report", tmp_path / "run.opprof") == report


def test_without_a_terminal_it_prints_plain_text_and_says_where_it_saved(start_job):
    job = start_job("numpy_loop.py")
    result = opprofd("attach", job.pid, "-d", "2")
    job.finish()
    assert "\x1b" not in result.stdout
    assert all(words in result.stdout for words in ("OPERATOR", "matmul", "WHERE ", "multiply"))
    assert os.path.isfile(result.stderr.split("saved ")[1].strip())


def test_it_ends_when_the_reader_of_its_pipe_has_gone(start_job):
    job = start_job("numpy_loop.py")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*OPPROFD, "attach", str(job.pid)], stdin=subprocess.DEVNULL, **pipes) as attach:
        assert attach.stdout.readline().startswith(b"opprofd")
        attach.stdout.close()
        attach.wait(PATIENCE_S)
        assert b"Traceback" not in attach.stderr.read()
    job.finish()


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "the job's exit", "the job's death"])
def test_every_ending_gives_the_summary_of_all_that_was_seen(start_job, ending):
    job = start_job("numpy_loop.py")
    with Running("attach", job.pid, "--jsonl", "--json") as attach:
        attach.wait_for_reports(1)
        helpers = psutil.Process(attach.pid).children(recursive=True)
        if ending.startswith("SIG"):
            os.killpg(attach.pid, getattr(signal, ending))
        else:
            job.finish() if "exit" in ending else job.kill()
        attach.finish()
        *intervals, summary = attach.reports()
    if ending.startswith("SIG"):
        job.finish()
    assert len(intervals) >= 2
    assert summary["duration_ms"] == pytest.approx(sum(interval["duration_ms"] for interval in intervals))
    assert source(summary, "python")["samples"] == sum(
        source(each, "python")["samples"] for each in intervals
    )
    assert not psutil.wait_procs(helpers, timeout=30)[1]


def test_the_daemons_death_still_gives_the_summary(start_job):
    job = start_job("numpy_loop.py")
    with Running("attach", job.pid, "--jsonl", "--json") as attach:
        attach.wait_for_reports(1)
        psutil.Process(attach.pid).children()[0].kill()
        attach.finish(code=1)
        assert "the daemon died" in attach.stderr
        assert attach.reports()[-1]["duration_ms"] > 0
    job.finish()


def test_a_duty_cycle_covers_only_the_time_sampled(start_job):
    job = start_job("numpy_loop.py")
    with Running("attach", job.pid, "--every", "1h", "--for", "1s", "--jsonl", "--json") as attach:
        (interval,) = attach.wait_for_reports(1)[:1]
        attach.wait_until(lambda: sum(each["duration_ms"] for each in attach.reports()) >= 1000, "the pause")
        daemon = psutil.Process(attach.pid).children()[0]
        attach.wait_until(lambda: "py-spy" not in names_of(daemon.children()), "py-spy to go")
        seen = sum(each["duration_ms"] for each in attach.reports())
        attach.finish(signal_number=signal.SIGINT)
        assert attach.reports()[-1]["duration_ms"] == pytest.approx(seen)
    assert source(interval, "python")["samples"] > 0
    job.finish()


def names_of(processes):
    return [process.as_dict(["name"])["name"] for process in processes if process.is_running()]


def test_with_1000_threads_the_rate_drops_and_the_report_says_so(start_job):
    job = start_job("crowd.py", 1000)
    with Running("attach", job.pid, "--jsonl", "--json", "--top", "3") as attach:
        attach.wait_until(lambda: "to fit the CPU budget" in attach.stdout, "a lower rate")
        attach.finish(signal_number=signal.SIGINT)
        python = source(attach.reports()[-1], "python")
    assert python["state"] == "degraded"
    assert job.finish().endswith("done\n")


def test_an_explicit_rate_wins_over_the_budget(start_job):
    job = start_job("crowd.py", 500)
    report = opprofd_json("attach", job.pid, "--rate", "40", "-d", "3", "--top", "1")
    job.finish()
    assert "budget" not in (source(report, "python")["reason"] or "")
    assert len(report["stacks"]) == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-d", "soon"], "not a duration"),
        (["--rate", "0"], "--rate is out of range"),
        (["--every", "5m"], "go together"),
        (["--rank", "a"], "list of ranks"),
        (["--trace-steps", "3"], "add --trace"),
        (["--background"], "needs a daemon"),
        (["-o", "/nonexistent/run.opprof"], "cannot write"),
        (["-o", __file__], "already exists"),
    ],
)
def test_bad_flags_are_refused_with_a_remedy(start_job, flags, words):
    job = start_job("crowd.py", 0)
    result = opprofd("attach", job.pid, *flags, code=2)
    assert words in result.stderr and "->" in result.stderr
    job.finish()
