"""The keys of Paddle's profiler JSON. Paddle imports whatever they name; we only match the names it ships."""

from collections.abc import Collection
from typing import NamedTuple

from opprofd.cli.config.handlers import ChromeFiles, RecordingFiles, WindowFiles, output_path
from opprofd.cli.config.values import LARGEST_COUNT, Members, Value
from opprofd.protos.v1.tracing_pb2 import StepSchedule

_MODULES = ("paddle.profiler", "paddle.profiler.profiler")
_SCHEDULE_LEAST = {"closed": 0, "ready": 0, "record": 1, "repeat": 0, "skip_first": 0}
_SCHEDULE_REQUIRED = ("closed", "ready", "record")
_EXPORTERS: dict[str, type[WindowFiles]] = {
    "export_chrome_tracing": ChromeFiles,
    "export_protobuf": RecordingFiles,
}
_EXPORT_PARAMETERS = ("dir_name", "worker_name")


class _Call(NamedTuple):
    function: str
    spec: Value
    args: list[Value]
    kwargs: dict[str, Value]


def read_targets(value: Value) -> bool | None:
    """Whether to trace the GPU; None leaves it to the default."""
    names = []
    for item in value.items():
        if not isinstance(item.data, str) or item.data.lower() not in ("cpu", "gpu"):
            raise item.mismatch('"CPU" or "GPU"')
        names.append(item.data.lower())
    return "gpu" in names if names else None


def read_scheduler(value: Value) -> StepSchedule:
    if isinstance(value.data, Members):
        return _make_scheduler(_read_call(value, ["make_scheduler"], _SCHEDULE_LEAST))
    if not isinstance(value.data, list) or len(value.data) != 2:
        raise value.refuse("expected [start, end] or a call of make_scheduler")
    first, second = value.items()
    start = max(first.count(least=-LARGEST_COUNT), 0)  # as Paddle reads a negative one
    end = second.count(least=start + 1)
    return StepSchedule(closed=max(start - 1, 0), ready=min(start, 1), record=end - start, repeat=1)


def _make_scheduler(call: _Call) -> StepSchedule:
    if call.args:
        raise call.args[0].refuse("make_scheduler takes keywords only", "move the values to kwargs")
    if missing := [name for name in _SCHEDULE_REQUIRED if name not in call.kwargs]:
        raise call.spec.refuse(f"kwargs lacks {', '.join(missing)}")
    return StepSchedule(**{name: value.count(_SCHEDULE_LEAST[name]) for name, value in call.kwargs.items()})


def read_on_trace_ready(value: Value) -> WindowFiles:
    call = _read_call(value, _EXPORTERS, _EXPORT_PARAMETERS)
    if len(call.args) > len(_EXPORT_PARAMETERS):
        raise call.args[-1].refuse(f"{call.function} takes only dir_name and worker_name")
    given = dict(zip(_EXPORT_PARAMETERS, call.args, strict=False))
    for name, argument in call.kwargs.items():
        if given.setdefault(name, argument) is not argument:
            raise argument.refuse("also given in args", "keep one")
    if "dir_name" not in given:
        raise call.spec.refuse("dir_name is missing", 'add "kwargs": {"dir_name": "traces"}')
    worker, worker_name = given.get("worker_name"), ""
    if worker is not None and worker.data not in (None, ""):
        worker_name = worker.file_name()
        if "/" in worker_name or len(worker_name.encode()) > WindowFiles.LONGEST_NAME_BYTES:
            raise worker.mismatch("a short name with no slash", "folders belong in dir_name")
    return _EXPORTERS[call.function](output_path(given["dir_name"]), worker_name, given["dir_name"].place)


def _read_call(value: Value, functions: Collection[str], keywords: Collection[str]) -> _Call:
    """From {"<function>": {"module": ..., "use_direct": ..., "args": [...], "kwargs": {...}}}."""
    calls, choice = value.members(), f"use Paddle's own {' or '.join(functions)}"
    if len(calls) != 1:
        raise value.refuse("expected one function", choice)
    [(function, spec)] = calls.items()
    if function not in functions:
        raise spec.refuse("unknown function, and nothing named in a config is imported", choice)
    parts = spec.members(("module", "use_direct", "args", "kwargs"))
    if "module" in parts and parts["module"].data not in _MODULES:
        raise parts["module"].mismatch('"paddle.profiler"', "nothing named in a config is imported")
    if "use_direct" in parts and parts["use_direct"].boolean():
        raise parts["use_direct"].refuse(f"{function} has to be called with its arguments", "set it to false")
    args = parts["args"].items() if "args" in parts else []
    return _Call(function, spec, args, parts["kwargs"].members(keywords) if "kwargs" in parts else {})
