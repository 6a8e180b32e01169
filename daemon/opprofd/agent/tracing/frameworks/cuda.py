"""Whether CUPTI is safe to use in this job, and the gate for Nsight."""

from __future__ import annotations

import ctypes

from ..hooks.guard import TracingError
from ..hooks.libraries import loaded
from .profiler import Profiler

_BROKEN_CUPTI_API = 130000
_OLDEST_CUDA = 12


def cupti_refusal(cuda_version: str | None, must_be_loaded: bool = False) -> str:
    """Why kernels should not be traced, or nothing. `cuda_version` is what the framework was built with."""
    major = (cuda_version or "").partition(".")[0]
    if major.isdigit() and int(major) < _OLDEST_CUDA:
        return f"GPU kernels are not traced, because CUPTI of CUDA {major} crashes jobs"
    cupti = loaded("libcupti.so")
    if cupti is None:
        return "GPU kernels are not traced, because CUPTI is not loaded in the job" if must_be_loaded else ""
    version = ctypes.c_uint32()
    if cupti.cuptiGetVersion(ctypes.byref(version)) != 0:
        return "GPU kernels are not traced, because CUPTI does not answer"
    if version.value == _BROKEN_CUPTI_API:
        return f"GPU kernels are not traced, because CUPTI API version {version.value} loses records"
    return ""


class NsightGate(Profiler):
    """Tells a profiler that the job already runs under when to capture. It records nothing itself."""

    records = False
    _capturing = False

    def prepare(self) -> None:
        for library, prefix in (("libcudart.so", "cudaProfiler"), ("libcuda.so", "cuProfiler")):
            self._library, self._prefix = loaded(library), prefix
            if self._library is not None:
                return
        raise TracingError("the job has not loaded CUDA, so Nsight has nothing to capture")

    def start(self) -> None:
        self._call("Start")
        self._capturing = True

    def stop(self, started: bool) -> None:
        self.release()

    def release(self) -> None:
        if self._capturing:
            self._capturing = False
            self._call("Stop")

    def _call(self, verb: str) -> None:
        status = getattr(self._library, self._prefix + verb)()
        if status != 0:
            raise TracingError(
                f"{self._prefix}{verb} failed with CUDA error {status}",
                "start the job under `nsys profile --capture-range=cudaProfilerApi --capture-range-end=repeat`",
            )
