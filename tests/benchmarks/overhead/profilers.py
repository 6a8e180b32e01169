"""The profilers that are compared. Each is a context in which it watches a twin, and checks that it really did."""

import contextlib
import os
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import threading
from functools import partial
from pathlib import Path

from opprofd.client import Collector, make_settings
from opprofd.protos.v1.service_pb2 import Settings
from opprofd.protos.v1.tracing_pb2 import TraceSettings
from tests.benchmarks.overhead.twins import train_until
from tests.support.jobs import PATIENCE_S

ON_REQUEST = Settings(trace=TraceSettings(on_request=True))
_PEER_HZ = 100  # py-spy's default


class Attached:
    """A real attachment, and the windows that its subscriber has had so far."""

    def __init__(self, client, twin, settings):
        self.id = client.attach(twin.pids, settings).id
        self.windows = []
        self._reader = threading.Thread(target=self._read, args=(client.stream(self.id),), daemon=True)
        self._reader.start()

    def _read(self, messages):
        for message in messages:
            self.windows += message.windows

    def statuses(self, name):
        return [status for window in self.windows for status in window.sources if status.name == name]

    @property
    def totals(self):
        """A window for each process."""
        collector = Collector()
        for window in self.windows:
            collector.add_window(window)
        return collector.totals.windows()

    @property
    def methods(self):
        return sorted({status.method for status in self.statuses("native")} - {""})

    def wait_for_end(self):
        self._reader.join(PATIENCE_S)


@contextlib.contextmanager
def attached(client, twin, settings):
    attachment = Attached(client, twin, settings)
    try:
        yield attachment
    finally:
        client.detach(attachment.id)
        attachment.wait_for_end()


@contextlib.contextmanager
def opprofd(settings, client, twin):
    """From the end of its short first interval, so that any 2 s hold the work of one whole window."""
    traces = settings.HasField("trace")
    with attached(client, twin, settings) as attachment:
        train_until(
            twin,
            lambda _: attachment.windows and (not traces or all(twin.call("is_hooked"))),
            "the first window",
        )
        yield attachment
    for name in ("python", "native"):
        statuses = attachment.statuses(name)
        reasons = {status.reason for status in statuses}
        assert any(status.samples for status in statuses), f"the {name} source took no samples: {reasons}"
    assert not traces or any(window.steps.counted.count for window in attachment.windows), "no step counted"


def find_program(name):
    return shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


@contextlib.contextmanager
def _peer(arguments, _client, twin, started=None):
    """`started(log, output)` tells that it is sampling. Without it, the start is measured too."""
    name, *options = arguments
    with tempfile.TemporaryDirectory(prefix="opprofd-peer-") as folder:
        runs = []
        try:
            for pid in twin.pids:
                log, output = Path(folder, f"{pid}.log"), Path(folder, str(pid))
                command = [find_program(name), *options, "--output", output, "--pid", str(pid)]
                with open(log, "wb") as file:
                    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
                runs.append((process, log, output))
            if started:
                _wait_for_peers(twin, runs, started)
            yield None
            _wait_for_peers(twin, runs, started or _says_started)  # it cannot be interrupted sooner
        finally:
            _interrupt([process for process, _, _ in runs])
        for _, log, output in runs:
            saw_job = output.exists() and b"benchmarked.py" in output.read_bytes()
            assert saw_job, f"{name} saw nothing: {log.read_text()}"


def _wait_for_peers(twin, runs, started):
    def ready(_rows):
        return all(process.poll() is not None or started(log, output) for process, log, output in runs)

    train_until(twin, ready, "a peer to start")


def _interrupt(processes):
    for process in processes:
        process.send_signal(signal.SIGINT)
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE_S)
        process.kill()
        process.wait()


def _says_started(log, _output):
    return b"Sampling process" in log.read_bytes()


def _has_written(_log, output):
    return output.exists() and output.stat().st_size > 0


@contextlib.contextmanager
def _torch_profiler(_client, twin):
    twin.call("start_profiler")
    yield None
    twin.call("stop_profiler", False)


_PY_SPY = ["py-spy", "record", "--format", "raw", "--rate", str(_PEER_HZ)]
PROFILERS = {
    "control": lambda _client, _twin: contextlib.nullcontext(),
    "opprofd": partial(opprofd, make_settings()),
    "opprofd by ptrace": partial(opprofd, make_settings(force_ptrace=True)),
    "opprofd between windows": partial(opprofd, ON_REQUEST),
    "py-spy --nonblocking": partial(_peer, [*_PY_SPY, "--nonblocking"], started=_says_started),
    "py-spy": partial(_peer, _PY_SPY, started=_says_started),
    "py-spy --native": partial(_peer, [*_PY_SPY, "--native"]),
    "Austin": partial(_peer, ["austin", "--interval", f"{1000 // _PEER_HZ}ms"], started=_has_written),
    "torch.profiler always on": _torch_profiler,
}


def installed(names):
    return [name for name in names if name != "Austin" or find_program("austin")]
