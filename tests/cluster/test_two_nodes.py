"""A torchrun job on two nodes, each with its own daemon, watched over TLS and scraped by Prometheus."""

import contextlib
import json
import signal
import subprocess
from collections import Counter

import pytest

from opprofd.analysis.loading import load
from opprofd.client import Client, Credentials
from tests.support.cli import Served, opprofd, opprofd_json
from tests.support.jobs import Job, wait_until
from tests.support.needs import need_tool
from tests.support.network import JOB_ADDRESSES, NODE_ADDRESSES, Network
from tests.support.nvml import Gpu, StandIn
from tests.support.prometheus import dashboard_queries, monitored
from tests.support.running import Running

pytestmark = [pytest.mark.privileged, pytest.mark.external]


class Cluster:
    def __init__(self, stack, folder, keys, secured):
        self.stack, self.folder, self.keys, self.secured = stack, folder, keys, secured
        self.network = stack.enter_context(Network())
        self.watcher = self.network.inside(self.network.watcher)
        self.jobs = [self._start_rank(node) for node in (0, 1)]
        self.nvml = StandIn(folder, Gpu())
        self.daemons = [self.serve(node) for node in (0, 1)]
        for job in self.jobs:
            job.wait_for("ready")
        self.login = ["--tls-ca", keys / "ca.crt", "--token-file", keys / "control.token"]
        self.everywhere = ["--address", "10.77.[0-1].2:7878", *self.login]

    def _start_rank(self, node):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr {JOB_ADDRESSES[0]}"
        inside = self.network.inside(self.network.nodes[node])
        job = Job(
            "gloo_ranks.py",
            0,
            0.1,
            launcher=inside,
            python_args=torchrun.split(),
            env={"GLOO_SOCKET_IFNAME": "job"},
            ready=0,
        )
        self.stack.callback(job.kill)
        return job

    def serve(self, node):
        flags = [
            *self.secured,
            "--listen",
            "0.0.0.0:7878",
            "--metrics",
            "0.0.0.0:7879",
            "--allow-trace",
            "--host-name",
            f"n{node}",
        ]
        inside = self.network.inside(self.network.nodes[node])
        return self.stack.enter_context(
            Served(*flags, state_dir=self.folder / f"n{node}", launcher=inside, env=self.nvml.env)
        )

    def attach(self, *flags):
        for job, address in zip(self.jobs, NODE_ADDRESSES, strict=True):
            opprofd(
                "attach",
                job.pid,
                "--background",
                "--address",
                address,
                *self.login,
                *flags,
                launcher=self.watcher,
            )

    def command(self, *args):
        return opprofd(*args, *self.everywhere, launcher=self.watcher)

    @contextlib.contextmanager
    def top(self, recording):
        with Running(
            "top", "--jsonl", "--json", "-o", recording, *self.everywhere, launcher=self.watcher
        ) as top:
            top.wait_until(lambda: all(self._has_subscriber(node) for node in (0, 1)), "both streams")
            yield top

    def scrape(self, node):
        token = (self.keys / "read.token").read_text().strip()
        flags = ["-sSf", "--noproxy", "*", "--cacert", self.keys / "ca.crt", "--oauth2-bearer", token]
        url = f"https://{NODE_ADDRESSES[node]}:7879/metrics"
        return subprocess.check_output([*self.watcher, need_tool("curl"), *flags, url], text=True)

    def _has_subscriber(self, node):
        return f'opprofd_subscribers{{host="n{node}"}} 1' in self.scrape(node)

    def history(self, node, since_ns):
        with Client(self.daemons[node].address, Credentials.from_files(self.keys / "read.token")) as client:
            return list(client.history(since_unix_ns=since_ns))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, keys, secured):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, tmp_path_factory.mktemp("cluster"), keys, secured)
        yield cluster
        for job in cluster.jobs:
            job.tell("stop")
        assert all(job.finish(silent=False).endswith("done\n") for job in cluster.jobs)


