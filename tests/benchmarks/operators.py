"""The cost and the error of sampled operators: `python -m tests.benchmarks.operators [--samples N]`."""

import argparse
import statistics
import time
from unittest import mock

from opprofd.daemon.sources.native import check, perf_sampler, sampler
from opprofd.daemon.sources.native.ptrace_sampler import PtraceSampler
from opprofd.daemon.sources.native.unwind import unwind
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from tests.support.jobs import Job
from tests.support.native import Sampling, compare_with_profiler, distance

ERROR_TARGETS = {"transformer": 0.06, "conv": 0.06, "lstm": 0.06, "tiny": 0.12}


def show(what, value, unit="", target=None):
    verdict = "" if target is None else f"  (target {target}: {'met' if value <= target else 'missed'})"
    print(f"{what:58}{value:9.3f} {unit}{verdict}", flush=True)


def cost(method, seconds):
    """At the default rate, on a job that no other profiler is slowing."""
    unwinding_ns, pauses_ns = [], []

    def timed_unwind(space, snapshot):
        began_ns = time.thread_time_ns()
        stack = unwind(space, snapshot)
        unwinding_ns.append(time.thread_time_ns() - began_ns)
        return stack

    def noted_take(taker, note, stack, take=PtraceSampler.take):
        pauses_ns.extend(filter(None, [note.pause_ns]))
        take(taker, note, stack)

    job = Job("profiled_steps.py", "transformer", "unprofiled")
    try:
        with (
            mock.patch.object(perf_sampler if method == "perf" else sampler, "unwind", timed_unwind),
            mock.patch.object(PtraceSampler, "take", noted_take),
            Sampling(job.pid, method, hz=100) as sampling,
        ):
            time.sleep(0.7)
            first = sampling.collect()
            time.sleep(seconds / 2)
            sampling.collect()
            unwinding_ns.clear()
            time.sleep(seconds)
            steady = sampling.collect()
        job.finish()
    finally:
        job.kill()
    show(f"{method}: CPU for the first window, symbols included", first.sources[0].cost_cpu_ns / 1e6, "ms")
    show(f"{method}: unwinding a sample", statistics.mean(unwinding_ns) / 1e3, "us", 100)
    job_ns = sum(row.self_ns for row in steady.native.operators)
    show(
        f"{method}: our CPU time over the job's, at 100 Hz", 100 * steady.sources[0].cost_cpu_ns / job_ns, "%"
    )
    if pauses_ns:
        show(f"{method}: median pause", statistics.median(pauses_ns) / 1e6, "ms")
        show(f"{method}: 99th percentile pause", statistics.quantiles(pauses_ns, n=100)[-1] / 1e6, "ms", 5)


def error(model, methods, samples):
    job = Job("profiled_steps.py", model)
    try:
        for burst, method in enumerate(methods):
            _, ours, theirs = compare_with_profiler(job, burst, method, samples)
            what = f"{method}: distance from torch.profiler, {model}"
            show(what, distance(ours, theirs), target=ERROR_TARGETS[model])
        job.finish(silent=False)
    finally:
        job.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5000, help="for each distance")
    parser.add_argument("--seconds", type=float, default=6, help="for each cost")
    parser.add_argument("--models", nargs="*", choices=ERROR_TARGETS, default=["transformer", "tiny"])
    options = parser.parse_args()
    methods = ["perf", "ptrace"] if check(None).state == SOURCE_STATE_OK else ["ptrace"]
    for method in methods:
        cost(method, options.seconds)
    for model in options.models:
        error(model, methods, options.samples)


if __name__ == "__main__":
    main()
