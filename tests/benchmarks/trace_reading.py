"""Reading and aggregating a large trace, against key_averages(): python -m tests.benchmarks.trace_reading

torch.profiler records a real trace, with shapes, and times its own table. The large trace is that one repeated,
with times and sequence numbers moved on. Each side runs in a process of its own and is timed in CPU time.

Then a real daemon takes a window of as many events from one job, while a client follows another job.
"""

import argparse
import itertools
import json
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

TIMES_FASTER = 10
MEMORY_RATIO = 4
GAP_RATIO = 1.5
QUIET_MESSAGES = 10
TRACED_STEPS = 10


def record(path, operators):
    import torch

    torch.set_num_threads(1)
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 4)
    optimizer = torch.optim.Adam(model.parameters())
    with torch.profiler.profile(record_shapes=True) as profiler:
        for _ in range(max(1, operators // 3000)):
            model(torch.randn(2, 8, 16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    profiler.export_chrome_trace(path)
    began = time.process_time()
    profiler.key_averages()
    return {"seconds": time.process_time() - began}


def read(path, _):
    from opprofd.analysis.traces import read_trace, summarize

    began = time.process_time()
    events = read_trace(path)
    window = summarize(events)
    seconds = time.process_time() - began
    assert window.traced.calls and not window.traced.losses
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": seconds, "events": len(events), "peak_bytes": peak_bytes}


def repeat(source, target, copies):
    head, _, rest = source.read_bytes().partition(b'"traceEvents": [')
    records, _, tail = rest.rpartition(b"]")
    pieces = re.split(rb'(?:(?<="ts": )|(?<="Sequence number": )|(?<="id": ))(\d+)', records)
    numbers = [int(piece) for piece in pieces[1::2]]
    with open(target, "wb") as file:
        file.write(head + b'"traceEvents": [')
        for copy in range(copies):
            pieces[1::2] = [b"%d" % (number + copy * 10**9) for number in numbers]
            file.write(b"," * bool(copy) + b"".join(pieces))
        file.write(b"]" + tail)


def in_child(function, path, count=0):
    command = [sys.executable, "-m", __spec__.name, "--child", function.__name__, str(path), str(count)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def stream_gaps(events):
    """The longest gaps between one attachment's messages, before and while another's trace is taken and read."""
    from opprofd.client import Client
    from opprofd.protos.v1.service_pb2 import Settings
    from tests.support.jobs import Job, wait_until

    def follow(attachment):
        for _ in client.stream(attachment.id):
            arrivals.append(time.monotonic())

    def captures(attachment):
        for message in client.stream(attachment.id):
            for window in message.windows:
                assert not any(row.failed for row in window.sources if row.name == "trace"), window.sources
                yield from window.traced.capture_series

    def messages(count):
        wanted = len(arrivals) + count
        wait_until(lambda: len(arrivals) >= wanted, "the other stream")
        return wanted - 1

    def longest(times):
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    arrivals, jobs = [], [Job("numpy_loop.py"), Job("many_events.py", events // TRACED_STEPS)]
    try:
        with Client() as client:
            other = client.attach(jobs[0].pid)
            traced = client.attach(jobs[1].pid, Settings(trace={"on_request": True}))
            follower = threading.Thread(target=follow, args=[other], daemon=True)
            follower.start()
            settled, asked = messages(3), messages(QUIET_MESSAGES)
            client.trace(traced.id, steps=TRACED_STEPS)
            capture = next(captures(traced))
            client.events(capture.id)
            done = messages(2)
            client.detach_all()
            follower.join()
        for job in jobs:
            job.finish()
    finally:
        for job in jobs:
            job.kill()
    return longest(arrivals[settled : asked + 1]), longest(arrivals[asked : done + 1]), capture.events


def report_stream(events):
    quiet_s, busy_s, events = stream_gaps(events)
    verdict = "met" if busy_s < GAP_RATIO * quiet_s else "missed"
    print(
        f"longest gap in another attachment's stream: {busy_s:.2f} s while {events:,} events were read, "
        f"{quiet_s:.2f} s before (target under {GAP_RATIO} times): {verdict}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--baseline-events", type=int, default=100_000)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        name, path, count = options.child
        print(json.dumps({"record": record, "read": read}[name](path, int(count))))
        return
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.json"), Path(folder, "large.json")
        theirs = in_child(record, small, options.baseline_events)
        theirs["events"] = in_child(read, small)["events"]
        repeat(small, large, -(-options.events // theirs["events"]))
        ours, size = in_child(read, large), large.stat().st_size
    for name, run in ("key_averages()", theirs), ("read_trace + summarize", ours):
        run["us"] = 1e6 * run["seconds"] / run["events"]
        print(f"{name:24}{run['events']:>11,} events {run['seconds']:7.2f} s {run['us']:7.2f} us an event")
    speed, memory = theirs["us"] / ours["us"], ours["peak_bytes"] / size
    print(
        f"{speed:.1f} times as fast (target {TIMES_FASTER}): {'met' if speed >= TIMES_FASTER else 'missed'}"
    )
    print(
        f"peak memory {ours['peak_bytes'] / 1e6:.0f} MB, {memory:.2f} times the file's {size / 1e6:.0f} MB "
        f"(target under {MEMORY_RATIO}): {'met' if memory < MEMORY_RATIO else 'missed'}"
    )
    report_stream(options.events)


if __name__ == "__main__":
    main()
