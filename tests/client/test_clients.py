import asyncio
import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from opprofd.client import AsyncClient, Client, Collector, aio, make_settings
from opprofd.common.errors import NotFoundError, UnreachableError, UsageError
from tests.support.cli import Served
from tests.support.jobs import wait_until
from tests.support.running import Running


def test_the_blocking_client_profiles_through_a_private_daemon(start_job):
    job = start_job("numpy_loop.py")
    with Client() as client:
        attachment = client.attach(job.pid, make_settings(duration=2))
        report = Collector(client.stream(attachment.id)).report()
    job.finish()
    assert report.lines[0].frame.function == "multiply"
    assert not psutil.pid_exists(client.daemon.pid)


def test_the_async_client_does_the_same(start_job):
    job = start_job("numpy_loop.py")

    async def profile():
        collector = Collector()
        async with AsyncClient() as client:
            attachment = await client.attach(job.pid)
            async for message in client.stream(attachment.id):
                collector.add(message)
                if message.sequence == 2:
                    assert (await client.dump(job.pid)).processes[0].process.pid == job.pid
                    assert await client.detach_all() == [attachment.id]
            assert await client.attachments() == []
            with pytest.raises(NotFoundError):
                await client.detach(attachment.id)
        return collector.report()

    assert asyncio.run(profile()).lines[0].frame.function == "multiply"
    job.finish()


def test_a_missing_daemon_is_named(tmp_path):
    with (
        Client("unix:/nonexistent/socket") as client,
        pytest.raises(UnreachableError, match="no daemon answers"),
    ):
        client.attachments()


def test_a_sockets_path_is_not_read_as_a_uri(monkeypatch):
    with tempfile.TemporaryDirectory(suffix="%41?#") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        with Client() as client:
            assert client.info().version
            assert client.address.startswith(f"unix:{folder}/")
            assert os.path.exists(client.address.removeprefix("unix:"))
    with pytest.raises(UsageError, match="comma"):
        Client(f"unix:{folder}/a,b")


def test_the_async_client_gives_up_on_the_events_of_a_daemon_that_is_frozen(monkeypatch):
    async def ask():
        async with AsyncClient() as client:
            await client.info()
            monkeypatch.setattr(aio, "CALL_TIMEOUT_S", 0.2)
            daemon = psutil.Process(client.daemon.pid)
            daemon.suspend()
            try:
                wait_until(lambda: daemon.status() == psutil.STATUS_STOPPED, "the daemon to stop")
                await asyncio.wait_for(client.events("any"), 30)
            finally:
                daemon.resume()

    with pytest.raises(UnreachableError):
        asyncio.run(ask())


def test_a_frozen_subscriber_keeps_its_place_for_the_daemons_own_timeout():
    impatient = (
        "import sys, opprofd.__main__, opprofd.daemon.api.server as server;"
        "server._PING_PERIOD_MS = server._PING_TIMEOUT_MS = 1000;"
        "del sys.argv[1 : sys.argv.index('serve')]; opprofd.__main__.main()"
    )
    flags = ("--metrics", "127.0.0.1:0", "--metrics-open")
    with (
        Served(*flags, launcher=[sys.executable, "-c", impatient]) as daemon,
        Running("top", "--jsonl", "--address", daemon.address) as top,
    ):
        top.wait_until(lambda: daemon.metric("opprofd_subscribers"), "it to subscribe")
        psutil.Process(top.pid).suspend()
        wait_until(
            lambda: not daemon.metric("opprofd_subscribers"), "its place", timeout=40
        )  # gRPC's is 60 s


def test_the_client_needs_nothing_that_only_a_node_has():
    script = "import sys, opprofd.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not set(loaded.split()) & {"psutil", "pynvml", "numpy", "sqlite3", "opprofd.daemon"}
