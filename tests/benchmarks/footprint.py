"""What `attach` costs for one process at default rates: time to the first table, CPU and memory."""

import compileall
import contextlib
import os
import pty
import select
import statistics
import subprocess
import sys
import tempfile
import termios
import time

import psutil

from tests.benchmarks.measuring import tree_cpu_s, verdict
from tests.support.cli import OPPROFD
from tests.support.jobs import JOBS, Job

STARTS = 5
LOADED_S = 5
STEADY_S = 60
MOST_BRISK_CORES, MOST_CORES = 0.05, 0.03
_ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
_JOBS = {"MLP": ["torch_mlp.py"], "small transformer": ["gloo_ranks.py", 0, 0]}


@contextlib.contextmanager
def attached(pid):
    """`attach` on an 80x24 terminal. Yields the process, and a function that reads the screen for a while."""
    terminal, its_end = pty.openpty()
    termios.tcsetwinsize(its_end, (24, 80))
    with tempfile.TemporaryDirectory() as state:
        environment = {**os.environ, "XDG_STATE_HOME": state, "TERM": "xterm"}
        process = subprocess.Popen(
            [*OPPROFD, "attach", str(pid)],
            stdin=its_end,
            stdout=its_end,
            stderr=its_end,
            env=environment,
            start_new_session=True,
        )

        def read(seconds):
            return os.read(terminal, 65536) if select.select([terminal], [], [], seconds)[0] else b""

        try:
            yield psutil.Process(process.pid), read
        finally:
            process.terminate()
            while process.poll() is None:
                read(0.1)
            os.close(terminal)
            os.close(its_end)


def first_table_s(pid):
    began, screen = time.monotonic(), b""
    with attached(pid) as (_, read):
        while not (b"aten::" in screen and b"YOUR CODE" in screen):
            screen += read(1)
        return time.monotonic() - began


def cpu_by_part_s(client):
    (daemon,) = client.children()
    own = {"client": sum(client.cpu_times()[:2]), "daemon": sum(daemon.cpu_times()[:2])}
    return {**own, "py-spy": tree_cpu_s(client) - sum(own.values())}


def use_during(client, read, seconds):
    """Cores by part, and the peak of summed RSS, which counts shared pages once for each process."""
    began, before, peak = time.monotonic(), cpu_by_part_s(client), 0
    while time.monotonic() < began + seconds:
        read(0.2)
        with contextlib.suppress(psutil.Error):
            members = [client, *client.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in members))
    after, elapsed_s = cpu_by_part_s(client), time.monotonic() - began
    return {part: (after[part] - before[part]) / elapsed_s for part in after}, peak


def use(pid, steady_s):
    """At the full pace of an attachment's first seconds, and once it has settled."""
    with attached(pid) as (client, read):

        def idle(seconds):
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                read(0.1)

        idle(LOADED_S)
        brisk = use_during(client, read, 10)
        return brisk, use_during(client, read, steady_s)


def start_up_s(command):
    def once():
        began = time.monotonic()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return time.monotonic() - began

    return statistics.median(once() for _ in range(15))


def help_figures():
    help_s, bare_s = start_up_s([*OPPROFD, "--help"]), start_up_s([sys.executable, "-c", ""])
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    log = subprocess.run([*OPPROFD, "--help"], env=environment, capture_output=True, text=True, check=True)
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.stderr.splitlines()}
    assert "opprofd" in packages, "the log of imports was not understood"
    return {
        "seconds": help_s,
        "ratio": help_s / bare_s,
        "heavy_imports": sorted(packages & {"grpc", "numpy"}),
    }


def job_figures(command, starts, steady_s):
    job = Job(*command, env=_ONE_RANK)
    try:
        waits = [first_table_s(job.pid) for _ in range(starts)]
        (brisk_cores, brisk_rss), (cores, rss) = use(job.pid, steady_s)
    finally:
        job.kill()
    return {
        "first_table_median_s": statistics.median(waits),
        "first_table_longest_s": max(waits),
        "cores": sum(cores.values()),
        "cores_by_part": cores,
        "brisk_cores": sum(brisk_cores.values()),
        "brisk_cores_by_part": brisk_cores,
        "rss_bytes": max(brisk_rss, rss),
    }


def figures(starts=STARTS, steady_s=STEADY_S):
    """{"help": help_figures(), "jobs": {name: job_figures()}}, as plain data."""
    for root in ("client", "daemon", "protos"):  # as pip does for an installation
        compileall.compile_dir(JOBS.parents[1] / root, quiet=1)
    return {
        "help": help_figures(),
        "jobs": {name: job_figures(command, starts, steady_s) for name, command in _JOBS.items()},
    }


def main():
    found = figures()
    seconds, ratio, heavy = (found["help"][key] for key in ("seconds", "ratio", "heavy_imports"))
    verdict(f"--help: {seconds * 1000:.0f} ms, {ratio:.1f} times a bare Python start", ratio <= 15)
    verdict(f"--help imports {' and '.join(heavy) or 'neither grpc nor numpy'}", not heavy)
    for name, job in found["jobs"].items():
        median_s, longest_s = job["first_table_median_s"], job["first_table_longest_s"]
        verdict(f"{name}: first table, median {median_s:.2f} s, longest {longest_s:.2f} s", longest_s <= 2)
        for key, when, most in (
            ("brisk_cores", "at first", MOST_BRISK_CORES),
            ("cores", "settled", MOST_CORES),
        ):
            parts = ", ".join(f"{part} {cores:.2%}" for part, cores in job[f"{key}_by_part"].items())
            verdict(f"{name}: CPU {when}, {job[key]:.2%} of a core ({parts})", job[key] <= most)
        verdict(f"{name}: their memory, {job['rss_bytes'] / 1e6:.0f} MB", job["rss_bytes"] <= 200e6)


if __name__ == "__main__":
    main()
