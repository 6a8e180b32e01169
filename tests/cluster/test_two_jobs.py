"""Two jobs of two users on three nodes. The middle node has a rank of each, and the first job has a straggler there.

The tests share one cluster and run in order, since the last ones end the jobs.
"""

import contextlib
import json
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from opprofd.analysis.loading import load
from opprofd.client import Client, Credentials
from tests.support.cli import Served, opprofd
from tests.support.jobs import JOBS, Job, wait_until
from tests.support.needs import need_tool, need_torch_python
from tests.support.network import JOB_ADDRESSES, SECOND_JOB_ADDRESSES, Network
from tests.support.nvml import Gpu, StandIn, uuid_of
from tests.support.prometheus import dashboard_queries, monitored

pytestmark = [pytest.mark.privileged, pytest.mark.external, pytest.mark.matrix]
NODES = [f"10.77.{node}.2" for node in range(3)]


class Training(NamedTuple):
    id: str
    user: str
    script: str
    nodes: tuple
    """Of each rank."""
    rests_s: tuple
    master: str
    device: str

    @property
    def hosts(self):
        return [f"n{node}" for node in self.nodes]


SLOW = Training("4711", "daemon", "lopsided.py", (0, 1), (0, 0.4), JOB_ADDRESSES[0], "job")
EVEN = Training("4712", "nobody", "balanced.py", (1, 2), (0.3, 0.3), SECOND_JOB_ADDRESSES[0], "job2")
BOTH_WAYS = pytest.mark.parametrize(("own", "other"), [(SLOW, EVEN), (EVEN, SLOW)], ids=["slow", "even"])


