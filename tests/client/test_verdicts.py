"""A job's verdict from a few of its ranks is the one that all of them give."""

import contextlib

import pytest

from opprofd.analysis.findings import diagnose
from opprofd.analysis.findings.across_nodes import Trainer
from opprofd.analysis.findings.digests import RECENT_NS, recent
from opprofd.analysis.window import in_end_order
from opprofd.client import Client
from opprofd.client.verdicts import _culprit, judge_jobs
from opprofd.common.units import SECOND
from opprofd.daemon.attachment.digests import OVERDUE_NS
from opprofd.protos.v1.verdict_pb2 import OUTCOME_CANNOT_TELL, OUTCOME_HUNG, OUTCOME_NO_BOTTLENECK, Verdict
from opprofd.protos.v1.window_pb2 import Window
from tests.diagnosis import stored
from tests.diagnosis.cases import CASES
from tests.support.made_cluster import MadeAttachment, MadeDaemon, still_running

NODES, EACH, ODD = 3, 3, 7
OF_RANKS = [name for name, case in CASES.items() if case.torchrun and name != "fsdp_cured"]  # a slow one


def spread(name, odd=ODD):
    """Rank `odd` copies the recording's culprit, and all the others its other rank."""
    recorded, late = still_running(stored.read(name)), CASES[name].rank or 0
    ranks = [(rank, late if rank == odd else 1 - late) for rank in range(NODES * EACH)]
    return [
        MadeAttachment(recorded, f"n{node}", "4711", dict(ranks[node * EACH :][:EACH]), len(ranks))
        for node in range(NODES)
    ]


def judged(parts, offsets_ns=(0,) * NODES):
    with contextlib.ExitStack() as stack:
        clients = []
        for part, offset_ns in zip(parts, offsets_ns, strict=False):
            daemon = MadeDaemon(part.spec.host, [part], offset_ns)
            stack.callback(daemon.stop)
            clients.append(stack.enter_context(Client(daemon.address)))
        result = judge_jobs(clients + clients[:1])
    assert not result.errors
    (job,) = result.jobs.values()
    return job


@pytest.mark.parametrize("name", OF_RANKS)
def test_the_few_give_the_verdict_of_all(name):
    parts = spread(name)
    whole = diagnose(in_end_order(window for part in parts for window in part.windows))
    job = judged(parts)
    assert job.verdict.outcome == whole.outcome and (job.ranks_seen, job.world_size) == (9, 9)
    assert [one.kind for one in job.verdict.findings] == [one.kind for one in whole.findings]
    for first in whole.findings[:1]:
        assert job.verdict.findings[0].share == pytest.approx(first.share, abs=0.01)
        assert (job.verdict.findings[0].rank == ODD) == (first.rank == ODD)
    assert "observed" not in str(job.verdict)


@pytest.mark.parametrize("odd", [0, 4, 8])
@pytest.mark.parametrize(("name", "kind"), [("slow_shard", "straggler"), ("one_never_arrives", "hang")])
def test_the_culprit_is_found_on_any_node_whatever_its_clock(name, kind, odd):
    parts, offsets_ns = spread(name, odd), (0, 3600 * SECOND, -90 * SECOND)
    for part, offset_ns in zip(parts, offsets_ns, strict=True):
        part.shift(offset_ns)
    job = judged(parts, offsets_ns)
    assert (job.verdict.findings[0].kind, job.culprit.rank, job.culprit.host) == (
        kind,
        odd,
        f"n{odd // EACH}",
    )
    assert (job.step_ms is None) == (kind == "hang")


@pytest.mark.parametrize("kind", ["communication", "data_loading"])
def test_a_fault_of_all_ranks_has_no_culprit(kind):
    name, model = {"communication": ("large_messages", 0), "data_loading": ("slow_worker_on_one_rank", 1)}[
        kind
    ]
    recorded = still_running(stored.read(name))
    job = judged([MadeAttachment(recorded, f"n{rank}", "4711", {rank: model}, 2) for rank in (0, 1)])
    assert (job.verdict.findings[0].kind, job.culprit) == (kind, None)


@pytest.mark.parametrize(("name", "rank"), [("slow_shard", ODD), ("uneven_batches_cured", None)])
def test_a_slowdown_has_a_culprit_only_if_the_others_wait_for_it(name, rank):
    trainers = [Trainer(part.spec.host, one) for part in spread(name) for one in part.digest().ranks]
    (blamed,) = (one for one in trainers if one.rank == ODD)
    verdict = Verdict(findings=[{"kind": "slowdown", "host": blamed.host, "pid": blamed.digest.process.pid}])
    culprit = _culprit(verdict, trainers, sees_all=True)
    assert (culprit and culprit.rank) == rank


def test_ranks_that_wait_for_a_missing_node_are_not_blamed():
    job = judged(spread("one_never_arrives")[:2])
    assert (job.verdict.outcome, job.culprit, job.ranks_seen) == (OUTCOME_HUNG, None, 6)
    assert "ranks 6-8" in job.verdict.headline


def test_a_healthy_job_is_not_called_so_while_a_node_is_missing_or_silent():
    parts = spread("uneven_batches_cured")
    assert judged(parts).verdict.outcome == OUTCOME_NO_BOTTLENECK
    assert judged(parts[:2]).verdict.outcome == OUTCOME_CANNOT_TELL
    for silent, part in enumerate(parts, 1):
        part.now_unix_ns += OVERDUE_NS + SECOND
        job = judged(parts)
        assert (job.verdict.outcome, job.ranks_seen) == (OUTCOME_CANNOT_TELL, EACH * (NODES - silent))


def test_a_leak_that_only_the_whole_run_shows_is_kept():
    parts = spread("uneven_batches_cured")
    parts[1].verdict.findings.add(kind="memory_growth", host="n1", pid=500, rank=4, message="it leaks")
    parts[2].verdict.findings.add(kind="slowdown", host="n2", pid=800, rank=7, message="that is over")
    job = judged(parts)
    assert (job.verdict.headline, len(job.verdict.findings), job.culprit.rank) == ("it leaks", 1, 4)


@pytest.mark.parametrize(("step_s", "stalled_s", "reach_s"), [(2, 0, 60), (100, 0, 302), (2, 1000, 1060)])
def test_recent_windows_reach_back_over_several_steps_and_a_stall(step_s, stalled_s, reach_s):
    windows = [
        Window(start_unix_ns=s * SECOND, duration_ns=2 * SECOND) for s in range(0, 2000 + stalled_s, 2)
    ]
    for window in windows[step_s // 2 - 1 : 1000 : step_s // 2]:
        window.steps.counted.count, window.steps.counted.total_ns = 1, step_s * SECOND
    assert recent(reversed(windows)) == windows[-reach_s // 2 :] and reach_s * SECOND >= RECENT_NS
