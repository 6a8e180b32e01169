"""The last release's own code, from the repository's history, against today's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opprofd.analysis.loading import load
from tests.promises.conftest import lacking

ROOTS = ("daemon", "client", "protos")
WATCH = """
import sys
from opprofd.client import Client, Collector, Fleet
assert not hasattr(Fleet, "jobs")
with Client(sys.argv[1]) as client:
    stream = client.stream(client.attachments()[0].id)
    print(Collector([next(stream)]).report().processes[0].pid, len(list(client.history())) > 0)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The variables under which Python imports the release."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", "a14cc4c", *ROOTS], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs a clone with its history")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": os.pathsep.join(str(folder / root) for root in ROOTS)}


def test_the_releases_client_works_against_todays_daemon(release, serve, job, cli):
    address = serve().address
    pid, there = job(env={"SLURM_JOB_ID": "4711"}), ["--address", address]
    assert "No such command" in cli("jobs", *there, code=2, **release).stderr
    name = cli("attach", pid, "--background", *there, **release).stdout.strip()
    said = subprocess.check_output(
        [sys.executable, "-c", WATCH, address], env=os.environ | release, text=True
    )
    assert said.split() == [str(pid), "True"]
    assert (
        json.loads(cli("top", "--json", "-d", "1s", *there, **release).stdout)["nodes"][0]["address"]
        == address
    )
    assert json.loads(cli("dump", "--json", *there, **release).stdout)["processes"][0]["pid"] == pid
    assert name in cli("detach", "--all", *there, **release).stdout


def test_todays_client_says_what_the_releases_daemon_cannot_do_and_does_no_more(
    release, serve, job, cli, tmp_path
):
    new = serve(listen="unix:" + str(tmp_path / "s"), env={"XDG_STATE_HOME": str(tmp_path)}).address
    old = serve("--allow-trace", env=release).address
    pids = {}
    for address, slurm_job in (old, "4711"), (old, "4712"), (new, "4711"):
        pids[address, slurm_job] = pid = job(env={"SLURM_JOB_ID": slurm_job})
        cli("attach", pid, "--background", "--address", address)
    for command in "jobs", "top", "trace", "dump", "diagnose", "detach":
        said = cli(command, "--job", "4711", "--address", old, code=1).stderr
        assert f"the daemon at {old} is too old" in said and "upgrade it" in said

    both = ["--job", "4711", "--address", old, "--address", new, "--json"]
    report = json.loads(cli("top", "-d", "5s", *both).stdout)
    assert {process["pid"] for process in report["processes"]} <= {pids[new, "4711"]}
    assert "too old" in report["nodes"][0]["error"] and report["nodes"][1]["up"]
    outcome = json.loads(cli("detach", *both, code=1).stdout)
    assert list(outcome["detached"]) == [new] and "too old" in outcome["errors"][old]

    dump = json.loads(cli("dump", "--json", "--address", old).stdout)
    assert {(process["job"], process["pid"]) for process in dump["processes"]} == {
        (name, pids[old, name]) for name in ("4711", "4712")
    }


def test_todays_client_reads_what_it_can_of_the_history_of_the_releases_daemon(release, serve, cli, tmp_path):
    shutil.copytree(Path(__file__).parent / "stored" / "state", tmp_path / "state")
    address = serve("--state-dir", "state", "--history-age", "3650d", env=release).address
    for asked in ([], ["--job", "4711", "--rank", "1", "--since", "3s"]):
        remote = json.loads(cli("report", "--json", "--address", address, *asked).stdout)
        local = json.loads(cli("report", "--json", "state", *asked).stdout)
        assert remote["processes"] and not list(lacking(local | {"nodes": remote["nodes"]}, remote))
    cli("export", "--address", address, "--job", "4711", "-o", "kept.opprof")
    kept, whole = (
        [len(events) for *_, events in load([tmp_path / name]).captures()]
        for name in ("kept.opprof", "state")
    )
    assert kept == whole != []
    assert "no window of job 4712" in cli("report", "--address", address, "--job", "4712", code=1).stderr
    assert (
        "too old to tell any jobs apart but Slurm's"
        in cli("report", "--address", address, "--job", "ns/train", code=1).stderr
    )
    assert "offsets count from" in cli("report", "--address", address, "--since", "3s").stderr
