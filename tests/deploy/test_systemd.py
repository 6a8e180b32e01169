"""The units, run by a real systemd. It is root's user manager, since the system's would change kernel settings."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.deploy.files import DEPLOY, unit_values
from tests.deploy.node import INSTALLED, NAME, NODE_FILES, Node, confined
from tests.support.cli import opprofd, opprofd_json, source
from tests.support.jobs import wait_until
from tests.support.namespaces import AS_NOBODY
from tests.support.needs import need_tool, need_torch_python

pytestmark = pytest.mark.external

# With these, a user manager keeps its units' folders where the system's does.
FOLDERS = ["XDG_RUNTIME_DIR=/run", "XDG_CONFIG_HOME=/var/lib", "XDG_STATE_HOME=/var/lib", "HOME=/run"]


@pytest.mark.parametrize("name", ["opprofd.service", "opprofd-verdicts.service"])
def test_systemd_accepts_the_unit(tmp_path, name):
    text = (DEPLOY / "systemd" / name).read_text()
    (tmp_path / name).write_text(text.replace("/opt/opprofd/bin/opprofd", sys.executable))
    result = subprocess.run([need_tool("systemd-analyze"), "verify", tmp_path / name], capture_output=True)
    assert result.returncode == 0 and name.encode() not in result.stderr


def start_systemd(node):
    """The unit is as shipped. Its drop-in adds --allow-trace as the manual does, and what only a test needs."""
    units = node.folder / "units"
    (units / "opprofd.service.d").mkdir(parents=True)
    shutil.copy(DEPLOY / "systemd" / "opprofd.service", units)
    (units / "test.target").write_text("[Unit]\nWants=opprofd.service\n")
    (units / "opprofd.service.d" / "test.conf").write_text(f"""
[Unit]
DefaultDependencies=no
[Service]
Environment=OPPROFD_FLAGS=--allow-trace {" ".join(node.nvml_environment)}
BindPaths={" ".join(map(str, [node.folder, *INSTALLED]))}
StandardOutput=append:{node.folder}/daemon.log
""")
    node.host.run("mkdir", "-p", "/run/systemd/system")
    own_cgroups = 'mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; exec "$@"'
    launcher = [
        *node.cgroups.enter("systemd"),
        "unshare",
        "--cgroup",
        "--mount",
        "sh",
        "-ec",
        own_cgroups,
        "sh",
    ]
    manager = ["/lib/systemd/systemd", "--user", "--unit=test.target", "--log-target=console"]
    return node.start("systemd", *launcher, "env", "-i", *FOLDERS, f"SYSTEMD_UNIT_PATH={units}", *manager)


@pytest.mark.privileged
@pytest.mark.matrix
def test_the_units_profile_trace_and_judge_another_users_job():
    python = need_torch_python("3.14")
    with Node() as node:
        etc = node.host.path("/etc/opprofd")
        for path in (*(node.keys / name for name in NODE_FILES), DEPLOY / "systemd" / "rules.json"):
            shutil.copy(path, etc)
        job, pid = node.start_job("torch_mlp.py", python, env={"SLURM_JOB_ID": "4711"})
        log = node.folder / "daemon.log"
        log.touch()
        manager_log = start_systemd(node)
        wait_until(lambda: "listening on" in log.read_text() or "Failed" in manager_log(), "the daemon")
        assert "listening on" in log.read_text(), manager_log() + log.read_text()

        checks = {row["name"]: row for row in node.ask("check", pid)["checks"]}
        assert {name for name, row in checks.items() if row["state"] != "ok"} == set()
        assert "with no pause" in checks["agent"]["detail"]
        report = node.trace()
        assert (source(report, "trace")["method"], source(report, "native")["method"]) == (
            "remote_exec",
            "perf",
        )
        assert source(report, "python")["samples"] and report["gpus"][0]["pids"] == [pid]

        as_user = [*node.host.launcher, *AS_NOBODY]
        own = opprofd_json("jobs", "--address=unix:/run/opprofd/user.socket", launcher=as_user)
        assert [row["id"] for row in own["jobs"]] == ["4711"]
        opprofd("jobs", "--address=unix:/run/opprofd/socket", launcher=as_user, code=1)

        (etc / "rules.json").write_text(json.dumps({"rules": [{"name": "renamed", "gpu": True}]}))
        node.host.run("env", *FOLDERS, "systemctl", "--user", "reload", "opprofd")
        wait_until(lambda: 'rule="renamed"' in node.scrape(7879), "the new rules")

        start_verdicts(node)
        wait_until(lambda: 'training_job="4711"' in node.scrape(9465), "the job's verdict")
        node.host.run("env", *FOLDERS, "systemctl", "--user", "stop", "opprofd")
        job.finish()
        assert "Traceback" not in log.read_text()


def start_verdicts(node):
    """By hand, since a user manager has no DynamicUser."""
    unit, credentials = "opprofd-verdicts.service", node.folder / "credentials"
    credentials.mkdir()
    (node.keys / "nodes").write_text(f"{NAME}\n")
    for (entry,) in unit_values(unit, "LoadCredential"):
        name, path = entry.split(":")
        shutil.chown(shutil.copy(node.keys / path.removeprefix("/etc/opprofd/"), credentials / name), 65534)
    (command,), (capabilities,) = unit_values(unit, "ExecStart"), unit_values(unit, "CapabilityBoundingSet")
    command = [word.replace("${CREDENTIALS_DIRECTORY}", str(credentials)) for word in command]
    node.start("verdicts", *confined(capabilities), *AS_NOBODY[1:], *command)
