"""Which sources a job's processes get."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from opprofd.daemon.sources.base import Source
from opprofd.daemon.sources.host import HostSource
from opprofd.daemon.sources.native import NativeSource
from opprofd.daemon.sources.nvml import NvmlSource
from opprofd.daemon.sources.python import PythonSource
from opprofd.daemon.targets.target import Target
from opprofd.protos.v1.service_pb2 import Settings
from opprofd.protos.v1.tracing_pb2 import TraceSettings

if TYPE_CHECKING:
    from opprofd.daemon.sources.trace import JobTracer


class JobSources:
    def __init__(self, settings: Settings, store_events: Callable[[str, bytes], None]) -> None:
        self._settings = settings
        self._store_events = store_events
        self._tracer = self._new_tracer(settings.trace) if settings.HasField("trace") else None

    def of(self, target: Target) -> list[Source]:
        """In the order of start and collection: the quick ones first, so that they keep to the window."""
        sources: list[Source] = [
            HostSource(target),
            NvmlSource(target),
            NativeSource(
                target, never_pause=self._settings.never_pause, force_ptrace=self._settings.force_ptrace
            ),
            PythonSource(target),
        ]
        return [*sources, self._tracer.source(target)] if self._tracer else sources

    def begin_tracing(self) -> bool:
        """True if the job was not traced before, so that its processes still need a `trace_source`."""
        if self._tracer is not None:
            return False
        self._tracer = self._new_tracer(TraceSettings(on_request=True))
        return True

    def trace_source(self, target: Target) -> Source:
        assert self._tracer is not None
        return self._tracer.source(target)

    def request_trace(self, steps: int | None, at_unix_ns: int | None) -> None:
        assert self._tracer is not None
        self._tracer.request(steps, at_unix_ns)

    def close(self) -> None:
        if self._tracer is not None:
            self._tracer.close()

    def _new_tracer(self, settings: TraceSettings) -> "JobTracer":
        from opprofd.daemon.sources.trace import JobTracer  # plain sampling need not wait for it to load

        return JobTracer(settings, self._store_events)
