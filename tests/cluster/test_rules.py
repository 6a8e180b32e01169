"""Every rule here matches only a word that the test made up, so no other process can be attached."""

import json
import os
import re
import secrets

import pytest

from opprofd.client import Client
from opprofd.common.errors import UsageError
from opprofd.daemon.access.policy import Policy
from opprofd.daemon.node.rules import load_rules
from opprofd.protos.v1.service_pb2 import Settings
from tests.support.cli import Served, opprofd, opprofd_json
from tests.support.jobs import wait_until
from tests.support.needs import need_root
from tests.support.nvml import Gpu, StandIn


def rules_file(folder, *rules):
    (folder / "rules.json").write_text(json.dumps({"rules": rules}))
    return folder / "rules.json"


def attached(client):
    return {pid: attachment for attachment in client.attachments() for pid in attachment.pids}


def test_a_rule_attaches_what_matches_and_a_detach_holds(start_job, tmp_path):
    word = secrets.token_hex(8)
    rule = {"name": "mine", "command": word, "user": os.getuid(), "cgroup": "/", "settings": {"rate": 10}}
    rule["labels"] = {"slurm_job": "77"}
    bystander, other_job = (
        start_job("crowd.py", 0),
        start_job("crowd.py", 0, word, env={"SLURM_JOB_ID": "78"}),
    )
    with Served("--rules", rules_file(tmp_path, rule)) as daemon, Client(daemon.address) as client:
        job = start_job("crowd.py", 0, word, env={"SLURM_JOB_ID": "77", "RANK": "3"})
        attachment = wait_until(lambda: attached(client).get(job.pid), "the rule")
        process = next(client.stream(attachment.id)).windows[0].process
        client.detach_all()
        later = start_job("crowd.py", 0, word, env={"SLURM_JOB_ID": "77"})
        assert wait_until(lambda: attached(client), "the next match").keys() == {later.pid}
        assert '"who": "rule mine"' in daemon.log
    assert (attachment.settings.rate_hz, process.rank, process.labels["slurm_job"]) == (10, 3, "77")
    for each in (job, later, bystander, other_job):
        each.finish()


def test_a_gpu_rule_takes_only_the_processes_on_a_gpu(start_job, tmp_path):
    word = secrets.token_hex(8)
    on_cpu, on_gpu = start_job("crowd.py", 0, word), start_job("crowd.py", 0, word)
    nvml = StandIn(tmp_path, Gpu(processes={on_gpu.pid: 2**30}))
    rules = rules_file(tmp_path, {"name": "gpu", "gpu": True, "command": word})
    with Served("--rules", rules, env=nvml.env) as daemon, Client(daemon.address) as client:
        assert wait_until(lambda: attached(client), "the rule").keys() == {on_gpu.pid}
    on_cpu.finish()
    on_gpu.finish()


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"command": "train", "settings": {"trace": True}}, "name a user or a cgroup"),
        ({"gpu": True, "cgroup": "/", "settings": {"on_slow": "2x"}}, "name a user or a cgroup"),
        ({"user": 0, "settings": {"trace": True}}, "--allow-trace"),
        ({}, "every process"),
        ({"labels": {"job": "7"}}, "there is no label 'job'"),
        ({"labels": {"slurm_job": "7"}, "settings": {"trace": True}}, "name a user or a cgroup"),
        ({"command": "("}, "regular expression"),
        ({"user": "no-such-user"}, "no user"),
        (
            {"gpu": True, "settings": {"evry": "5m"}},
            "$.rules[0].settings.evry: unknown key (did you mean every?)",
        ),
        ({"gpu": True, "settings": {"every": "5m"}}, "go together"),
    ],
)
def test_a_bad_rule_is_refused_with_its_place(tmp_path, rule, words):
    with pytest.raises(UsageError) as caught:
        load_rules(rules_file(tmp_path, {"name": "r", **rule}), Policy())
    assert words in str(caught.value) and "rules.json" in caught.value.cause


