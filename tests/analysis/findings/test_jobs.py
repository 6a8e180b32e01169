"""Several jobs in view, and a job of which only some ranks are."""

import pytest

from opprofd.analysis.findings import diagnose
from opprofd.analysis.report import build_report
from opprofd.analysis.window import in_end_order
from opprofd.analysis.window.merge import merge
from opprofd.analysis.window.running_totals import RunningTotals
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from opprofd.protos.v1.verdict_pb2 import OUTCOME_HUNG, OUTCOME_NO_BOTTLENECK
from tests.diagnosis import stored
from tests.support.cli import opprofd
from tests.support.made_windows import record, sampled
from tests.support.scripted_loops import backward, collective, forward, healthy, sample, steps


def as_job(windows, name, user="alice"):
    for window in windows:
        window.host = window.attachment_id = f"{user}-{name}"
        window.process.job.id, window.process.job.user = name, user
    return windows


def test_each_job_has_the_verdict_that_it_would_have_alone():
    cases = [("healthy", "1", "alice"), ("one_never_arrives", "2", "alice"), ("slow_shard", "2", "bob")]
    jobs = [as_job(list(stored.read(case)), name, user) for case, name, user in cases]
    windows = in_end_order(window for job in jobs for window in job)
    verdict = diagnose(windows)
    report = build_report(merge(windows), windows, verdict)
    alone = [build_report(merge(job), job, diagnose(job)) for job in jobs]
    assert report.jobs == [each.jobs[0] for each in alone]
    assert verdict.outcome == OUTCOME_HUNG and verdict.headline == f"job alice/2: {alone[1].verdict.headline}"
    assert [(row.job, row.kind) for row in report.findings] == [("alice/2", "hang"), ("bob/2", "straggler")]
    assert (report.steps, report.limit, report.timeline) == (None, None, [])


def test_the_stacks_of_a_hang_stand_under_their_own_job(tmp_path):
    hung, well = (
        as_job(list(stored.read("one_never_arrives")), "1"),
        as_job(list(stored.read("healthy")), "2"),
    )
    dump = hung[-1].dump_series.add(host=hung[-1].host, unix_ns=hung[-1].start_unix_ns)
    dump.processes.add(process=hung[-1].process, error="unread")
    path = record(tmp_path / "both.opprof", in_end_order(hung + well))
    for command, code in ("report", 0), ("diagnose", 4):
        first, second = opprofd(command, path, code=code).stdout.split(" job 2 ")
        assert "HUNG" in first and "--on-hang at" in first
        assert "OK" in second and "--on-hang at" not in second


def test_workers_that_ended_long_ago_stay_with_their_job():
    totals = RunningTotals(ended_workers=0)
    for name, pid in ("1", 100), ("2", 200):
        for window in as_job([sampled(1, pid=pid), sampled(1, pid=pid + 1, role=ROLE_WORKER)], name):
            window.host, window.last = "n1", True
            totals.add(window)
    report = build_report(totals.windows())
    assert sorted(row.job for row in report.processes if row.role == "worker") == ["1", "2"]


def one_of_two(script, **options):
    windows = sample(script, 30, rank=0, **options)
    for window in windows:
        window.process.world_size = 2
    return windows


@pytest.mark.parametrize(
    "windows",
    [
        one_of_two([*healthy(16), collective(84)]),
        one_of_two([*steps(healthy(100), 9), *steps([*healthy(16), collective(84)], 21)]),
        one_of_two([forward(8), backward(8), backward(84, operator=None)], without=["native"]),
        one_of_two([forward(8), backward(8), backward(84, operator=None)], without=["stacks", "native"]),
    ],
    ids=["in a collective", "of late", "in the backward pass", "with only phases"],
)
def test_a_rank_that_mostly_waits_for_an_unseen_one_is_not_healthy(windows):
    verdict = diagnose(windows)
    assert verdict.outcome != OUTCOME_NO_BOTTLENECK
    assert "waiting for other ranks" in verdict.headline
    assert verdict.headline.endswith("only 1 of 2 ranks is observed")


def test_a_healthy_rank_says_that_it_speaks_only_for_itself():
    verdict = diagnose(one_of_two(healthy(100)))
    assert verdict.outcome == OUTCOME_NO_BOTTLENECK and verdict.headline.endswith("1 of 2 ranks is observed")
    assert "observed" not in diagnose(stored.read("healthy")).headline
