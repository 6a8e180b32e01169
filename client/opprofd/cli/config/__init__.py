"""`--config FILE`: Paddle's profiler JSON and our own settings, in one file. See docs/reference/settings.md."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from opprofd.cli.config.handlers import CHROME_SUFFIX, WindowFiles, output_path
from opprofd.cli.config.paddle import read_on_trace_ready, read_scheduler, read_targets
from opprofd.common.errors import UsageError
from opprofd.common.settings import SETTINGS
from opprofd.common.settings_files import (
    SETTING_READERS,
    Reader,
    convert,
    parse_json,
    read_keys,
    settings_from_keys,
)
from opprofd.common.text import read_text
from opprofd.protos.v1.service_pb2 import Settings
from opprofd.protos.v1.tracing_pb2 import TraceSettings

_PADDLE_READERS: dict[str, Reader] = {
    "targets": read_targets,
    "scheduler": read_scheduler,
    "on_trace_ready": read_on_trace_ready,
    "timer_only": partial(convert, to=bool, remedy="give true or false"),
}
_READERS = {**_PADDLE_READERS, **SETTING_READERS, "output": output_path}
_PADDLES_DEFAULT_FOLDER = Path("profiler_log")


@dataclass(frozen=True)
class Config:
    settings: Settings
    """Only what the file set."""
    output: Path | None
    on_trace_ready: WindowFiles | None


def load_config(path: str | Path) -> Config:
    text = read_text(Path(path), "the config")
    try:
        return _combine(read_keys(parse_json(text), _READERS))
    except UsageError as error:
        raise UsageError(f"{path}: {error.cause}", error.remedy or "see docs/reference/settings.md") from None


def _combine(given: dict[str, Any]) -> Config:
    paddle = {key: given.pop(key) for key in _PADDLE_READERS if key in given}
    output, handler = given.pop("output", None), paddle.get("on_trace_ready")
    _refuse_conflicts(paddle, given)
    base = Settings()
    if paddle:
        base.trace.SetInParent()
        gpu, schedule, timer_only = map(paddle.get, ("targets", "scheduler", "timer_only"))
        base.trace.MergeFrom(TraceSettings(gpu=gpu, schedule=schedule, timer_only=bool(timer_only)))
    if handler is None and "scheduler" in paddle:
        handler = WindowFiles(CHROME_SUFFIX, _PADDLES_DEFAULT_FOLDER, "", "on_trace_ready")
    if handler is not None and not base.trace.timer_only:
        handler.check_folder()
    return Config(settings_from_keys(given, base), output, handler)


def _refuse_conflicts(paddle: dict[str, Any], flags: dict[str, Any]) -> None:
    """Between a file and the command line, flags win. Within a file nothing should."""
    clashes: list[tuple[str, str]] = [
        (key, "scheduler") for key in ("trace_steps", "trace_every") if key in flags and "scheduler" in paddle
    ]
    starters = [key for key in flags if SETTINGS[key].starts_tracing and flags[key]]
    if paddle.get("timer_only"):
        clashes += [(key, "timer_only") for key in starters]
    elif flags.get("trace") is False:
        clashes += [("trace", key) for key in [*paddle, *starters]]
    if {paddle.get("targets"), flags.get("trace_gpu")} == {True, False}:
        clashes.append(("trace_gpu", "targets"))
    if clashes:
        raise UsageError("{}: it contradicts {}".format(*clashes[0]), "keep one")
