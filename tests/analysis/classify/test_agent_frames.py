"""The agent does not show in a job's sampled stacks."""

import json

from opprofd.analysis.classify.agent import TRACING
from opprofd.analysis.window.stacks import Frame
from opprofd.daemon.sources.python.formats import parse_record
from opprofd.daemon.sources.python.snapshot import take_snapshot
from opprofd.daemon.targets.target import Target
from tests.support.agent import visit, wait_until_dormant


def test_samples_hold_neither_its_thread_nor_its_frames():
    agent = "<memory>/opprofd/agent/"
    files = ["a.py", "<frozen opprofd>", "b.py", agent + "tracing/lines.py", agent + "lifecycle.py"]
    frames = [{"name": "f", "file": file} for file in files] + [{"name": f"thread ({n})"} for n in (1, 2)]
    samples = [[5, 0, 1, 2], [5, 0, 3, 2], [6, 4, 2]]
    (thread,) = parse_record(
        json.dumps({"shared": {"frames": frames}, "profiles": [{"samples": samples}]}).encode()
    )
    first, second = Frame("f", "a.py", 0), Frame("f", "b.py", 0)
    assert thread.stacks == [(first, second), (first, TRACING)]


def test_a_dump_does_not_hold_its_thread(start_job):
    job = start_job("agent_host.py")
    visit(job.pid)
    wait_until_dormant(job.pid)
    assert len(take_snapshot(Target(job.pid))) == 1
    job.finish()
