"""The cost and the error of sampled operators: `python -m tests.benchmarks.operators [--samples N]`."""

import argparse
import statistics
import time
from unittest import mock

from opprofd.daemon.sources.native import check
from opprofd.daemon.sources.native.perf import sampler as perf_sampler
from opprofd.daemon.sources.native.ptrace.sampler import PtraceSampler
from opprofd.daemon.sources.native.sampler import SampleSink
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from tests.support.jobs import Job
from tests.support.native import Sampling, compare_with_profiler, distance

MODELS = ("transformer", "conv", "lstm", "tiny")
TARGETS = {"unwind_us": 100, "pause_p99_ms": 5} | {
    f"error_{model}": 0.12 if model == "tiny" else 0.06 for model in MODELS
}
_WINDOW_S = 2


def figures(samples=5000, seconds=6, models=("transformer", "tiny")):
    """`{method: {name: figure}}`, for "ptrace" and, where it is allowed, "perf".

    The names are `first_window_ms`, `unwind_us`, `cpu_percent` (of one busy thread's) and `error_MODEL`; for
    ptrace also `pause_median_ms`, `pause_p99_ms` and `pause_longest_ms`. Some have one of the `TARGETS`.
    """
    methods = ["perf", "ptrace"] if check(None).state == SOURCE_STATE_OK else ["ptrace"]
    found = {method: costs(method, seconds) for method in methods}
    for model in models:
        for method, error in errors(model, methods, samples).items():
            found[method][f"error_{model}"] = error
    return found


def costs(method, seconds, model="transformer"):
    """At 100 Hz, on a job that no other profiler is slowing."""
    unwinding_ns, pauses_ns = [], []

    def timed_read(sink, *snapshot, read=SampleSink.read):
        began_ns = time.thread_time_ns()
        sample = read(sink, *snapshot)
        unwinding_ns.append(time.thread_time_ns() - began_ns)
        return sample

    def noted_take(taker, note, stack, take=PtraceSampler.take):
        pauses_ns.extend(filter(None, [note.pause_ns]))
        take(taker, note, stack)

    job = Job("profiled_steps.py", model, "unprofiled")
    try:
        with (
            mock.patch.object(SampleSink, "read", timed_read),
            mock.patch.object(PtraceSampler, "take", noted_take),
            Sampling(job.pid, method, hz=100) as sampling,
        ):
            time.sleep(0.7)
            first = sampling.collect()
            time.sleep(seconds / 2)
            sampling.collect()
            unwinding_ns.clear()
            cost_ns, job_ns = _steady_ns(sampling, seconds)
        job.finish()
    finally:
        job.kill()
    found = {
        "first_window_ms": first.sources[0].cost_cpu_ns / 1e6,
        "unwind_us": statistics.mean(unwinding_ns) / 1e3,
        "cpu_percent": 100 * cost_ns / job_ns,
    }
    if pauses_ns:
        found["pause_median_ms"] = statistics.median(pauses_ns) / 1e6
        found["pause_p99_ms"] = statistics.quantiles(pauses_ns, n=100, method="inclusive")[-1] / 1e6
        found["pause_longest_ms"] = max(pauses_ns) / 1e6
    return found


def _steady_ns(sampling, seconds):
    """Our CPU time, the cutting of windows included, and the job's."""
    cost_ns = job_ns = 0
    for _ in range(max(round(seconds / _WINDOW_S), 1)):
        time.sleep(_WINDOW_S)
        began_ns = time.thread_time_ns()
        window = sampling.collect()
        cost_ns += time.thread_time_ns() - began_ns + window.sources[0].cost_cpu_ns
        job_ns += sum(row.self_ns for row in window.native.operators)
    return cost_ns, job_ns


def errors(model, methods, samples):
    """The total variation distance from torch.profiler, by method."""
    job = Job("profiled_steps.py", model)
    try:
        found = {
            method: distance(*compare_with_profiler(job, burst, method, samples)[1:])
            for burst, method in enumerate(methods)
        }
        job.finish(silent=False)
    finally:
        job.kill()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5000, help="for each distance")
    parser.add_argument("--seconds", type=float, default=6, help="for each cost")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=["transformer", "tiny"])
    parser.add_argument("--hide-kernel", action="store_true", help="use perf as it is without privilege")
    options = vars(parser.parse_args())
    if options.pop("hide_kernel"):
        mock.patch.object(perf_sampler, "may_sample_kernel", return_value=False).start()
    for method, found in figures(**options).items():
        for name, figure in found.items():
            target = TARGETS.get(name)
            verdict = (
                "" if target is None else f"  (target {target}: {'met' if figure <= target else 'missed'})"
            )
            print(f"{method:8}{name:20}{figure:9.3f}{verdict}")


if __name__ == "__main__":
    main()
