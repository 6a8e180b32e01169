"""The one definition of an attachment's settings: the keywords of `make_settings`.

The flags, the keys of configs and rules, and the reference page follow from `SETTINGS`, which is read from
that signature. To add a setting, add a keyword that names its field in the Settings message.

This module is loaded for --help, so it imports the messages only where it builds one.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from opprofd.common.errors import UsageError
from opprofd.common.units import SECOND, parse_duration, parse_share

if TYPE_CHECKING:
    from opprofd.protos.v1.service_pb2 import Settings

Time = str | float
"""Seconds, or text such as 5m."""


def parse_ranks(text: str, what: str = "--rank") -> list[int]:
    """From `0,3` or `0-7`."""
    spans = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", item)
        if match is None or not 0 <= int(match[2] or match[1]) - int(match[1]) < 4096:
            raise UsageError(f"{what}: {text!r} is not a list of ranks", "write it like 0,3 or 0-7")
        spans.append((int(match[1]), int(match[2] or match[1])))
    ranks = [-1]
    for first, last in sorted(spans):
        ranks += range(max(first, ranks[-1] + 1), last + 1)
    return ranks[1:]


def _parse_factor(text: str, what: str) -> float:
    try:
        return float(text.strip().lower().removesuffix("x"))
    except ValueError:
        raise UsageError(f"{what}: {text!r} is not a factor", "write it like 1.5x") from None


def _parse_tool(text: str, what: str) -> bool:
    if text != "nsight":
        raise UsageError(f"{what}: {text!r} is not known", "the one choice is nsight")
    return True


class StepPlace(NamedTuple):
    """What --step names: a file and a line, or else a function."""

    file: str = ""
    line: int = 0
    function: str = ""


def parse_step(text: str) -> StepPlace | None:
    if len(text) > 1024 or not text.isprintable():
        return None
    if match := re.fullmatch(r"(.+):([1-9][0-9]{0,7})", text):
        return StepPlace(match[1], int(match[2]))
    is_name = all(part.isidentifier() or part == "<locals>" for part in text.split("."))
    return StepPlace(function=text) if is_name and not text.endswith(".py") else None


class ValueType(NamedTuple):
    words: str
    metavar: str | None
    in_flags: Any
    in_files: Any
    parse: Callable[[str, str], Any] | None = None
    """From its text and the flag's name to the field's value. None if the value is the field's already."""


_SWITCH = ValueType("true or false", None, bool, bool)
_COUNT = ValueType("a whole number", "N", int, int)
_HERTZ = ValueType("a number", "HZ", float, float)
_TIME = ValueType('seconds, or text such as "5m"', "TIME", str, Time, parse_duration)
_SHARE = ValueType('a share such as "2%" or 0.02', "2%", str, str | float, parse_share)
_FACTOR = ValueType('a factor such as "1.5x" or 1.5', "1.5x", str, str | float, _parse_factor)
_RANKS = ValueType('a number, a list, or text such as "0-7"', "0,3", str, str | int | list[int], parse_ranks)
_PLACE = ValueType('text such as "train.py:42" or "train_step"', "PLACE", str, str)
_TOOL = ValueType('"nsight"', "nsight", str, str, _parse_tool)


class Range(NamedTuple):
    words: str
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Setting:
    field: str
    """Its path in the Settings message."""
    type: ValueType
    help: str
    range: Range | None = None
    unset: str = ""
    """What holds when it is not given, if that is not plain."""
    short_flag: str = ""
    starts_tracing: bool = False
    keyword: str = ""
    default: bool | None = None

    @property
    def key(self) -> str:
        return self.keyword.rstrip("_")

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    def read(self, given: Any) -> Any:
        return self.check(self.type.parse(_as_text(given), self.flag) if self.type.parse else given)

    def check(self, value: Any) -> Any:
        if self.range and not self.range.holds(value):
            fault = "not understood" if isinstance(value, str) else "out of range"
            raise UsageError(f"{self.flag} is {fault}", f"give {self.range.words}")
        return value


def _as_text(given: str | float | Iterable[int]) -> str:
    if isinstance(given, str):
        return given
    if isinstance(given, Iterable):
        return ",".join(map(str, given))
    return str(given) if isinstance(given, int) else f"{given:.12f}".rstrip("0").rstrip(".")


_POSITIVE = Range("more than zero", lambda value: value > 0)


