"""Two Slurm jobs on the same two daemons: 4711 has a straggler between the nodes, and 4712 is plain Python."""

import asyncio
import contextlib
import json
import signal
import socket
from types import SimpleNamespace

import pytest

from opprofd.client import AsyncClient, Client, Collector, Fleet, OpprofdError
from tests.support.cli import OPPROFD, Served, opprofd, opprofd_json
from tests.support.jobs import Job, wait_until
from tests.support.running import Running
from tests.support.terminal import Terminal


def rank_of(job, rank, **more):
    return {"SLURM_JOB_ID": job, "RANK": str(rank), "WORLD_SIZE": "2", **more}


@pytest.fixture(scope="module")
def cluster():
    with contextlib.ExitStack() as stack:

        def start(*args, **options):
            job = Job(*args, ready=0, **options)
            stack.callback(job.kill)
            return job

        with socket.create_server(("127.0.0.1", 0)) as free:
            meet = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        meet["GLOO_SOCKET_IFNAME"] = "lo"
        jobs = {
            "4711": [
                start("diagnosis/ranks.py", "slow_shard", env=rank_of("4711", n, **meet)) for n in (0, 1)
            ],
            "4712": [start("dozing.py", env=rank_of("4712", n)) for n in (0, 1)],
        }
        daemons = [stack.enter_context(Served("--host-name", f"n{n}", "--allow-trace")) for n in (0, 1)]
        clients = [stack.enter_context(Client(daemon.address)) for daemon in daemons]
        ids = {}
        for name, ranks in jobs.items():
            for rank in ranks:
                rank.wait_for("ready")
            ids[name] = [client.attach(rank.pid).id for client, rank in zip(clients, ranks, strict=True)]
        addresses = [daemon.address for daemon in daemons]
        yield SimpleNamespace(
            pids={name: {rank.pid for rank in ranks} for name, ranks in jobs.items()},
            ids=ids,
            clients=clients,
            addresses=addresses,
            both=["--address", addresses[0], "--address", addresses[1]],
        )
        assert all(rank.process.poll() is None for ranks in jobs.values() for rank in ranks)


def pids_in(document):
    return {process["pid"] for process in document["processes"]}


def kinds(findings):
    return {(row["job"], row["kind"], row["rank"]) for row in findings if row["kind"] != "cpu_contention"}


def test_jobs_lists_each_with_its_verdict_across_nodes(cluster):
    def listed():
        jobs = {job["id"]: job for job in opprofd_json("jobs", *cluster.both)["jobs"]}
        return kinds(jobs["4711"]["findings"]) == {("4711", "straggler", 1)} and jobs

    jobs = wait_until(listed, "the straggler")
    for job in jobs.values():
        assert (job["nodes"], job["ranks"], job["world_size"]) == (["n0", "n1"], [0, 1], 2)
        assert job["running"] and job["end"] is None and job["user"]
    assert jobs.keys() == {"4711", "4712"} and jobs["4711"]["step_ms"] > 150
    result = opprofd("jobs", *cluster.both[:2], "--address", "unix:/nowhere/socket", "--job", "4711")
    assert (
        "1 of 2" in result.stdout.splitlines()[1]
        and "4712" not in result.stdout
        and " OK" not in result.stdout
    )
    assert "unix:/nowhere/socket is left out" in result.stderr


def test_diagnose_finds_the_straggler_between_nodes_and_nothing_of_the_other_job(cluster):
    report = opprofd_json("diagnose", "--job", "4711", *cluster.both, code=3)
    assert kinds(report["findings"]) == {("4711", "straggler", 1)}
    assert pids_in(report) == cluster.pids["4711"] and "observed" not in report["verdict"]["headline"]


def test_diagnose_says_when_it_sees_only_the_rank_that_waits(cluster):
    text = " ".join(opprofd("diagnose", "--job", "4711", *cluster.both[:2], code=3).stdout.split())
    assert "waiting for other ranks" in text and "only 1 of 2 ranks is observed" in text


def test_top_gives_one_report_whose_jobs_are_apart_also_in_its_recording(cluster, tmp_path):
    with Running("top", "--jsonl", "--json", "-o", tmp_path / "all.opprof", *cluster.both) as top:

        def has_both():
            return any(len(line["jobs"]) == 2 for line in top.reports()) and any(
                ("4711", "straggler", 1) in kinds(line["findings"]) for line in top.reports()
            )

        top.wait_until(has_both, "both jobs, and the straggler")
        top.wait_until(lambda: len(set().union(*map(pids_in, top.reports()))) == 4, "every rank")
        top.finish(signal_number=signal.SIGINT)
        live = top.reports()[-1]
    for report in live, opprofd_json("report", tmp_path / "all.opprof"):
        assert [(job["id"], job["ranks"]) for job in report["jobs"]] == [("4711", [0, 1]), ("4712", [0, 1])]
        assert report["steps"] is None and report["jobs"][0]["steps"]["mean_ms"] > 150
        assert all(process["pid"] in cluster.pids[process["job"]] for process in report["processes"])
        assert all(row["pid"] in cluster.pids[row["job"]] for row in report["findings"])
    first, second = opprofd("report", tmp_path / "all.opprof").stdout.split(" job 4712 ")
    assert " job 4711 " in first and "dozing.py" not in first and "ranks.py" not in second


