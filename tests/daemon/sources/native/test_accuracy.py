"""Sampled operator shares against the framework's own profiler, on the same steps."""

import itertools

import pytest

from tests.support.jobs import Job
from tests.support.native import METHODS, compare_with_profiler, distance, need_method
from tests.support.needs import need_module, need_root

MODELS = ["transformer", "conv", "lstm", pytest.param("paddle", marks=pytest.mark.matrix)]


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    need_module("paddle" if request.param == "paddle" else "torch")
    # On Intel's AVX-512, Paddle's MKL takes more stack than perf can copy: see test_ruleless_code.py.
    limits = {"MKL_ENABLE_INSTRUCTIONS": "AVX2"} if request.param == "paddle" else {}
    job = Job("profiled_steps.py", request.param, env=limits)
    try:
        yield request.param, job, itertools.count()
        job.finish(silent=False)
        assert not [
            line for line in job.stderr.splitlines() if "USDT" not in line
        ]  # torch's profiler says so
    finally:
        job.kill()


@pytest.mark.parametrize("method", METHODS)
def test_shares_agree_with_the_frameworks_profiler(model, method):
    name, job, bursts = model
    need_method(method)
    if method == "perf":
        need_root()  # without it, page faults inside operators go to the row "(kernel)"
    sampling, ours, theirs = compare_with_profiler(job, next(bursts), method, samples=5000)
    print(f"{name} by {method}: total variation distance {distance(ours, theirs):.3f}")
    assert distance(ours, theirs) <= 0.08
    assert sum(status.failed for status in sampling.statuses) < 0.02 * sampling.samples
    assert {status.method for status in sampling.statuses} == {method}
    pauses = sum(status.pauses.count for status in sampling.statuses)
    assert pauses >= sampling.samples if method == "ptrace" else pauses == 0
