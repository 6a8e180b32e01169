"""Our own keys: the flags of `attach`, without their dashes."""

import re
from collections.abc import Callable
from typing import Any

from opprofd.analysis.errors import UsageError
from opprofd.analysis.settings import make_settings
from opprofd.cli.config.values import Value
from opprofd.protos.v1.service_pb2 import Settings


def _ranks(value: Value) -> str:
    if isinstance(value.data, list):
        return ",".join(str(item.count()) for item in value.items())
    return value.text_or_number()


FLAG_READERS: dict[str, Callable[[Value], object]] = {
    "duration": Value.text_or_number,
    "rate": Value.number,
    "every": Value.text_or_number,
    "for": Value.text_or_number,
    "no_children": Value.boolean,
    "rank": _ranks,
    "never_pause": Value.boolean,
    "force_ptrace": Value.boolean,
    "on_slow": Value.text_or_number,
    "on_hang": Value.text_or_number,
    "trace": Value.boolean,
    "trace_steps": Value.count,
    "trace_every": Value.text_or_number,
    "trace_memory": Value.boolean,
    "trace_gpu": Value.boolean,
    "trace_with": Value.text,
    "max_overhead": Value.text_or_number,
}


def apply_flags(base: Settings, flags: dict[str, Any]) -> Settings:
    """By the rules of the command line, whose refusals are put in the file's words."""
    try:
        return make_settings(base, **{"for_" if key == "for" else key: value for key, value in flags.items()})
    except UsageError as error:
        if "--" not in error.cause:  # the one that names no flag
            tuning = next((key for key in flags if key.startswith(("trace_", "max_"))), "trace")
            raise UsageError(f"{tuning}: it tunes tracing, which is off", 'add "trace": true') from None
        raise UsageError(_as_keys(error.cause), _as_keys(error.remedy)) from None


def _as_keys(text: str) -> str:
    return re.sub(r"(?<![\w'-])--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), text)
