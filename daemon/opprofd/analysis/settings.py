"""An attachment's settings, from the spellings that flags, rules and the Python API share."""

import re
from collections.abc import Iterable

from opprofd.analysis.errors import UsageError
from opprofd.analysis.units import SECOND, parse_duration, parse_share
from opprofd.analysis.windows import union
from opprofd.protos.v1.service_pb2 import Settings
from opprofd.protos.v1.tracing_pb2 import TraceSettings

MAX_RATE_HZ = 2000
MAX_TRACE_STEPS = 10_000
_MIN_SAMPLING_NS = SECOND // 10

Time = str | float
"""Seconds, or text such as 5m."""


def make_settings(
    base: Settings | None = None,
    *,
    duration: Time | None = None,
    rate: float | None = None,
    every: Time | None = None,
    for_: Time | None = None,
    no_children: bool = False,
    rank: str | Iterable[int] | None = None,
    never_pause: bool = False,
    force_ptrace: bool = False,
    on_slow: str | float | None = None,
    on_hang: Time | None = None,
    trace: bool = False,
    trace_steps: int | None = None,
    trace_every: Time | None = None,
    trace_memory: bool = False,
    trace_gpu: bool | None = None,
    trace_with: str | None = None,
    max_overhead: str | float | None = None,
) -> Settings:
    """Each argument means what the flag of its name does, and wins over `base`."""
    settings = Settings()
    if base is not None:
        settings.CopyFrom(base)
    if rank is not None:
        settings.ranks[:] = parse_ranks(rank if isinstance(rank, str) else ",".join(map(str, rank)))
    given = Settings(
        duration_ns=_time(duration, "--duration"),
        rate_hz=rate,
        every_ns=_time(every, "--every"),
        for_ns=_time(for_, "--for"),
        no_children=no_children,
        never_pause=never_pause,
        force_ptrace=force_ptrace,
        on_slow=None if on_slow is None else _factor(str(on_slow)),
        on_hang_ns=_time(on_hang, "--on-hang"),
    )
    settings.MergeFrom(given)
    if trace_with not in (None, "nsight"):
        raise UsageError(f"--trace-with: {trace_with!r} is not known", "the one choice is nsight")
    check_trace_steps(trace_steps)
    tracing = TraceSettings(
        steps=trace_steps,
        every_ns=_time(trace_every, "--trace-every"),
        max_overhead=None if max_overhead is None else parse_share(str(max_overhead), "--max-overhead"),
        memory=trace_memory,
        gpu=trace_gpu,
        nsight=trace_with == "nsight",
    )
    if trace or tracing.ListFields():
        _add_tracing(settings, tracing, asked=trace or trace_memory or trace_with is not None)
    check_settings(settings)
    return settings


def _add_tracing(settings: Settings, tracing: TraceSettings, asked: bool) -> None:
    if not (asked or settings.HasField("trace")):
        if not settings.HasField("on_slow"):
            # Tracing writes into the job, so a flag that only tunes it never turns it on.
            raise UsageError("a flag that tunes tracing was given, but tracing is off", "add --trace")
        tracing.on_request = True
    if asked:
        settings.trace.timer_only = False
    if tracing.HasField("steps") or tracing.HasField("every_ns"):
        settings.trace.ClearField("schedule")
    settings.trace.SetInParent()
    settings.trace.MergeFrom(tracing)


def parse_ranks(text: str) -> list[int]:
    """From `0,3` or `0-7`."""
    spans = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", item)
        if match is None or not 0 <= int(match[2] or match[1]) - int(match[1]) < 4096:
            raise UsageError(f"--rank: {text!r} is not a list of ranks", "write it like 0,3 or 0-7")
        spans.append((int(match[1]), int(match[2] or match[1]) + 1))
    return [rank for start, end in union(spans) for rank in range(start, end)]


def check_trace_steps(steps: int | None) -> None:
    if steps is not None and not 1 <= steps <= MAX_TRACE_STEPS:
        raise UsageError(f"--trace-steps: {steps} is out of range", f"give 1 to {MAX_TRACE_STEPS}")


def check_settings(settings: Settings) -> None:
    """The daemon runs this too, since a request can come from any gRPC client."""
    has, trace, schedule = settings.HasField, settings.trace, settings.trace.schedule
    check_trace_steps(trace.steps if trace.HasField("steps") else None)
    counts = (schedule.skip_first, schedule.closed, schedule.ready, schedule.record - 1, schedule.repeat)
    faults = [
        (
            has("duration_ns") and settings.duration_ns <= 0,
            "--duration is not above zero",
            "give a time like 30s",
        ),
        (
            has("rate_hz") and not 1 <= settings.rate_hz <= MAX_RATE_HZ,
            "--rate is out of range",
            f"give 1 to {MAX_RATE_HZ}",
        ),
        (
            has("every_ns") != has("for_ns"),
            "--every and --for go together",
            "write it like --every 5m --for 20s",
        ),
        (has("for_ns") and settings.for_ns < _MIN_SAMPLING_NS, "--for is too short", "give 0.1s or more"),
        (
            settings.for_ns > settings.every_ns,
            "--for is longer than --every",
            "write it like --every 5m --for 20s",
        ),
        (
            settings.never_pause and settings.force_ptrace,
            "--force-ptrace pauses the job",
            "drop it or --never-pause",
        ),
        (has("on_slow") and not 1 < settings.on_slow < 1e6, "--on-slow is not above 1", "write it like 1.5x"),
        (has("on_hang_ns") and settings.on_hang_ns < SECOND, "--on-hang is too short", "give 1s or more"),
        (
            trace.HasField("every_ns") and trace.every_ns <= 0,
            "--trace-every is not above zero",
            "give a time like 60s",
        ),
        (
            trace.HasField("max_overhead") and not 0 < trace.max_overhead <= 1,
            "--max-overhead is out of range",
            "give more than 0% and at most 100%",
        ),
        (
            trace.HasField("schedule") and min(counts) < 0,
            "the step schedule is impossible",
            "record one step or more, and give no negative count",
        ),
    ]
    for faulty, cause, remedy in faults:
        if faulty:
            raise UsageError(cause, remedy)


def _time(value: Time | None, flag: str) -> int | None:
    if value is None:
        return None
    return parse_duration(value if isinstance(value, str) else f"{value:f}", flag)


def _factor(text: str) -> float:
    try:
        return float(text.strip().lower().removesuffix("x"))
    except ValueError:
        raise UsageError(f"--on-slow: {text!r} is not a factor", "write it like 1.5x") from None
