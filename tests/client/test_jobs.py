"""Which job a name means, and what is said of one that has ended."""

import pytest

from opprofd.client.fleet.statuses import ended_verdict
from opprofd.client.jobs import merge_jobs
from opprofd.client.slurm import slurm_addresses
from opprofd.common.errors import NotFoundError, UnreachableError, UsageError
from opprofd.protos.v1.service_pb2 import Job
from opprofd.protos.v1.verdict_pb2 import OUTCOME_HUNG, OUTCOME_NO_BOTTLENECK


def part(name, user="alice", running=True, **more):
    return Job(job={"id": name, "user": user}, running_attachment_ids=["a"] * running, **more)


JOBS = [part("4711"), part("4711", "bob"), part("47"), part("48_1"), part("49_1"), part("49_2")]
JOBS += [part("vision/train"), part("speech/train"), part("speech/tune"), part("team/47")]


@pytest.mark.parametrize(
    ("name", "meant"),
    {
        "bob/4711": "bob/4711",
        "47": "alice/47",
        "47+1": "alice/47",
        "48": "alice/48_1",
        "49_2": "alice/49_2",
        "tune": "alice/speech/tune",
        "speech/train": "alice/speech/train",
        "alice/vision/train": "alice/vision/train",
    }.items(),
)
def test_a_name_means_one_job(name, meant):
    assert merge_jobs({"n1": JOBS[:-1] if "+" in name else JOBS}).one(name).key.full_name == meant


@pytest.mark.parametrize(
    ("name", "offered"),
    {"4711": "alice/4711, bob/4711", "49": "49_1, 49_2", "train": "speech/train, vision/train"}.items(),
)
def test_an_ambiguous_name_is_answered_with_names_that_are_not(name, offered):
    jobs = merge_jobs({"n1": JOBS})
    with pytest.raises(UsageError) as raised:
        jobs.one(name)
    assert raised.value.remedy == f"give one of {offered}"
    assert len({jobs.one(each).key for each in offered.split(", ")}) == 2


def test_a_job_that_is_not_found_may_be_on_a_node_that_did_not_answer():
    jobs = merge_jobs({"n1": [part("1", running=False)], "n2": UnreachableError("no answer")})
    for name in "1", "2":
        with pytest.raises(NotFoundError, match=r"1 daemon could not tell \(n2: no answer\)"):
            jobs.one(name, running=True)


def test_an_ended_job_is_not_called_healthy_on_the_word_of_single_nodes():
    def outcome(*outcomes, world_size=2):
        parts = {
            f"n{n}": [
                part(
                    "1",
                    running=False,
                    host=f"n{n}",
                    ranks=[n],
                    world_size=world_size,
                    verdict={"outcome": each},
                )
            ]
            for n, each in enumerate(outcomes)
        }
        return ended_verdict(merge_jobs(parts).one("1")).outcome

    assert outcome(OUTCOME_NO_BOTTLENECK, world_size=1) == OUTCOME_NO_BOTTLENECK
    assert not outcome(OUTCOME_NO_BOTTLENECK) and not outcome(OUTCOME_NO_BOTTLENECK, OUTCOME_NO_BOTTLENECK)
    assert outcome(OUTCOME_NO_BOTTLENECK, OUTCOME_HUNG) == OUTCOME_HUNG


def test_without_slurm_a_job_needs_addresses(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, why in ("4711", "squeue is not here"), ("--all", "not a Slurm job's id"):
        with pytest.raises(UsageError, match=why):
            slurm_addresses(name)
