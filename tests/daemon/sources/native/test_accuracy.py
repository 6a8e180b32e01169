"""Sampled operator shares against the framework's own profiler, on the same steps."""

import itertools
from pathlib import Path

import pytest

from tests.support.jobs import Job
from tests.support.native import METHODS, compare_with_profiler, distance, need_method
from tests.support.needs import need_module, need_root

MODELS = ["transformer", "conv", "lstm", pytest.param("paddle", marks=pytest.mark.matrix)]


def mkl_outran_perf(sampling):
    """How much stack MKL takes depends on the kernels that it picks, so the samples must show it too."""
    processor = Path("/proc/cpuinfo").read_text()
    lost = sum(sampling.share(name) for name in sampling.self_ns if name.startswith("(in libmkl"))
    return "GenuineIntel" in processor and "avx512f" in processor and lost > 0.03


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    need_module("paddle" if request.param == "paddle" else "torch")
    job = Job("profiled_steps.py", request.param)
    try:
        yield request.param, job, itertools.count()
        job.finish(silent=False)
        assert not [
            line for line in job.stderr.splitlines() if "USDT" not in line
        ]  # torch's profiler says so
    finally:
        job.kill()


@pytest.mark.parametrize("method", METHODS)
def test_shares_agree_with_the_frameworks_profiler(model, method, request):
    name, job, bursts = model
    need_method(method)
    if method == "perf":
        need_root()  # without it, page faults inside operators go to the row "(kernel)"
    sampling, ours, theirs = compare_with_profiler(job, next(bursts), method, samples=5000)
    print(f"{name} by {method}: total variation distance {distance(ours, theirs):.3f}")
    assert {status.method for status in sampling.statuses} == {method}
    pauses = sum(status.pauses.count for status in sampling.statuses)
    assert pauses >= sampling.samples if method == "ptrace" else pauses == 0
    if (name, method) == ("paddle", "perf") and mkl_outran_perf(sampling):
        reason = "on Intel's AVX-512, Paddle's MKL takes about 80 KiB of stack, and perf can copy 64"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    assert distance(ours, theirs) <= 0.08
    assert sum(status.failed for status in sampling.statuses) < 0.02 * sampling.samples
