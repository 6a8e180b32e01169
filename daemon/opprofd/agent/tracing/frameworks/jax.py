"""JAX: timed windows through XLA's profiler, which sees the whole process. It has no steps to count."""

from __future__ import annotations

import glob
import os
import sys
from typing import Any

from ..hooks.guard import TracingError
from .base import USERS_PROFILER, Framework, Options
from .cuda import cupti_refusal
from .profiler import Profiler, in_use


class Jax(Framework):
    name = "jax"
    needs = "jax._src.profiler"
    any_thread = True

    def watch(self) -> None:
        self.profiling = sys.modules[self.needs]
        self.xla = getattr(self.profiling, "_profiler", None) or self.profiling.xla_client.profiler
        self.session_class = self.xla.ProfilerSession
        yielding = self.guarded(lambda *_: self.listener.give_way(USERS_PROFILER))
        self.patches.wrap(self.xla, "ProfilerSession", yielding)

    def has_started(self) -> bool:
        return bool(self._backends())  # we must not be the ones to start a backend

    def uses_gpu(self, options: Options) -> bool:
        return options.gpu is True and self.on_gpu()

    def on_gpu(self) -> bool:
        return any(name in ("cuda", "gpu", "rocm") for name in self._backends())

    def profiler(self, options: Options) -> Profiler:
        return XlaProfiler(self, options)

    def _backends(self) -> list[str]:
        return list(sys.modules["jax._src.xla_bridge"]._backends)


class XlaProfiler(Profiler):
    def __init__(self, framework: Jax, options: Options) -> None:
        self._framework = framework
        self.gpu = framework.uses_gpu(options)
        if options.memory:
            self.caveat = "JAX's profiler does not record allocations by operator"

    def prepare(self) -> None:
        framework = self._framework
        if framework.profiling._profile_state.profile_session is not None:
            raise in_use()
        if framework.on_gpu():  # there its profiler always uses CUPTI, and tears it down at the end
            refusal = cupti_refusal(None) if self.gpu else "JAX on a GPU is traced only when asked"
            if refusal:
                raise TracingError(refusal, "" if self.gpu else "add --trace-gpu")

    def start(self) -> None:
        xla = self._framework.xla
        settings = xla.ProfileOptions()
        settings.python_tracer_level = 0  # it would take over every thread's sys.setprofile
        settings.enable_hlo_proto = False
        self._session: Any = self._framework.session_class(settings)

    def stop(self, started: bool) -> None:
        if started:
            self._result = self._session.stop()

    def release(self) -> None:
        self._session = self._result = None  # the session stops when it is dropped

    def save(self, folder: str) -> str:
        self._session.export(self._result, folder)
        found = glob.glob(os.path.join(glob.escape(folder), "plugins", "profile", "*", "*.trace.json.gz"))
        if not found:
            raise TracingError("JAX's profiler wrote no trace")
        return found[0]
