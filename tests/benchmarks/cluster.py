"""One daemon under 8 ranks, 32 workers and 100 subscribers; one client under 1,024 replayed ranks; their verdicts."""

import argparse
import asyncio
import contextlib
import multiprocessing
import resource
import socket
import tempfile
import threading
import time
from pathlib import Path

import grpc
import psutil

from opprofd.analysis.loading import load
from opprofd.analysis.recording import RecordingWriter
from opprofd.analysis.window.parts import TABLES_ONLY, keep_parts
from opprofd.client import AsyncClient, Client, Credentials
from opprofd.common.units import SECOND
from opprofd.daemon.sources.base import Plan
from opprofd.protos.v1 import service_pb2, service_pb2_grpc
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from tests.benchmarks import job_verdicts
from tests.benchmarks.measuring import tree_cpu_s, verdict
from tests.support.cli import Served, opprofd_json
from tests.support.jobs import Job

RANKS, WORKERS_EACH, SUBSCRIBERS, NODES = 8, 4, 100, 128
WARM_UP_S, MEASURE_S = 60, 60


class CountingRelay:
    """Passes one TCP connection on to `address`, and counts the bytes that come back."""

    def __init__(self, address):
        self.received = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._relay, args=(int(address.rpartition(":")[2]),), daemon=True).start()

    def _relay(self, port):
        near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        threading.Thread(target=self._copy, args=(near, far, 0), daemon=True).start()
        self._copy(far, near, 1)

    def _copy(self, source, sink, weight):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.received += weight * len(data)
                sink.sendall(data)


async def measure_node(daemon, credentials, recording):
    relay, process = CountingRelay(daemon.address), psutil.Process(daemon.pid)
    received = [[] for _ in range(SUBSCRIBERS)]
    windows = []

    async def subscribe(index):
        async with AsyncClient(relay.address if index == 0 else daemon.address, credentials) as client:
            async for message in client.stream():
                received[index].append((message.sequence, message.dropped_windows))
                windows.extend(message.windows if index == 0 else ())

    tasks = [asyncio.create_task(subscribe(index)) for index in range(SUBSCRIBERS)]
    await asyncio.sleep(WARM_UP_S)
    windows.clear()
    began, cpu_s, wire = time.monotonic(), tree_cpu_s(process), relay.received
    await asyncio.sleep(MEASURE_S)
    elapsed = time.monotonic() - began
    cores, wire = (tree_cpu_s(process) - cpu_s) / elapsed, (relay.received - wire) / elapsed / RANKS
    for task in tasks:
        if not task.cancel():
            print(f"a subscriber ended early: {task.exception()!r}")
    await asyncio.gather(*tasks, return_exceptions=True)

    recording.add(windows)
    rates = []
    for pid in {window.process.pid for window in windows if window.process.role == ROLE_TRAINER}:
        own = [
            status for w in windows if w.process.pid == pid for status in w.sources if status.name == "python"
        ]
        rates.append(
            sum(status.samples for status in own) * SECOND / sum(status.duration_ns for status in own)
        )
    processes = len({window.process.pid for window in windows})
    verdict(f"daemon and py-spy, with {processes} processes: {cores:.1%} of a core", cores <= 0.4)
    figure = f"Python stacks of {len(rates)} ranks: {min(rates):.1f} to {max(rates):.1f} Hz"
    verdict(f"{figure} (goal: the default rate)", min(rates) >= 0.9 * Plan().python_hz)
    expected = set(received[0][3:-1])
    fed = sum(expected <= set(each) and not any(dropped for _, dropped in each) for each in received)
    verdict(f"subscribers that got every interval: {fed}", fed == SUBSCRIBERS and bool(expected))
    verdict(f"on the wire, workers included: {wire / 1000:.2f} KB/s for each rank", wire < 5000)


class Replay(service_pb2_grpc.ProfilerServiceServicer):
    """One node that sends recorded intervals as its own, at their real pace."""

    def __init__(self, node, intervals):
        self.node, self.intervals = node, intervals

    async def GetInfo(self, request, context):
        return service_pb2.GetInfoResponse(host=f"n{self.node}", unix_ns=time.time_ns())

    async def StreamWindows(self, request, context):
        context.set_compression(grpc.Compression.Gzip)
        began = time.monotonic() + 2 * self.node / NODES
        for index, windows in enumerate(self.intervals):
            message = service_pb2.StreamWindowsResponse(attachment_id=f"a{self.node}", windows=windows)
            for window in message.windows:
                keep_parts(window, frozenset(request.parts))
                window.host = f"n{self.node}"
                window.process.rank += RANKS * self.node
            await asyncio.sleep(began + length_s(self.intervals[:index]) - time.monotonic())
            yield message
        await asyncio.sleep(3600)


def length_s(intervals):
    return sum(windows[0].duration_ns for windows in intervals) / 1e9


def recorded_intervals(path):
    intervals = {}
    for _, window in load([str(path)]).windows():
        if window.process.role == ROLE_TRAINER:
            keep_parts(window, frozenset(TABLES_ONLY))
            intervals.setdefault(window.sequence, []).append(window)
    return list(intervals.values())


def serve_replays(path, addresses):
    async def serve():
        intervals, servers = recorded_intervals(path), [grpc.aio.server() for _ in range(NODES)]
        ports = []
        for node, server in enumerate(servers):
            service_pb2_grpc.add_ProfilerServiceServicer_to_server(Replay(node, intervals), server)
            ports.append(server.add_insecure_port("127.0.0.1:0"))
            await server.start()
        addresses.put(",".join(f"127.0.0.1:{port}" for port in ports))
        await asyncio.sleep(3600)

    asyncio.run(serve())


def measure_client(path):
    context = multiprocessing.get_context("spawn")
    addresses = context.Queue()
    server = context.Process(target=serve_replays, args=(path, addresses), daemon=True)
    server.start()
    intervals = recorded_intervals(path)
    sent = (
        NODES * sum(row.self_ns for windows in intervals for w in windows for row in w.native.operators) / 1e6
    )
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    report = opprofd_json("top", "--tables-only", "-d", length_s(intervals) + 4, "--address", addresses.get())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    server.kill()
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    merged = sum(row["sampled"]["self_ms"] for row in report["operators"]) / sent
    speed = length_s(intervals) / cpu_s
    figure = (
        f"{len(report['processes'])} ranks: {merged:.1%} merged, {speed:.1f} times as fast as they arrive"
    )
    verdict(figure, speed > 1 and abs(merged - 1) < 1e-9)


def measure_streams():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "token").write_text("benchmark-token-0123456789")
        credentials = Credentials.from_files(folder / "token")
        torchrun = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {RANKS}"
        job = Job(
            "gloo_ranks.py",
            WORKERS_EACH,
            0.2,
            python_args=torchrun.split(),
            env={"GLOO_SOCKET_IFNAME": "lo"},
            ready=RANKS,
        )
        try:
            with (
                Served("--token-file", folder / "token", listen="127.0.0.1:0") as daemon,
                Client(daemon.address, credentials) as client,
                RecordingWriter(folder / "node.opprof", is_latest=False) as recording,
            ):
                client.attach(job.pid)
                asyncio.run(measure_node(daemon, credentials, recording))
            job.finish(silent=False)
        finally:
            job.kill()
        measure_client(folder / "node.opprof")


def main():
    parts = {"streams": measure_streams, "verdicts": job_verdicts.main}
    parser = argparse.ArgumentParser("python -m tests.benchmarks.cluster", description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name, measure in parts.items():
        if only in (None, name):
            measure()


if __name__ == "__main__":
    main()
