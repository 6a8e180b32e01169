"""Attaches one daemon to one PyTorch job and detaches it, again and again."""

import time
from collections import Counter

import psutil

from opprofd.client import Client
from opprofd.common.settings import make_settings
from tests.soaks.growth import Readings, holdings, require_flat
from tests.soaks.trainee import Trainee, start_server
from tests.support.cli import Served
from tests.support.jobs import PATIENCE_S, wait_until

_PTRACE_EVERY = 3
# Pools start a thread, with its stack and arena, when calls happen to overlap. Allocators keep some slack.
ALLOWED = {
    "job: memory, MB": 1,
    "job: mappings": 4,
    "daemon: threads": 2,
    "daemon: mappings": 16,
    "daemon: memory, MB": 4,
}


def soak(cycles, traced, allowed=ALLOWED):
    """Returns what was sampled and captured. Any harm or growth is an AssertionError."""
    readings, seen, server = Readings(), Counter(), start_server()
    try:
        job = Trainee(server, 0)
        with Served("--allow-trace", "--history-size", "8MB") as daemon, Client(daemon.address) as client:
            for number in range(cycles):
                is_traced = number * traced % cycles < traced  # evenly spread, from the first on
                seen += _cycle(client, job, is_traced, force_ptrace=number % _PTRACE_EVERY == 1)
                _wait_for_rest(daemon, job)
                readings.add("job", holdings(job.pid))
                readings.add("daemon", holdings(daemon.pid))
                if number % 25 == 0:
                    print(f"cycle {number + 1:4}  {readings.latest()}", flush=True)
        job.finish()
        server.finish()
    finally:
        server.kill()
    print(f"\n{cycles} cycles left the job silent, and its losses identical to the bit. In all:")
    print(*(f"{count:8} {what}" for what, count in sorted(seen.items())), sep="\n")
    require_flat(readings.trends(allowed))
    return seen


def _cycle(client, job, is_traced, force_ptrace):
    """Lasts until each source has shown that it works."""
    tracing = {"trace": True, "trace_steps": 2} if is_traced else {}
    attachment = client.attach(job.pid, make_settings(force_ptrace=force_ptrace, **tracing))
    wanted = {"Python samples", "operator samples", *(["captures"] if is_traced else [])}
    seen, deadline = Counter(), time.monotonic() + PATIENCE_S
    for message in client.stream(attachment.id):
        for window in message.windows:
            seen += _evidence(client, window)
        if message.end_reason:
            assert message.end_reason == "detached", message.end_reason
        elif wanted and wanted <= seen.keys():
            client.detach(attachment.id)
            wanted = set()
        assert time.monotonic() < deadline, (seen, [window.sources for window in message.windows])
    assert not wanted, f"the stream ended with only {seen}"
    return seen + Counter({"traced cycles": is_traced})


def _evidence(client, window):
    captures = (
        window.traced.capture_series
        if any(op.name == "aten::addmm" for op in window.traced.operators)
        else ()
    )
    seen = Counter(
        {
            "Python samples": sum(row.samples for row in window.python.stacks if row.training),
            "operator samples": sum(row.samples for row in window.native.operators if "aten::" in row.name),
            "captures": sum(bool(client.events(capture.id)) for capture in captures),
        }
    )
    for status in window.sources:
        if status.name == "native":
            seen[f"native samples by {status.method}"] += status.samples
    return seen


def _wait_for_rest(daemon, job):
    wait_until(lambda: not job.in_window() and not job.hooked(), "the hooks to go")
    wait_until(lambda: not psutil.Process(daemon.pid).children(), "the daemon's helpers to end")
    job.wait_for_a_step()