def test_a_rule_takes_every_setting(tmp_path):
    settings = {"force_ptrace": True, "trace_with": "nsight", "rank": 3, "trace-steps": 4.0, "rate": None}
    path = rules_file(tmp_path, {"name": "r", "user": 0, "settings": settings})
    (rule,) = load_rules(path, Policy(allow_trace=True))
    assert rule.settings == Settings(force_ptrace=True, ranks=[3], trace={"nsight": True, "steps": 4})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"rules": [\n  {"name": "é",\n   "gpu": yes}\n]}', "line 3, column 11"),
        ('{"rules": [\n  {"name": "r", "command": "a\\.py"}]}', "line 2, column 30"),
        ('{"rules": [{"name": "r", "user": "ada", "user": 0}]}', "user: given twice"),
    ],
)
def test_a_fault_in_the_text_of_the_rules_is_named(tmp_path, text, words):
    (tmp_path / "rules.json").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=words):
        load_rules(tmp_path / "rules.json", Policy())


def start_ranks(start_job, word):
    job = start_job("plain_ranks.py", 2, word, ready=2)
    return job, [int(pid) for _, pid in sorted(re.findall(r"rank (\d) is (\d+)", job.stdout))]


def profiled(client):
    return {process.pid for attachment in client.attachments() for process in attachment.processes}


def test_the_first_rank_on_a_gpu_brings_the_others(start_job, tmp_path):
    word = secrets.token_hex(8)
    job, ranks = start_ranks(start_job, word)
    nvml = StandIn(tmp_path, Gpu(processes={ranks[0]: 2**30}))
    rules = rules_file(tmp_path, {"name": "gpu", "gpu": True, "command": word})
    with Served("--rules", rules, env=nvml.env) as daemon, Client(daemon.address) as client:
        (attachment,) = wait_until(client.attachments, "the rule")
    assert sorted(attachment.pids) == sorted(ranks)
    job.finish()


@pytest.mark.privileged
def test_a_rules_user_holds_for_descendants_also_after_a_restart(start_job, tmp_path):
    need_root()
    word = secrets.token_hex(8)
    job, ranks = start_ranks(start_job, word)
    rules = rules_file(tmp_path, {"name": "mine", "user": 0, "command": word})
    with Served("--rules", rules, state_dir=tmp_path / "state") as daemon, Client(daemon.address) as client:
        wait_until(lambda: profiled(client) == {job.pid, *ranks}, "the whole job")
        job.tell("change")
        wait_until(lambda: profiled(client) == {job.pid, ranks[0]}, "the other user's rank to be let go")
    with Served(state_dir=tmp_path / "state") as daemon, Client(daemon.address) as client:
        windows = next(message.windows for message in client.stream() if len(message.windows) > 1)
        assert {window.process.pid for window in windows} == profiled(client) == {job.pid, ranks[0]}
    job.finish()


def test_a_match_waits_for_a_place_and_commands_join_its_attachment(start_job, tmp_path):
    word = secrets.token_hex(8)
    rules = rules_file(tmp_path, {"name": "mine", "command": word})
    with Served("--rules", rules, "--max-attachments", 1) as daemon, Client(daemon.address) as client:
        first = start_job("crowd.py", 0, word)
        wait_until(lambda: attached(client), "the rule")
        second = start_job("crowd.py", 0, word)
        wait_until(lambda: "could not attach" in daemon.log, "the limit")
        first.finish()
        attachment = wait_until(lambda: attached(client).get(second.pid), "the free place")

        same_job = (second.pid, "--address", daemon.address, "-d", 1)
        joined = opprofd("attach", *same_job, "--json", "-o", tmp_path / "joined.opprof")
        assert attachment.id in joined.stderr
        assert [process["pid"] for process in json.loads(joined.stdout)["processes"]] == [second.pid]
        assert attachment.id in opprofd("diagnose", *same_job, code=None).stderr
        assert "already profiled" in opprofd("attach", *same_job, "--rate", 5, code=1).stderr
        assert [each.id for each in client.attachments()] == [attachment.id]
        assert len(opprofd_json("report", daemon.state_dir)["processes"]) >= 1
    second.finish()