class Cluster:
    def __init__(self, stack, folder):
        self.stack, self.folder, self.keys = stack, folder, folder / "keys"
        self.network = stack.enter_context(Network(len(NODES)))
        self.watcher = self.network.inside(self.network.watcher)
        self.scripts = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.scripts.chmod(0o755)
        shutil.copy(JOBS / "harness.py", self.scripts)
        self.ranks = {job: [self._start(job, rank) for rank in (0, 1)] for job in (SLOW, EVEN)}
        opprofd("credentials", self.keys, "--host", ",".join(NODES), "--user", SLOW.user, "--user", EVEN.user)
        # The second job's rest stands for a GPU's work, which makes it a healthy one.
        self.nvml = StandIn(folder, *(Gpu(processes={rank.pid: 2**30}) for rank in self.ranks[EVEN]))
        self.daemons = [self.serve(node) for node in range(len(NODES))]
        self.attachments = {job: [self._attach(job, rank) for rank in (0, 1)] for job in (SLOW, EVEN)}
        self.prometheus = stack.enter_context(monitored(folder, self.keys, NODES, self.watcher))

    def _start(self, job, rank):
        account = pwd.getpwnam(job.user)
        launcher = self.network.inside(self.network.nodes[job.nodes[rank]])
        launcher += ["setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
        env = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": job.master, "MASTER_PORT": "29500"}
        env |= {"SLURM_JOB_ID": job.id, "GLOO_SOCKET_IFNAME": job.device, "PYTHONPATH": "", "USER": job.user}
        script = shutil.copy(JOBS / "gloo_ranks.py", self.scripts / job.script)
        python = need_torch_python("3.10")
        process = Job(
            script, 0, job.rests_s[rank], python=python, launcher=launcher, env=env, ready=0, cwd="/"
        )
        self.stack.callback(process.kill)
        return process

    def serve(self, node):
        flags = [
            "--listen",
            "0.0.0.0:7878",
            "--metrics",
            "0.0.0.0:7879",
            "--allow-trace",
            "--host-name",
            f"n{node}",
        ]
        flags += ["--tls-cert", self.keys / "server.crt", "--tls-key", self.keys / "server.key"]
        flags += [
            "--token-file",
            self.keys / "control.digests",
            "--read-token-file",
            self.keys / "read.digests",
        ]
        inside = self.network.inside(self.network.nodes[node])
        return self.stack.enter_context(
            Served(*flags, state_dir=self.folder / f"n{node}", launcher=inside, env=self.nvml.env)
        )

    def _attach(self, job, rank):
        self.ranks[job][rank].wait_for("ready")
        with self.client(job.nodes[rank], job) as client:
            return client.attach(self.ranks[job][rank].pid).id

    def token(self, job):
        """That of its user, or for None the operator's."""
        return self.keys / (f"users/{job.user}.token" if job else "control.token")

    def client(self, node, job=None):
        return Client(self.daemons[node].address, Credentials.from_files(self.token(job)))

    def run(self, job, *args, code=0):
        login = [
            "--address",
            "10.77.[0-2].2",
            "--tls-ca",
            self.keys / "ca.crt",
            "--token-file",
            self.token(job),
        ]
        return opprofd(*args, *login, launcher=self.watcher, code=code)

    def json(self, job, *args, code=0):
        return json.loads(self.run(job, *args, "--json", code=code).stdout)

    def scrape(self, node, job):
        token = self.token(job).read_text().split()[0]
        flags = ["-sSf", "--noproxy", "*", "--cacert", self.keys / "ca.crt", "--oauth2-bearer", token]
        url = f"https://{NODES[node]}:7879/metrics"
        return subprocess.check_output([*self.watcher, need_tool("curl"), *flags, url], text=True)

    def stored(self, job):
        windows = []
        for node, attachment_id in zip(job.nodes, self.attachments[job], strict=True):
            with self.client(node) as client:
                windows += client.history(attachment_id)
        return windows


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"))


def test_a_straggler_between_nodes_fires_one_alert(cluster):
    def firing():
        alerts = cluster.prometheus.firing()
        return alerts if any(alert["annotations"].get("kind") == "straggler" for alert in alerts) else None

    (alert,) = wait_until(firing, "the straggler's alert")
    assert alert["labels"] == {
        "alertname": "TrainingJobBottleneck",
        "severity": "warning",
        "training_job": SLOW.id,
        "user": SLOW.user,
    }
    assert alert["annotations"]["culprit"] == "rank 1 on n1"
    assert cluster.prometheus.query(
        f'opprofd_job_verdict{{training_job="{EVEN.id}",outcome="no_bottleneck"}} == 1'
    )
    assert not cluster.prometheus.query('opprofd_finding{kind="straggler"}'), "no node can see it alone"


def test_each_is_listed_alone(cluster):
    listed = {job["id"]: job for job in cluster.json(None, "jobs")["jobs"]}
    assert {name: (job["user"], job["nodes"], job["ranks"]) for name, job in listed.items()} == {
        job.id: (job.user, job.hosts, [0, 1]) for job in (SLOW, EVEN)
    }
    first = listed[SLOW.id]["findings"][0]
    assert (first["kind"], first["rank"], first["host"]) == ("straggler", 1, "n1")
    assert listed[SLOW.id]["step_ms"] > 1000 * max(SLOW.rests_s)


def test_each_is_diagnosed_alone(cluster):
    for job in (SLOW, EVEN):
        report = cluster.json(None, "diagnose", "--job", job.id, "--since=-60s", code=None)
        assert [(p["host"], p["pid"], p["rank"]) for p in report["processes"]] == [
            (job.hosts[rank], process.pid, rank) for rank, process in enumerate(cluster.ranks[job])
        ]
        late = [(row["host"], row["rank"]) for row in report["findings"] if row["kind"] == "straggler"]
        assert late == [("n1", 1)] * (job is SLOW)
    assert "for rank 1" in cluster.run(SLOW, "diagnose", "--job", SLOW.id, code=3).stdout


def test_each_is_traced_alone(cluster):
    def traces(job):
        return [window.process.rank for window in cluster.stored(job) for _ in window.traced.capture_series]

    cluster.run(None, "trace", "--job", EVEN.id)
    wait_until(lambda: traces(EVEN) == [0, 1], "the first job's traces")
    assert not any(row.name == "trace" for window in cluster.stored(SLOW) for row in window.sources)
    cluster.run(SLOW, "trace")  # a user's reach is their own job
    wait_until(lambda: traces(SLOW) == [0, 1], "the second job's traces")
    assert traces(EVEN) == [0, 1]


def test_the_dashboard_counts_the_steps_of_one_job_once(cluster):
    query = cluster.prometheus.query
    for job in (SLOW, EVEN):
        rows = query(dict(dashboard_queries(job.id, job.user))["Step time by rank"])
        assert {(row["metric"]["host"], row["metric"]["rank"]) for row in rows} == set(
            zip(job.hosts, "01", strict=True)
        )
        assert len(query(f'opprofd_steps_total{{training_job="{job.id}"}}')) == 2


@BOTH_WAYS
def test_neither_user_learns_anything_of_the_other(cluster, own, other):
    recording = cluster.folder / f"{own.user}.opprof"
    cluster.run(own, "export", "-o", recording)
    windows = [window for _, window in load([str(recording)]).windows()]
    assert {window.process.pid for window in windows} == {rank.pid for rank in cluster.ranks[own]}
    seen = [cluster.run(own, command, "--json").stdout for command in ("jobs", "dump")]
    seen += [str(windows), cluster.scrape(1, own)]
    with cluster.client(1, own) as client:
        seen += map(str, (client.attachments(), client.processes(), client.digests(), next(client.stream())))
        pids = [rank.pid for rank in cluster.ranks[other]]
        assert not any(list(client.recent_windows(name, pids)) for name in cluster.attachments[other])
    assert (uuid_of(0) in "".join(seen)) == (own is EVEN)
    for text in seen:
        assert own.script in text
        assert not any(
            secret in text for secret in (other.script, f'"{other.id}"', *cluster.attachments[other])
        )

    # The other's job is answered like one that does not exist.
    for command in ("report", "detach"):
        answers = [cluster.run(own, command, "--job", name, code=None) for name in (other.id, "999")]
        assert answers[0].returncode == answers[1].returncode != 0
        assert answers[0].stderr.replace(other.id, "999") == answers[1].stderr


def test_an_ended_jobs_history_is_whole_after_a_daemon_restarts(cluster):
    query, of_job = cluster.prometheus.query, f'training_job="{SLOW.id}"'
    assert len(query(f'count_over_time(ALERTS{{{of_job},alertstate="firing"}}[1h])')) == 1
    for rank in cluster.ranks[SLOW]:
        rank.tell("stop")
    assert all(rank.finish(silent=False).endswith("done\n") for rank in cluster.ranks[SLOW])
    wait_until(lambda: sum(window.ended for window in cluster.stored(SLOW)) == 2, "the last windows")
    before = cluster.stored(SLOW)
    wait_until(lambda: not query(f'{{__name__=~"opprofd_.+",{of_job}}}'), "the job's series to end")
    cluster.daemons[1].process.kill()
    cluster.daemons[1].process.wait()
    cluster.daemons[1] = cluster.serve(1)

    recording = cluster.folder / "ended.opprof"
    cluster.run(SLOW, "export", "--job", SLOW.id, "-o", recording)
    after = [window for _, window in load([str(recording)]).windows()]
    for host in SLOW.hosts:
        numbers = [window.sequence for window in after if window.host == host]
        assert numbers == [window.sequence for window in before if window.host == host] and numbers[0] == 1
    assert sum(row.samples for w in after for row in w.sources) == sum(
        r.samples for w in before for r in w.sources
    )
    report = cluster.json(SLOW, "diagnose", "--job", SLOW.id, code=3)
    assert ("straggler", 1) in [(row["kind"], row["rank"]) for row in report["findings"]]
    listed = cluster.json(None, "jobs")["jobs"]
    assert {job["id"]: (job["running"], job["nodes"]) for job in listed} == {
        SLOW.id: (False, SLOW.hosts),
        EVEN.id: (True, EVEN.hosts),
    }


def test_a_fault_that_ends_a_job_at_once_fires(cluster):
    assert all(rank.process.poll() is None for rank in cluster.ranks[EVEN])
    cluster.nvml.set(Gpu(), Gpu(xids=[79]))
    for rank in cluster.ranks[EVEN]:
        rank.kill()

    def faults():
        return [alert["labels"] for alert in cluster.prometheus.firing() if "gpu" in alert["labels"]]

    (labels,) = wait_until(faults, "the fault's alert")
    assert (labels["alertname"], labels["host"], labels["gpu"]) == ("GpuFault", "n2", uuid_of(1))
