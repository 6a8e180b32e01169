"""`report` on ten minutes of one 64-rank job, through eight daemons whose history also holds other jobs.

The daemons are real. Their history is made from stored recordings of the diagnosis suite: each rank is a Hugging Face
trainer with four DataLoader workers, and its windows are as long as after an attachment's first minute.
"""

import argparse
import itertools
import json
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil

from opprofd.analysis.window import end_unix_ns, process_key
from opprofd.analysis.window.merge import merge_all
from opprofd.analysis.window.sequences import shift_clock
from opprofd.analysis.window.stacks import decode_stacks
from opprofd.common.units import MS, SECOND
from opprofd.daemon.attachment.schedule import LATE_INTERVAL_NS
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, ROLE_WORKER
from opprofd.protos.v1.verdict_pb2 import OUTCOME_NO_BOTTLENECK, Verdict
from tests.benchmarks.measuring import tree_cpu_s, verdict
from tests.diagnosis import stored
from tests.support.cli import opprofd
from tests.support.made_history import copied, of_job, serve_history, store

NODES, RANKS_EACH, WORKERS_EACH = 8, 8, 4
MINUTES, MOST_S = 10, 10
TRAINER, WORKER = "hugging_face", "slow_worker_on_one_rank"
MODELS = 23
"""Different windows of each kind. With only a few, compressing them would be too easy."""
JOB = "4711"
SINCE_S, UNTIL_S = 63, 63 + 60 * MINUTES  # no window ends near these
AHEAD_NS = 500 * MS
"""Of each daemon's clock, so that the client has to shift every window, as on a cluster."""


def joined(windows, duration_ns):
    """One window from consecutive ones, which unlike a merge keeps their series."""
    window = merge_all(windows)
    stacks = {stack: index for index, stack in enumerate(decode_stacks(window.stack_table))}
    for part in windows:
        own = decode_stacks(part.stack_table)
        window.python.stack_series.extend(stacks[own[index]] for index in part.python.stack_series)
        window.python.series_duration_ns += part.python.series_duration_ns
        for loop in part.steps.loops:
            same = next(one for one in window.steps.loops if (one.unit, one.inner) == (loop.unit, loop.inner))
            same.times.run_series.extend(loop.times.run_series)
    window.python.series_start_unix_ns = window.start_unix_ns
    window.duration_ns, window.last, window.ended = duration_ns, False, False
    del window.spans[:]
    return window


def models(name, role, duration_ns):
    """Windows of that length, each from other windows of a recorded process."""
    recorded = [window for window in stored.read(name) if window.process.role == role]
    own = [window for window in recorded if process_key(window) == process_key(recorded[-1])][1:-1]
    count = max(round(duration_ns * len(own) / sum(window.duration_ns for window in own)), 1)
    chance = random.Random(name)
    return [joined(chance.choices(own, k=count), duration_ns) for _ in range(MODELS)]


def replayed(models, job, node, pid, rank, parent_pid, start_ns, minutes):
    length_ns = models[0].duration_ns
    for number in range(minutes * 60 * SECOND // length_ns):
        window = of_job(copied(models[(number + pid) % len(models)]), job, host=f"n{node}")
        shift_clock(window, start_ns + number * length_ns - window.start_unix_ns)
        window.attachment_id, window.sequence = f"{job}-{node}", (number + 1) * length_ns // LATE_INTERVAL_NS
        process = window.process
        for row in (*window.python.stacks, *window.host_figures.threads, *window.waits, *window.native.lines):
            row.tid = pid if row.tid == process.pid else row.tid
        process.pid, process.parent_pid, process.rank, process.world_size = (
            pid,
            parent_pid,
            rank,
            NODES * RANKS_EACH,
        )
        yield window


def fill(folder, node, start_ns):
    """The job's ten minutes lie within its twelve. Beside it runs another, and a hundred short ones came before."""
    trainer, worker = (
        models(TRAINER, ROLE_TRAINER, LATE_INTERVAL_NS),
        models(WORKER, ROLE_WORKER, 2 * LATE_INTERVAL_NS),
    )
    windows = list(replayed(trainer, "4712", node, 900, node, 1, start_ns, MINUTES + 2))
    for number in range(100):
        earlier_ns = start_ns - (100 - number) * 60 * SECOND
        windows += itertools.islice(
            replayed(trainer, str(4000 + number), node, 10_000 + number, node, 1, earlier_ns, 1), 3
        )
    for local in range(RANKS_EACH):
        pid, rank = 1000 + 10 * local, node * RANKS_EACH + local
        windows += replayed(trainer, JOB, node, pid, rank, 1, start_ns, MINUTES + 2)
        for number in range(1, WORKERS_EACH + 1):
            windows += replayed(worker, JOB, node, pid + number, rank, pid, start_ns, MINUTES + 2)
    store(folder / f"n{node}", windows, Verdict(outcome=OUTCOME_NO_BOTTLENECK), ahead_ns=AHEAD_NS)
    asked = [
        w
        for w in windows
        if w.process.job.id == JOB and SINCE_S < (end_unix_ns(w) - start_ns) / SECOND <= UNTIL_S
    ]
    return (
        len(asked),
        sum(w.ByteSize() for w in asked),
        sum(row.self_ns for w in asked for row in w.native.operators),
    )


def measure(folder, expected):
    windows, size, operators_ns = map(sum, zip(*expected, strict=True))
    print(f"the ten minutes hold {windows:,} windows of {size / 1e6:.0f} MB")
    (folder / "token").write_text("benchmark-token-0123456789")
    token = "--token-file", folder / "token"

    def serve(node):
        flags = *token, "--host-name", f"n{node}"
        return serve_history(folder / f"n{node}", *flags, listen="127.0.0.1:0", ahead_ns=AHEAD_NS)

    with ExitStack() as stack, ThreadPoolExecutor(NODES) as pool:
        daemons = [stack.enter_context(daemon) for daemon in pool.map(serve, range(NODES))]
        address = "--address", ",".join(daemon.address for daemon in daemons)

        def cpu_s():
            own = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            return own, sum(tree_cpu_s(psutil.Process(daemon.pid)) for daemon in daemons)

        before, began_s = cpu_s(), time.monotonic()
        result = opprofd(
            "report", "--json", "--job", JOB, "--since", SINCE_S, "--until", UNTIL_S, *address, *token
        )
        wall_s = time.monotonic() - began_s
        client_s, daemons_s = (after - earlier for earlier, after in zip(before, cpu_s(), strict=True))
    report = json.loads(result.stdout)
    roles = [process["role"] for process in report["processes"]]
    whole = sum(row["sampled"]["self_ms"] for row in report["operators"]) * MS / operators_ns
    is_whole = roles.count("trainer") == NODES * RANKS_EACH and abs(whole - 1) < 1e-9
    print(f"it read {len(roles)} processes, and {whole:.1%} of their operators' time")
    print(f"CPU time: {client_s:.1f} s in the client, and {daemons_s:.1f} s in the daemons together")
    figure = (
        f"report on {MINUTES} minutes of {roles.count('trainer')} ranks: {wall_s:.1f} s (goal: {MOST_S} s)"
    )
    verdict(figure, wall_s < MOST_S and is_whole)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="opprofd-benchmark-") as name, ProcessPoolExecutor() as pool:
        folder, start_ns = Path(name), time.time_ns() - 3600 * SECOND
        os.environ["XDG_STATE_HOME"] = name
        measure(folder, list(pool.map(fill, [folder] * NODES, range(NODES), [start_ns] * NODES)))


if __name__ == "__main__":
    main()
