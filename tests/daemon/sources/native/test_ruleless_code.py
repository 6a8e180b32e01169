"""Operators that spend their time in assembly with no unwind rules, whatever the processor would pick."""

import pytest

from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_DEGRADED
from tests.support.native import METHODS, Sampling, need_method


def sampled(start_job, hazards, function, method):
    need_method(method)
    job = start_job("native_hazards.py", "named_function", hazards, function)
    with Sampling(job.pid, method, 1000) as sampling:
        sampling.take(500)
    job.finish()
    return sampling


@pytest.mark.parametrize("method", METHODS)
def test_code_that_takes_the_frame_pointer_is_charged_to_its_caller(start_job, hazards, method):
    assert sampled(start_job, hazards, "cblas_saxpy", method).share("cblas_saxpy") > 0.8


def test_ptrace_sees_past_a_frame_of_80_kib(start_job, hazards):
    assert sampled(start_job, hazards, "cblas_sdot", "ptrace").share("cblas_sdot") > 0.8


def test_perf_cannot_and_names_the_library_and_the_remedy(start_job, hazards):
    sampling = sampled(start_job, hazards, "cblas_sdot", "perf")
    assert sampling.share("(in libhazards)") > 0.8
    assert any(
        status.state == SOURCE_STATE_DEGRADED and "--force-ptrace" in status.remedy
        for status in sampling.statuses
    )