def hear_from(top, *hosts):
    """Waits for news from each of these hosts."""
    earlier = len(top.reports())

    def heard():
        return {p["host"] for report in top.reports()[earlier:] for p in report["processes"]} >= set(hosts)

    top.wait_until(heard, f"windows from {hosts}")


def identities(windows):
    return Counter((w.host, w.attachment_id, w.process.pid, w.sequence) for w in windows)


def test_one_table_loses_and_doubles_nothing_through_a_cut_link_and_a_killed_daemon(cluster, tmp_path):
    with cluster.top(tmp_path / "all.opprof") as top:
        cluster.attach()
        hear_from(top, "n0", "n1")
        dumped = json.loads(cluster.command("dump", "--json").stdout)
        assert {process["host"] for process in dumped["processes"]} == {"n0", "n1"}
        cluster.command("trace")
        top.wait_until(
            lambda: sum((r["tracing"] or {}).get("windows", 0) for r in top.reports()) == 2, "both traces"
        )

        cluster.network.set_link(1, up=False)
        top.wait_until(lambda: f"{NODE_ADDRESSES[1]}:7878 is down" in top.stderr, "the cut to show")
        hear_from(top, "n0")
        cluster.network.set_link(1, up=True)
        hear_from(top, "n1")

        cluster.daemons[0].process.kill()
        top.wait_until(lambda: f"{NODE_ADDRESSES[0]}:7878 is down" in top.stderr, "the death to show")
        cluster.daemons[0] = cluster.serve(0)
        top.wait_until(lambda: f"{NODE_ADDRESSES[0]}:7878 is back" in top.stderr, "the restart")
        hear_from(top, "n0")

        cluster.command("detach", "--all")
        stored = cluster.history(0, 0) + cluster.history(1, 0)
        recorded = lambda: [window for _, window in load([str(tmp_path / "all.opprof")]).windows()]  # noqa: E731
        top.wait_until(lambda: len(recorded()) >= len(stored), "the last windows")
        top.finish(signal_number=signal.SIGINT)
        report = top.reports()[-1]

    assert identities(recorded()) == identities(stored)
    assert sum(row["samples"] for row in report["sources"]) == sum(
        s.samples for w in stored for s in w.sources
    )
    assert [(p["host"], p["rank"]) for p in report["processes"] if p["role"] == "trainer"] == [
        ("n0", 0),
        ("n1", 1),
    ]
    first, second = (capture for window in stored for capture in window.traced.capture_series)
    assert max(first.start_unix_ns, second.start_unix_ns) < min(
        c.start_unix_ns + c.duration_ns for c in (first, second)
    )


def test_prometheus_agrees_with_report_and_fills_the_dashboard(cluster, tmp_path):
    cluster.command("detach", "--all")
    with (
        monitored(tmp_path, cluster.keys, NODE_ADDRESSES, cluster.watcher) as prometheus,
        cluster.top(tmp_path / "all.opprof") as top,
    ):
        # After the duty cycle's one burst the counters stand still, so they can be compared exactly.
        cluster.attach("--every", "1h", "--for", "20s", "--trace")
        query = prometheus.query
        (job,) = wait_until(lambda: query("opprofd_job_ranks_seen == 2"), "the job's verdict")
        for title, expression in dashboard_queries(job["metric"]["training_job"], job["metric"]["user"]):
            top.wait_until(lambda expression=expression: query(expression), f"data for {title}")

        def agrees():
            rows = opprofd_json("report", tmp_path / "all.opprof")["operators"][:5]
            scraped = query("topk(5, sum by (operator) (opprofd_operator_self_seconds_total))")
            seconds = {row["metric"]["operator"]: float(row["value"][1]) for row in scraped}
            return len(rows) == 5 and seconds == pytest.approx(
                {row["name"]: row["sampled"]["self_ms"] / 1000 for row in rows}
            )

        top.wait_until(agrees, "PromQL's top operators to match the report's")
        subprocess.run(["promtool", "check", "metrics"], input=cluster.scrape(0), text=True, check=True)
        cluster.command("detach", "--all")
        wait_until(lambda: not query('{__name__=~"opprofd_.*",training_job!=""}'), "the job's series to end")