# fmt: off
def make_settings(
    base: "Settings | None" = None,
    *,
    duration: Annotated[Time | None, Setting(
        "duration_ns", _TIME, "Stop after this long, such as 30s or 5m.", _POSITIVE, short_flag="-d",
    )] = None,
    rate: Annotated[float | None, Setting(
        "rate_hz", _HERTZ, "Samples a second.", Range("1 to 2000", lambda hz: 1 <= hz <= 2000),
        unset="15 for stacks, 30 for operators", short_flag="-r",
    )] = None,
    every: Annotated[Time | None, Setting(
        "every_ns", _TIME, "Sample once in this time; needs --for.",
    )] = None,
    for_: Annotated[Time | None, Setting(
        "for_ns", _TIME, "How long to sample each time.", Range("0.1s or more", lambda ns: ns >= SECOND / 10),
    )] = None,
    no_children: Annotated[bool, Setting(
        "no_children", _SWITCH, "Leave out the processes' descendants.",
    )] = False,
    rank: Annotated[str | Iterable[int] | None, Setting(
        "ranks", _RANKS, "Only these ranks.",
    )] = None,
    never_pause: Annotated[bool, Setting(
        "never_pause", _SWITCH, "Go without operators where sampling them would need a ptrace stop.",
    )] = False,
    force_ptrace: Annotated[bool, Setting(
        "force_ptrace", _SWITCH, "Sample operators by ptrace, not perf.",
    )] = False,
    step: Annotated[str | None, Setting(
        "step", _PLACE, "Count each run of this FILE:LINE or FUNCTION as one step.",
        Range("FILE:LINE or FUNCTION, such as train.py:42 or train_step", lambda text: bool(parse_step(text))),
        unset="the optimizer step, or else the main loop",
    )] = None,
    on_slow: Annotated[str | float | None, Setting(
        "on_slow", _FACTOR, "Take a traced window when steps slow down this much.",
        Range("more than 1, such as 1.5x", lambda factor: 1 < factor < 1e6),
    )] = None,
    on_hang: Annotated[Time | None, Setting(
        "on_hang_ns", _TIME, "Save every rank's stacks when the job hangs for this long.",
        Range("1s or more", lambda ns: ns >= SECOND),
    )] = None,
    trace: Annotated[bool, Setting(
        "trace", _SWITCH, "Load an agent into the job, for exact calls, shapes and GPU kernels.",
        starts_tracing=True,
    )] = False,
    trace_steps: Annotated[int | None, Setting(
        "trace.steps", _COUNT, "Steps in each traced window.", Range("1 to 10000", lambda n: 1 <= n <= 10_000),
        unset="3",
    )] = None,
    trace_every: Annotated[Time | None, Setting(
        "trace.every_ns", _TIME, "Time between traced windows.", _POSITIVE,
    )] = None,
    trace_memory: Annotated[bool, Setting(
        "trace.memory", _SWITCH, "Also trace allocations.", starts_tracing=True,
    )] = False,
    trace_gpu: Annotated[bool | None, Setting(
        "trace.gpu", _SWITCH, "Trace GPU activity.", unset="only for PyTorch with CUDA",
    )] = None,
    trace_with: Annotated[str | None, Setting(
        "trace.nsight", _TOOL, "Start and stop an Nsight capture instead.", starts_tracing=True,
    )] = None,
    max_overhead: Annotated[str | float | None, Setting(
        "trace.max_overhead", _SHARE, "The share of the job's time that tracing may cost.",
        Range("more than 0% and at most 100%", lambda share: 0 < share <= 1), unset="2%",
    )] = None,
) -> "Settings":
    """Each argument means what the flag of its name does, and wins over `base`."""
    return _build(base, locals())
# fmt: on


def _defined() -> Iterator[Setting]:
    _base, *keywords = inspect.signature(make_settings).parameters.values()
    for keyword in keywords:
        yield replace(keyword.annotation.__metadata__[0], keyword=keyword.name, default=keyword.default)


SETTINGS = {setting.key: setting for setting in _defined()}


def _build(base: "Settings | None", arguments: dict[str, Any]) -> "Settings":
    from opprofd.protos.v1.service_pb2 import Settings

    given = {
        setting: setting.read(value)
        for setting in SETTINGS.values()
        if (value := arguments[setting.keyword]) is not None and (setting.default is None or value)
    }
    settings = Settings()
    if base is not None:
        settings.CopyFrom(base)
    was_tracing = settings.HasField("trace")
    for setting, value in given.items():
        message, name = _place(settings, setting)
        if name != "trace":  # whose presence alone counts
            message.ClearField(name)
            message.MergeFrom(type(message)(**{name: value}))
    if any(setting.starts_tracing for setting in given):
        settings.trace.timer_only = False  # which also makes it present
    elif settings.HasField("trace") and not was_tracing:
        if not settings.HasField("on_slow"):
            # Tracing writes into the job, so a flag that only tunes it never turns it on.
            tuning = next(setting for setting in given if setting.field.startswith("trace."))
            raise UsageError(f"{tuning.flag}: it tunes tracing, but tracing is off", "add --trace")
        settings.trace.on_request = True
    if SETTINGS["trace_steps"] in given or SETTINGS["trace_every"] in given:
        settings.trace.ClearField("schedule")
    check_settings(settings)
    return settings


def _place(settings: "Settings", setting: Setting) -> tuple[Any, str]:
    """The message that holds its field, and the field's name."""
    parent, _, name = setting.field.rpartition(".")
    return getattr(settings, parent) if parent else settings, name


def check_trace_steps(steps: int | None) -> None:
    if steps is not None:
        SETTINGS["trace_steps"].check(steps)


def check_settings(settings: "Settings") -> None:
    """The daemon runs this too, since a request can come from any gRPC client."""
    for setting in SETTINGS.values():
        message, name = _place(settings, setting)
        if setting.range and message.HasField(name):
            setting.check(getattr(message, name))
    if settings.HasField("every_ns") != settings.HasField("for_ns"):
        raise UsageError("--every and --for go together", "write it like --every 5m --for 20s")
    if settings.for_ns > settings.every_ns:
        raise UsageError("--for is longer than --every", "write it like --every 5m --for 20s")
    if settings.never_pause and settings.force_ptrace:
        raise UsageError("--force-ptrace pauses the job", "drop it or --never-pause")
    plan = settings.trace.schedule
    counts = (plan.skip_first, plan.closed, plan.ready, plan.record - 1, plan.repeat)
    if settings.trace.HasField("schedule") and min(counts) < 0:
        raise UsageError(
            "the step schedule is impossible", "record one step or more, and give no negative count"
        )
