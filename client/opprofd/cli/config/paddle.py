"""The keys of Paddle's profiler JSON. Paddle imports whatever they name; we only match the names it ships."""

from collections.abc import Collection
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict

from opprofd.analysis.recording.schema import SUFFIX
from opprofd.cli.config.handlers import CHROME_SUFFIX, WindowFiles, file_name, output_path
from opprofd.common.settings_files import convert, refusal
from opprofd.protos.v1.tracing_pb2 import StepSchedule

_LARGEST_STEP = 10**9
_Step = Annotated[int, Meta(ge=-_LARGEST_STEP, le=_LARGEST_STEP)]
_Count = Annotated[int, Meta(ge=0, le=_LARGEST_STEP)]
_Target = Annotated[str, Meta(pattern=r"(?i)^(CPU|GPU)\Z")]
_MODULES = ("paddle.profiler", "paddle.profiler.profiler")
_EXPORT_SUFFIXES = {"export_chrome_tracing": CHROME_SUFFIX, "export_protobuf": SUFFIX}
_LONGEST_NAME_BYTES = 128
_EXPORT_PARAMETERS = ("dir_name", "worker_name")


class _Call(Struct, forbid_unknown_fields=True):
    module: str = _MODULES[0]
    use_direct: bool = False
    args: list[Any] = []
    kwargs: dict[str, Any] = {}


class _SchedulerArguments(Struct, forbid_unknown_fields=True):
    closed: _Count
    ready: _Count
    record: Annotated[int, Meta(ge=1, le=_LARGEST_STEP)]
    repeat: _Count = 0
    skip_first: _Count = 0


def read_targets(value: Any, place: str) -> bool | None:
    """Whether to trace the GPU; None leaves it to the default."""
    names = convert(value, place, list[_Target], 'give a list of "CPU" and "GPU"')
    return "GPU" in map(str.upper, names) if names else None


def read_scheduler(value: Any, place: str) -> StepSchedule:
    if isinstance(value, dict):
        _, call, place = _read_call(value, place, ["make_scheduler"])
        if call.args:
            raise refusal(
                f"{place}.args[0]", "make_scheduler takes keywords only", "move the values to kwargs"
            )
        remedy = "give closed, ready and record, and perhaps repeat and skip_first"
        return StepSchedule(**asdict(convert(call.kwargs, f"{place}.kwargs", _SchedulerArguments, remedy)))
    start, end = convert(value, place, tuple[_Step, _Step], "give [start, end] or a call of make_scheduler")
    start = max(start, 0)  # as Paddle reads a negative one
    if end <= start:
        raise refusal(f"{place}[1]", f"expected a whole number from {start + 1}", "the end is not traced")
    return StepSchedule(closed=max(start - 1, 0), ready=min(start, 1), record=end - start, repeat=1)


def read_on_trace_ready(value: Any, place: str) -> WindowFiles:
    function, call, place = _read_call(value, place, _EXPORT_SUFFIXES)
    if len(call.args) > len(_EXPORT_PARAMETERS) or call.kwargs.keys() - _EXPORT_PARAMETERS:
        raise refusal(place, f"{function} takes only dir_name and worker_name")
    given = {_EXPORT_PARAMETERS[i]: (argument, f"{place}.args[{i}]") for i, argument in enumerate(call.args)}
    for name, argument in call.kwargs.items():
        if name in given:
            raise refusal(f"{place}.kwargs.{name}", "also given in args", "keep one")
        given[name] = argument, f"{place}.kwargs.{name}"
    if "dir_name" not in given:
        raise refusal(place, "dir_name is missing", 'add "kwargs": {"dir_name": "traces"}')
    worker, worker_place = given.get("worker_name", (None, ""))
    worker = "" if worker in (None, "") else file_name(worker, worker_place)
    if "/" in worker or len(worker.encode()) > _LONGEST_NAME_BYTES:
        raise refusal(worker_place, "expected a short name with no slash", "folders belong in dir_name")
    return WindowFiles(
        _EXPORT_SUFFIXES[function], output_path(*given["dir_name"]), worker, given["dir_name"][1]
    )


def _read_call(value: Any, place: str, functions: Collection[str]) -> tuple[str, _Call, str]:
    """The function, its call and the call's place, from {"<function>": {"module": ..., "kwargs": ...}}."""
    choice = f"use Paddle's own {' or '.join(functions)}"
    [(function, spec)] = convert(
        value, place, Annotated[dict, Meta(min_length=1, max_length=1)], choice
    ).items()
    place = f"{place}.{function}"
    if function not in functions:
        raise refusal(place, "unknown function, and nothing named in a config is imported", choice)
    call = convert(spec, place, _Call)
    if call.module not in _MODULES:
        raise refusal(
            f"{place}.module", 'expected "paddle.profiler"', "nothing named in a config is imported"
        )
    if call.use_direct:
        raise refusal(
            f"{place}.use_direct", f"{function} has to be called with its arguments", "set it to false"
        )
    return function, call, place
