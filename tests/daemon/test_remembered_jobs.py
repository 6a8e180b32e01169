"""The jobs that a daemon lists from its history."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from opprofd.analysis.loading import load
from opprofd.analysis.recording import NodeHistory, Recording
from opprofd.analysis.steps.counts import step_count
from opprofd.analysis.window import end_unix_ns
from opprofd.analysis.window.merge import merge
from opprofd.common.errors import OpprofdError
from opprofd.common.units import SECOND
from opprofd.daemon.access.caller import AccessRole, Caller, operator
from opprofd.daemon.node.jobs import Jobs
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.verdict_pb2 import OUTCOME_CANNOT_TELL, OUTCOME_FINDING, OUTCOME_HUNG, Verdict
from tests.diagnosis import stored
from tests.support.made_history import of_job, store
from tests.support.made_windows import INTERVAL_NS, START_NS, record, sampled

YEARS_NS = 10**18
RELEASE_STATE = Path(__file__).parents[1] / "promises" / "stored" / "state"


def listed(state_dir, caller=None, max_age_ns=YEARS_NS, **options):
    with closing(NodeHistory(state_dir, 2**40, max_age_ns, **options)) as history:
        return Jobs("n1", history.attachments).listed([], "", caller or operator("test"))


def run(job, numbers, step_ms=100, **identity):
    return [of_job(sampled(n, step_ms, **identity), job) for n in numbers]


def test_an_ended_job_has_its_user_ranks_span_latest_step_time_and_last_verdict(tmp_path):
    for numbers, step_ms, headline in (range(1, 11), 100, "earlier"), (range(11, 21), 250, "last"):
        windows = [w for rank in (2, 3) for w in run("7", numbers, step_ms, pid=rank, rank=rank)]
        store(tmp_path, windows, Verdict(outcome=OUTCOME_FINDING, headline=headline))
    [job] = listed(tmp_path)
    assert (job.job.id, job.job.user, job.ranks, job.attachment_ids) == ("7", "alice", [2, 3], ["a1"])
    assert (job.start_unix_ns, job.end_unix_ns) == (START_NS, START_NS + 20 * INTERVAL_NS)
    assert (job.step_ms, job.verdict.headline) == (pytest.approx(250, rel=0.02), "last")


def test_the_step_time_of_a_real_job_is_that_of_its_report(tmp_path):
    windows = stored.read("transformer")
    steps = load([record(tmp_path / "end.opprof", [w for w in windows if step_count(w)][-4:])]).report.steps
    [job] = listed(store(tmp_path, windows))
    assert (job.step_ms, job.step_unit) == (steps.mean_ms, steps.unit)


def test_a_job_that_stopped_stepping_keeps_its_step_time_with_or_without_a_daemons_notes(tmp_path):
    windows = run("7", range(1, 2), 0) + run("7", range(2, 30), 250) + run("7", range(30, 90), 0)
    with closing(NodeHistory(tmp_path / "bare", 2**40, YEARS_NS)) as history:
        history.add(windows)
    for state in tmp_path / "bare", store(tmp_path / "noted", windows):
        assert [job.step_ms for job in listed(state)] == [pytest.approx(250, rel=0.02)]


def test_the_verdict_is_the_worst_of_its_last_attachments(tmp_path):
    store(tmp_path, run("7", range(1, 5), attachment="first step"), Verdict(outcome=OUTCOME_HUNG))
    store(tmp_path, run("7", range(10, 15), attachment="rank 0"), Verdict(outcome=OUTCOME_FINDING))
    store(tmp_path, run("7", range(10, 16), attachment="rank 1"), Verdict(outcome=OUTCOME_CANNOT_TELL))
    [job] = listed(tmp_path)
    assert job.verdict.outcome == OUTCOME_FINDING and len(job.attachment_ids) == 3


def test_an_attachment_that_learned_its_job_late_is_listed_once(tmp_path):
    store(store(tmp_path, run("a1", range(1, 3))), run("7", range(3, 5)))
    assert [(job.job.id, job.start_unix_ns) for job in listed(tmp_path)] == [("7", START_NS)]
    assert load([tmp_path], job="7").report.duration_ms == 8000


def test_a_job_is_listed_for_as_long_as_its_history_is_kept(tmp_path):
    store(
        store(tmp_path, run("old", range(1, 5), attachment="x") + run("long", range(1, 11))),
        run("long", range(11, 21)),
    )

    def starts(**options):
        return {
            job.job.id: (job.start_unix_ns - START_NS) // INTERVAL_NS for job in listed(tmp_path, **options)
        }

    assert starts() == {"old": 0, "long": 0}
    assert starts(max_age_ns=30 * SECOND, clock=lambda: START_NS + 40 * SECOND) == {"long": 5}
    min((tmp_path / "history").iterdir()).unlink()
    assert starts() == {"long": 10}


def test_listing_reads_no_window_and_follows_the_file_that_is_being_written(tmp_path, monkeypatch):
    store(tmp_path, run("1", range(1, 5)))
    monkeypatch.delattr(Recording, "peek")
    with closing(NodeHistory(tmp_path, 2**40, YEARS_NS)) as history:
        jobs = Jobs("n1", history.attachments)
        for number in (2, 3):
            windows = run(str(number), [number], attachment=f"a{number}")
            message = StreamWindowsResponse(attachment_id=f"a{number}", windows=windows, end_reason="ended")
            history.add(windows, jobs.observe(message))
            assert len(jobs.listed([], "", operator("test"))) == number


def test_the_releases_history_lists_its_job_as_far_as_its_windows_tell(tmp_path):
    state = shutil.copytree(RELEASE_STATE, tmp_path / "state")
    windows = [window for _, window in load([state]).windows()]
    [job] = listed(state)
    assert (job.job.id, job.job.user, job.ranks) == ("4711", windows[0].process.labels["user"], [0, 1])
    assert (job.start_unix_ns, job.end_unix_ns) == (
        min(w.start_unix_ns for w in windows),
        end_unix_ns(windows[-1]),
    )
    assert job.step_ms > 0 and not job.HasField("verdict")


def test_the_releases_other_attachments_are_a_job_each_and_one_of_two_users_is_nobodys(tmp_path):
    windows = [sampled(1, pid=pid, attachment=name) for pid, name in enumerate(("own", "mixed", "mixed"), 1)]
    for window, uid in zip(windows, (61001, 61002, 61001), strict=True):
        window.process.labels["user"] = str(uid)
    with closing(NodeHistory(tmp_path, 2**40, YEARS_NS)) as history:
        history.add(windows)
    assert {job.job.id for job in listed(tmp_path)} == {"own", "mixed"}
    assert [job.job.id for job in listed(tmp_path, Caller(AccessRole.READ, "user", 61001))] == ["own"]
    assert len(load([tmp_path], job="mixed").totals) == 2


def test_a_file_with_impossible_numbers_spoils_no_other_job(tmp_path):
    windows = run("bad", range(1, 4), attachment="x")
    for window in windows:
        window.steps.counted.total_ns = 2**62
    with closing(NodeHistory(tmp_path, 2**40, YEARS_NS)) as history:
        history.add(windows)
    assert [job.job.id for job in listed(store(tmp_path, run("good", range(1, 4))))] == ["good"]
    with pytest.raises(OpprofdError, match="damaged"):
        load([tmp_path], job="bad")


def test_a_history_in_many_files_has_single_windows_only_at_its_end(tmp_path):
    windows = run("1", range(1, 801))
    for start in range(0, 800, 160):
        store(tmp_path / "state", windows[start : start + 160])
    history = load([tmp_path / "state"]).history
    assert sum(not window.spans for window in history) < 160 and len(history) < 250
    assert merge(history)[0].duration_ns == 800 * INTERVAL_NS and history[-150:] == windows[-150:]
