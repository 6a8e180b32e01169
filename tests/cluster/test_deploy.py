"""The files in daemon/deploy, as far as they can be tried without systemd or Kubernetes running."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from opprofd.client import Client, Collector, make_settings
from opprofd.daemon.access.policy import Policy
from opprofd.daemon.node.rules import load_rules
from tests.support.cli import Served, opprofd
from tests.support.jobs import JOBS
from tests.support.needs import need_python, need_root, need_tool

DEPLOY = Path(__file__).parents[2] / "daemon" / "deploy"
UNIT = (DEPLOY / "systemd" / "opprofd.service").read_text()
RULES, DAEMON_SET = yaml.safe_load_all((DEPLOY / "kubernetes" / "daemonset.yaml").read_text())
(CONTAINER,) = DAEMON_SET["spec"]["template"]["spec"]["containers"]


def test_the_unit_and_the_daemon_set_use_flags_and_rules_that_exist(tmp_path):
    used = set(re.findall(r"--[a-z-]+", UNIT + " ".join(CONTAINER["args"])))
    assert len(used) > 5 and used <= set(re.findall(r"--[a-z-]+", opprofd("serve", "--help").stdout))
    (tmp_path / "rules.json").write_text(RULES["data"]["rules.json"])
    assert load_rules(tmp_path / "rules.json", Policy())[0].gpu


@pytest.mark.external
def test_promtool_passes_the_alert_rule_tests():
    subprocess.run(
        [need_tool("promtool"), "test", "rules", "alerts_test.yml"], cwd=DEPLOY / "prometheus", check=True
    )


@pytest.mark.external
def test_systemd_accepts_the_unit(tmp_path):
    (tmp_path / "opprofd.service").write_text(UNIT.replace("/opt/opprofd/bin/opprofd", sys.executable))
    result = subprocess.run(
        [need_tool("systemd-analyze"), "verify", tmp_path / "opprofd.service"], capture_output=True
    )
    assert result.returncode == 0 and b"opprofd.service" not in result.stderr


@pytest.mark.external
def test_the_manifests_fit_the_kubernetes_schema():
    kubernetes_validate = pytest.importorskip("kubernetes_validate")
    assert [kubernetes_validate.validate(manifest, "1.31", strict=True) for manifest in (RULES, DAEMON_SET)]


@pytest.mark.privileged
@pytest.mark.matrix
def test_the_listed_capabilities_are_enough_for_another_users_job(start_job, request):
    need_root()
    capabilities = CONTAINER["securityContext"]["capabilities"]["add"]
    assert re.findall(r"CAP_(\w+)", UNIT) == capabilities
    as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    readable = Path(tempfile.mkdtemp())
    request.addfinalizer(lambda: shutil.rmtree(readable))
    for name in ("harness.py", "numpy_loop.py"):
        shutil.copy(JOBS / name, readable)
    shutil.chown(readable, 65534)
    job = start_job(readable / "numpy_loop.py", python=need_python("3.12"), launcher=as_nobody, cwd="/")
    bounding = ",".join(["-all", *(f"+{name.lower()}" for name in capabilities)])
    launcher = ["setpriv", f"--bounding-set={bounding}", "--inh-caps=-all", "--no-new-privs"]
    with Served(launcher=launcher) as daemon, Client(daemon.address) as client:
        report = Collector(client.stream(client.attach(job.pid, make_settings(duration=2)).id)).report()
    job.finish()
    sources = {source.name: source for source in report.sources}
    assert sources["python"].samples and sources["host"].state == "ok" and sources["native"].method == "perf"
    assert any("matmul" in row.name for row in report.operators)
