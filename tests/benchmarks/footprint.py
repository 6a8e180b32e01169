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
STEADY_S = 30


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


def steady_use(pid):
    """Cores, and the peak of summed RSS, which counts shared pages once for each process."""
    with attached(pid) as (process, read):
        settled = time.monotonic() + 5
        while time.monotonic() < settled:
            read(0.1)
        began, cpu_s, peak = time.monotonic(), tree_cpu_s(process), 0
        while time.monotonic() < began + STEADY_S:
            read(0.2)
            with contextlib.suppress(psutil.Error):
                peak = max(
                    peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
                )
        return (tree_cpu_s(process) - cpu_s) / (time.monotonic() - began), peak


def start_up_s(command):
    def once():
        began = time.monotonic()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return time.monotonic() - began

    return statistics.median(once() for _ in range(15))


def measure(name, pid):
    waits = sorted(first_table_s(pid) for _ in range(STARTS))
    verdict(
        f"{name}: first table, median {statistics.median(waits):.2f} s, longest {waits[-1]:.2f} s",
        waits[-1] <= 2,
    )
    cores, rss = steady_use(pid)
    verdict(f"{name}: CPU of daemon, client and py-spy, {cores:.1%} of a core", cores <= 0.05)
    verdict(f"{name}: their memory, {rss / 1e6:.0f} MB", rss <= 200e6)


def main():
    for root in ("client", "daemon", "protos"):  # as pip does for an installation
        compileall.compile_dir(JOBS.parents[1] / root, quiet=1)
    help_s, bare_s = start_up_s([*OPPROFD, "--help"]), start_up_s([sys.executable, "-c", ""])
    verdict(
        f"--help: {help_s * 1000:.0f} ms, {help_s / bare_s:.1f} times a bare Python start",
        help_s <= 15 * bare_s,
    )
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, command in {"MLP": ["torch_mlp.py"], "small transformer": ["gloo_ranks.py", 0, 0]}.items():
        job = Job(*command, env=alone)
        try:
            measure(name, job.pid)
        finally:
            job.kill()


if __name__ == "__main__":
    main()