def test_dump_keeps_jobs_apart_and_takes_one(cluster):
    whole = opprofd_json("dump", *cluster.both)
    assert all(
        row["pid"] in cluster.pids[group["job"]] for group in whole["groups"] for row in group["threads"]
    )
    assert pids_in(whole) == cluster.pids["4711"] | cluster.pids["4712"]
    assert pids_in(opprofd_json("dump", "--job", "4712", *cluster.both)) == cluster.pids["4712"]


@pytest.mark.parametrize("command", ["top", "trace", "dump", "diagnose", "detach", "jobs"])
def test_an_unknown_job_is_answered_with_those_that_there_are(cluster, command):
    said = opprofd(command, "--job", "471", *cluster.both, code=1).stderr
    assert "there is no job '471'" in said and "4711" in said and "4712" in said


def test_an_empty_name_does_not_mean_all(cluster):
    assert "--job is empty" in opprofd("detach", "--job", "", *cluster.both, code=2).stderr
    with Fleet(cluster.addresses) as fleet:
        for call in fleet.detach, cluster.clients[0].detach, fleet.trace, cluster.clients[0].trace:
            with pytest.raises(OpprofdError, match="there is no job"):
                call(job="")


def test_the_python_api_takes_a_job(cluster):
    async def from_one_daemon():
        async with AsyncClient(cluster.addresses[1]) as client:
            message = await anext(client.stream(job="4712"))
            return message.attachment_id, (await client.dump(job="4712")).processes

    attachment_id, dumped = asyncio.run(from_one_daemon())
    assert attachment_id == cluster.ids["4712"][1] and [one.process.job.id for one in dumped] == ["4712"]
    with Fleet(cluster.addresses) as fleet:
        assert {job.id: job.hosts for job in fleet.jobs()} == {name: ["n0", "n1"] for name in cluster.ids}
        for name, ids in cluster.ids.items():  # the first stream must not spill into the second
            seen = []
            for message in fleet.stream(120, job=name):
                seen.append(message.attachment_id)
                if len(seen) > 2 and set(seen) >= set(ids):
                    break
            assert set(seen) == set(ids)
    assert {window.process.job.id for window in cluster.clients[0].history(job="4712")} == {"4712"}
    collector = Collector(cluster.clients[0].history())
    assert [job.id for job in collector.report().jobs] == ["4711", "4712"]
    assert [process.name for process in collector.report(job="4712").processes] == ["dozing.py"]


@pytest.mark.external
def test_the_screen_lists_the_jobs_and_opens_each(cluster):
    with Terminal(*OPPROFD, "top", *cluster.both) as terminal:
        screen = terminal.screen_with("2 jobs on 2 nodes", "1  4711", "2  4712", "for rank 1")
        assert "ms/step" not in screen
        terminal.press("1")
        assert "dozing.py" not in terminal.screen_with(" job 4711 ", "ranks.py", "ms/step", "0 all")
        terminal.press("j")
        assert "ranks.py" not in terminal.screen_with(" job 4712 ", "dozing.py")
        terminal.press("0")
        terminal.screen_with("2 jobs on 2 nodes")


def test_trace_and_detach_reach_only_their_job_and_its_followers_end_with_it(cluster):
    """It comes last, since it ends 4712's attachments."""
    of_4712 = dict(zip(cluster.addresses, ([name] for name in cluster.ids["4712"]), strict=True))
    traced = opprofd_json("trace", "--job", "4711", *cluster.both)["tracing"]
    assert list(traced.values()) == [[name] for name in cluster.ids["4711"]]
    stream = cluster.clients[0].stream(job="4712")
    next(stream)
    with Running("top", "--job", "4712", "--jsonl", "--json", *cluster.both) as top:
        top.wait_until(
            lambda: set().union(*map(pids_in, top.reports())) == cluster.pids["4712"], "both ranks"
        )
        assert opprofd_json("detach", "--job", "4712", *cluster.both)["detached"] == of_4712
        top.finish()
        assert pids_in(top.reports()[-1]) == cluster.pids["4712"]
    assert list(stream)[-1].end_reason
    assert [one.id for client in cluster.clients for one in client.attachments()] == cluster.ids["4711"]
    assert "no longer being profiled" in opprofd("trace", "--job", "4712", *cluster.both, code=1).stderr
    running, ended = opprofd_json("jobs", *cluster.both)["jobs"]
    assert (running["id"], ended["id"], ended["running"]) == ("4711", "4712", False) and ended["end"]
    result = opprofd("diagnose", "--json", "--job", "4712", *cluster.both, code=None)
    assert "from its history" in result.stderr and pids_in(json.loads(result.stdout)) == cluster.pids["4712"]
