"""What a row of the breakdown is called on a screen and in a flame graph."""

from typing import Protocol

from opprofd.analysis.breakdown import activities

_NAMES = {
    activities.OPERATOR: "operators",
    activities.PYTHON: "Python",
    activities.NATIVE: "native code",
    activities.GC: "garbage collection",
    activities.COMPILE: "compiling",
    activities.GPU: "waiting for the GPU",
    activities.COLLECTIVE: "waiting for other ranks",
    activities.DATA: "waiting for data",
    activities.IO: "waiting for I/O",
    activities.LOCK: "waiting for a lock",
    activities.SLEEP: "sleeping",
    activities.GIL: "waiting for the GIL",
    activities.CORE: "waiting for a core",
    activities.PROFILER: "profiling",
}
_NOT_PACKAGES = {"kernel": "the Linux kernel"}
_AWAITED = ("pipe", "file", "socket", "child", "queue")
_UNKNOWN = {activities.RUNNING: "running (unknown)", activities.SLEEPING: "asleep (unknown)"}


class _Doing(Protocol):
    @property
    def activity(self) -> str: ...
    @property
    def state(self) -> str | None: ...
    @property
    def operator(self) -> str | None: ...
    @property
    def package(self) -> str | None: ...
    @property
    def waits_for(self) -> str | None: ...


def activity_text(row: _Doing) -> str:
    if row.activity == activities.OPERATOR and row.operator:
        return row.operator
    if row.activity == activities.NATIVE and row.package:
        return _NOT_PACKAGES.get(row.package, f"{row.package} (native)")
    if row.activity in (activities.IO, activities.LOCK) and row.waits_for in _AWAITED:
        return f"waiting for a {row.waits_for}"
    if row.activity == activities.UNKNOWN:
        return _UNKNOWN.get(row.state or "", "unknown")
    return activity_name(row.activity)


def activity_name(activity: str) -> str:
    return _NAMES.get(activity, activity)
