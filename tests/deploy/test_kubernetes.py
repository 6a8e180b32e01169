"""The manifests, applied to a real API server, and their containers' commands in the namespaces of a pod."""

import os
import re
import signal

import psutil
import pytest

from tests.deploy.files import DEPLOY, manifest, unit_values
from tests.deploy.node import NAME, NODE_FILES, Node
from tests.deploy.pods import Kubernetes
from tests.support.cli import source
from tests.support.jobs import wait_until
from tests.support.needs import need_python, need_torch_python

pytestmark = [pytest.mark.privileged, pytest.mark.external, pytest.mark.matrix]

DAEMON_SET = manifest("DaemonSet")
(CONTAINER,) = DAEMON_SET["spec"]["template"]["spec"]["containers"]
POD = {"containers": [{"name": "train", "image": "train"}], "restartPolicy": "Never"}
OWN_NAMESPACES = ["unshare", "--cgroup", "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]


@pytest.fixture(scope="module")
def node():
    with Node() as made:
        yield made


@pytest.fixture(scope="module")
def cluster(node):
    """Set up by the commands of the manual."""
    kubernetes = Kubernetes(node)
    kubernetes.await_ready()
    kubernetes.kubectl("apply", "--validate=strict", "-f", DEPLOY / "kubernetes")
    verdict_files = ("server.crt", "server.key", "ca.crt", "read.token")
    for name, files in {"opprofd": NODE_FILES, "opprofd-verdicts": verdict_files}.items():
        sources = (f"--from-file={node.keys / file}" for file in files)
        kubernetes.kubectl("-n", "opprofd", "create", "secret", "generic", name, *sources)
    return kubernetes


@pytest.fixture
def start_daemon(node, cluster):
    def start(*arguments, **options):
        log = cluster.run(DAEMON_SET, *arguments, **options)
        wait_until(lambda: "listening on" in log() or ": " in log(), "the daemon")
        return log

    yield start
    if daemon := daemon_process(node):
        daemon.send_signal(signal.SIGTERM)
        wait_until(lambda: not daemon_process(node), "the daemon's end")
    node.host.run("rm", "-rf", "/var/lib/opprofd")
    assert "Traceback" not in (node.folder / "opprofd.log").read_text()


def daemon_process(node):
    """The first process in the container's cgroup."""
    (listed,) = node.cgroups.roots[""].glob("**/opprofd.scope/cgroup.procs")
    return next(map(psutil.Process, sorted(map(int, listed.read_text().split()))), None)


def is_ready(node):
    probe = CONTAINER["readinessProbe"]["exec"]["command"]
    return (
        os.spawnlp(os.P_WAIT, "nsenter", "nsenter", f"-t{daemon_process(node).pid}", "--mount", *probe) == 0
    )


def start_pod(node, cluster, name, owner, script="slurm_task.py", python=None):
    """Its HOSTNAME is the node's, as with hostNetwork."""
    cgroup = cluster.place(cluster.create("v1", "Pod", name, POD, owner))
    launcher = [*node.cgroups.enter(f"{cgroup}/cri-containerd-{'ab' * 32}.scope"), *OWN_NAMESPACES]
    environment = {"HOSTNAME": NAME, "SLURM_PROCID": "0"}
    return *node.start_job(script, python or need_python("3.12"), launcher, environment), cgroup


def reference(api_version, kind, name):
    return {"apiVersion": api_version, "kind": kind, "name": name, "uid": "1", "controller": True}


def test_the_unit_and_the_daemon_set_agree():
    (capabilities,) = unit_values("opprofd.service", "CapabilityBoundingSet")
    assert capabilities == [f"CAP_{name}" for name in CONTAINER["securityContext"]["capabilities"]["add"]]
    assert manifest("ConfigMap")["data"]["rules.json"] == (DEPLOY / "systemd" / "rules.json").read_text()


def test_another_users_pod_is_named_sampled_traced_and_judged(node, cluster, start_daemon):
    job_set = reference("jobset.x-k8s.io/v1alpha2", "JobSet", "llama")
    owner = cluster.create("batch/v1", "Job", "llama-workers-0", {"template": {"spec": POD}}, job_set)
    job, pid, cgroup = start_pod(
        node, cluster, "llama-0-x7k2p", owner, "torch_mlp.py", need_torch_python("3.10")
    )
    node.cgroups.limit(cgroup, 0.2)
    start_daemon("--allow-trace", f"--allow-cgroup={node.cgroups.path(cgroup)}")
    cluster.run(manifest("Deployment", "opprofd-verdicts"))

    throttled = re.compile(r"^opprofd_job_throttled_seconds_total.* (?!0\.0$)\S+$", re.MULTILINE)
    wait_until(lambda: throttled.search(node.scrape(7879)), "throttling")
    report = node.await_report(lambda found: "owner" in found["processes"][0]["labels"], "the owner")
    (process,) = report["processes"]
    assert process["labels"] == {
        **{"pod": "llama-0-x7k2p", "namespace": "default", "owner": "llama"},
        **{"container": "ab" * 6, "user": "nobody"},
    }
    assert process["pid"] == pid and is_ready(node)
    assert {row["name"] for row in node.ask("check", pid)["checks"] if row["state"] != "ok"} == set()
    assert "not among those" in node.run("check", 1, code=1).stderr

    node.cgroups.limit(cgroup, 1)
    report = node.trace()
    assert (source(report, "trace")["method"], source(report, "native")["method"]) == ("ptrace", "perf")
    assert [row["id"] for row in report["jobs"]] == ["default/llama"]
    wait_until(lambda: 'training_job="default/llama"' in node.scrape(9465), "the job's verdict")
    job.finish()


def test_each_kind_of_owner_and_a_rule_that_cannot_match(node, cluster, start_daemon):
    template = {"metadata": {"labels": {"a": "b"}}, "spec": POD | {"restartPolicy": "Always"}}
    replicas = {"selector": {"matchLabels": {"a": "b"}}, "template": template}
    nightly, web = reference("batch/v1", "CronJob", "nightly"), reference("apps/v1", "Deployment", "web")
    owners = {
        "nightly-29": cluster.create("batch/v1", "Job", "nightly-29", {"template": {"spec": POD}}, nightly),
        "web": cluster.create("apps/v1", "ReplicaSet", "web-5d9c", replicas, web),
        "bert": reference("kubeflow.org/v1", "PyTorchJob", "bert"),
        "shards": reference("apps/v1", "StatefulSet", "shards"),
        "deleted": reference("batch/v1", "Job", "deleted"),
        None: None,
    }
    jobs = [start_pod(node, cluster, f"pod-{n}", owner)[0] for n, owner in enumerate(owners.values())]
    log = start_daemon(with_gpu=False)

    def labelled():
        rows = [row["labels"] for row in node.ask("ps")["processes"]]
        return {row["pod"]: row.get("owner") for row in rows if "pod" in row}

    wait_until(lambda: labelled() == {f"pod-{n}": name for n, name in enumerate(owners)}, "the owners")
    wait_until(lambda: "rule gpu-jobs cannot match" in log(), "the rule's complaint")
    assert "runtimeClassName: nvidia" in log() and not is_ready(node)
    for job in jobs:
        job.finish()


def test_without_dac_override_check_and_trace_fail_with_one_remedy(node, cluster, start_daemon):
    job, pid, _ = start_pod(node, cluster, "alone", None)
    start_daemon("--allow-trace", capabilities=["SYS_PTRACE", "DAC_READ_SEARCH", "PERFMON"])
    node.await_report(lambda found: source(found, "python")["samples"], "samples")
    (access,) = (row for row in node.ask("check", code=None)["checks"] if row["name"] == "access")
    (agent,) = (row for row in node.ask("check", pid, code=None)["checks"] if row["name"] == "agent")
    assert (access["state"], agent["state"]) == ("degraded", "off")
    assert "CAP_DAC_OVERRIDE" in agent["remedy"] and access["remedy"] == agent["remedy"]
    assert "lacks CAP_DAC_OVERRIDE" in node.run("trace", code=1).stderr
    node.run("detach", "--all")
    node.run("attach", pid, "--background", "--every=1h", "--for=0.1s")
    assert "lacks CAP_DAC_OVERRIDE" in node.run("trace", code=1).stderr  # also while sampling rests
    job.finish()
