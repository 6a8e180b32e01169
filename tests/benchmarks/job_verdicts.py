"""`jobs` and `top --metrics` under 1,024 ranks from 128 servers with TLS, as one job and as 16.

Each rank has a minute of a stored recording's windows, and one rank of each job is a straggler. The servers share
one process, so they work out no digests. Real ones do so all at once, and one's time is added to that of `jobs`.
"""

import contextlib
import functools
import multiprocessing
import random
import tempfile
import time
import urllib.request
from pathlib import Path

import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from opprofd.analysis.findings.digests import RECENT_NS
from opprofd.analysis.window import end_unix_ns
from opprofd.analysis.window.sequences import shift_clock
from opprofd.cli.job_metrics.rounds import PERIOD_S
from opprofd.protos.v1.digest_pb2 import Digest
from tests.benchmarks.measuring import tree_cpu_s, verdict
from tests.diagnosis import stored
from tests.support.cli import opprofd, opprofd_json
from tests.support.made_cluster import MadeAttachment, MadeDaemon, still_running
from tests.support.running import Running

NODES, EACH, LATE = 128, 8, 43
RECORDINGS = {"slow_worker_on_one_rank": "sampled", "fsdp": "FSDP with a trace"}


@functools.cache
def a_minute_of(name):
    windows = []
    while not windows or max(map(end_unix_ns, windows)) - windows[0].start_unix_ns < RECENT_NS:
        again = still_running(stored.read(name))
        by_ns = max(map(end_unix_ns, windows)) - min(w.start_unix_ns for w in again) if windows else 0
        for window in again:
            shift_clock(window, by_ns)
            window.sequence += len(windows)
            if windows:  # the budget would not allow a second trace so soon
                window.ClearField("traced")
        windows += again
    return windows


@functools.cache
def two_digests(name):
    return sorted(MadeAttachment(a_minute_of(name), "", "", {0: 0, 1: 1}, 2).digest().ranks, key=_rank)


def _rank(digest):
    return digest.process.rank


class Replayed(MadeAttachment):
    """It makes a rank's windows only when they are asked for."""

    def __init__(self, name, node, size):
        first = node * EACH % size
        self.name, self._made = name, {}
        super().__init__(a_minute_of(name), f"n{node}", str(node * EACH // size), {}, size)
        self.ranks = range(first, first + EACH)
        self._digest, noise = Digest(attachment_id=self.spec.id, job=self.spec.job), random.Random(node)
        for rank in self.ranks:
            self._digest.ranks.append(two_digests(name)[rank == LATE])
            own = self._digest.ranks[-1]
            own.process.rank, own.process.pid, own.process.world_size = rank, 100 * (rank + 1), size
            own.own_share += noise.gauss(0, 0.01)

    def digest(self):
        return self._digest

    def recent_windows(self, pids):
        for rank in (pid // 100 - 1 for pid in pids):
            if rank not in self._made:
                ranks, spec = {rank: int(rank == LATE)}, self.spec
                made = MadeAttachment(a_minute_of(self.name), spec.host, spec.job.id, ranks, self.world_size)
                self._made[rank] = list(made.recent_windows([100 * (rank + 1)]))
            yield from self._made[rank]


def serve(name, size, keys, addresses):
    tls = grpc.ssl_server_credentials([[(keys / f"server.{end}").read_bytes() for end in ("key", "crt")]])
    daemons = [MadeDaemon(f"n{node}", [Replayed(name, node, size)], tls=tls) for node in range(NODES)]
    addresses.put(",".join(daemon.address for daemon in daemons))
    time.sleep(3600)


@contextlib.contextmanager
def servers(name, size, keys):
    context = multiprocessing.get_context("spawn")
    addresses = context.Queue()
    process = context.Process(target=serve, args=(name, size, keys, addresses), daemon=True)
    process.start()
    try:
        yield ["--address", addresses.get(), "--tls-ca", keys / "ca.crt"]
    finally:
        process.kill()


def measure_node(name):
    """Returns the seconds that a daemon takes for a digest of 8 ranks, if nobody has asked of late."""
    node = MadeAttachment(a_minute_of(name), "n", "1", {rank: rank % 2 for rank in range(EACH)}, EACH)
    began_s = time.process_time()
    node.digest()
    return time.process_time() - began_s


def scrape(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as page:
        return [s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples]


def measure_metrics(label, flags, jobs):
    with Running("top", "--metrics", "127.0.0.1:0", "--metrics-open", *flags) as top:
        top.wait_until(lambda: "metrics on " in top.stderr, "its address")
        address, process = top.stderr.partition("metrics on ")[2].split()[0], psutil.Process(top.pid)

        def cpu_s_after(rounds):
            while not any(s.name.endswith("rounds_total") and s.value >= rounds for s in scrape(address)):
                time.sleep(1)
            return tree_cpu_s(process)

        round_s = -cpu_s_after(1) + cpu_s_after(2)
        current = [s.labels for s in scrape(address) if s.name == "opprofd_job_verdict" and s.value]
        status = Path(f"/proc/{top.pid}/status").read_text()
        peak_bytes = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    right = sum((row.get("kind"), row.get("rank")) == ("straggler", str(LATE)) for row in current)
    figure = f"{round_s:.2f} s of CPU a round of {PERIOD_S} s, {peak_bytes / 1e6:.0f} MB at most"
    met = round_s < PERIOD_S and peak_bytes < 1e9 and right == jobs
    verdict(f"top --metrics, {label}: {figure}, {right} of {jobs} stragglers named", met)


def measure_jobs(label, flags, jobs, digest_s):
    began_s, before = time.monotonic(), psutil.Process().cpu_times()
    listed = opprofd_json("jobs", *flags)["jobs"]
    wall_s, after = time.monotonic() - began_s, psutil.Process().cpu_times()
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    right = sum(f"for rank {LATE}," in str(job["verdict"]) for job in listed)
    figure = f"{wall_s:.2f} s ({cpu_s:.2f} s of CPU) + {digest_s:.2f} s for a node's digest"
    verdict(
        f"jobs, {label}: {figure}, {right} of {jobs} stragglers named",
        wall_s + digest_s < 3 and right == jobs,
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        opprofd("credentials", folder, "--host", "127.0.0.1")
        for name, kind in RECORDINGS.items():
            digest_s = measure_node(name)
            for jobs in (1, 16):
                size = NODES * EACH // jobs
                label = f"{jobs} x {size:,} ranks, {kind}"
                with servers(name, size, Path(folder)) as flags:
                    measure_metrics(label, flags, jobs)
                    measure_jobs(label, flags, jobs, digest_s)
