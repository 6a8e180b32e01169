import asyncio
import subprocess
import sys

import psutil
import pytest

from opprofd.analysis.errors import NotFoundError, UnreachableError
from opprofd.client import AsyncClient, Client, Collector, make_settings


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


def test_the_client_needs_nothing_that_only_a_node_has():
    script = "import sys, opprofd.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not set(loaded.split()) & {"psutil", "pynvml", "numpy", "opprofd.daemon"}
