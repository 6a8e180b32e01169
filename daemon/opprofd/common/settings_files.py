"""What configs and rules files share: JSON that people write, refused with the place of each fault."""

import difflib
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from opprofd.common.errors import UsageError
from opprofd.common.settings import SETTINGS, make_settings
from opprofd.common.text import printable
from opprofd.protos.v1.service_pb2 import Settings

Reader = Callable[[Any, str], Any]
"""From a JSON value and its place in the file to what it means."""

_MOST_FAULTS = 8
_SHOWN_CHARS = 200


def refusal(place: str, fault: str, remedy: str = "") -> UsageError:
    fault = fault[:_SHOWN_CHARS]
    return UsageError(printable(f"{place[:_SHOWN_CHARS]}: {fault}" if place else fault), remedy)


def parse_json(text: str) -> Any:
    """By the standard library, since msgspec tells neither the line of a fault nor a repeated key."""
    try:
        document = json.loads(text, object_pairs_hook=_unique, parse_float=_number)
        msgspec.json.encode(document)  # which refuses half a surrogate pair
    except json.JSONDecodeError as error:
        raise UsageError(
            f"line {error.lineno}, column {error.colno}: {error.msg}",
            "write plain JSON: double quotes, each backslash twice, no comments, no comma before a closing bracket",
        ) from None
    except (ValueError, RecursionError):
        raise UsageError("a number is too long, a \\u escape incomplete, or the nesting too deep") from None
    return document


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise refusal(key, "given twice", "keep one")
        members[key] = value
    return members


def _number(text: str) -> float:
    """4.0 is a whole number too."""
    return int(number) if (number := float(text)).is_integer() else number


def convert(value: Any, place: str, to: Any, remedy: str = "") -> Any:
    try:
        return msgspec.convert(value, to)
    except msgspec.ValidationError as error:
        fault, _, below = str(error).partition(" - at `$")
        raise refusal(place + below.rstrip("`"), fault[0].lower() + fault[1:], remedy) from None


SETTING_READERS: dict[str, Reader] = {
    key: partial(convert, to=setting.type.in_files, remedy=f"give {setting.type.words}")
    for key, setting in SETTINGS.items()
}


def read_keys(document: Any, readers: Mapping[str, Reader], place: str = "") -> dict[str, Any]:
    """An object whose keys may have - for _, and may be null. A refusal lists several faults."""
    given: dict[str, Any] = {}
    faults: list[UsageError] = []
    for spelled, value in convert(document, place, dict).items():
        key, here = spelled.replace("-", "_"), f"{place}.{spelled}".removeprefix(".")
        try:
            if key not in readers:
                close = difflib.get_close_matches(key[:_SHOWN_CHARS].lower(), readers, n=1)
                remedy = f"did you mean {close[0]}?" if close else f"known: {', '.join(readers)}"
                raise refusal(here, "unknown key", remedy)
            if key in given:
                raise refusal(here, "given twice", "keep one")
            if value is not None:
                given[key] = readers[key](value, here)
        except UsageError as fault:
            faults.append(fault)
            if len(faults) == _MOST_FAULTS:
                break
    if faults:
        remedies = dict.fromkeys(fault.remedy for fault in faults if fault.remedy)
        raise UsageError("; ".join(fault.cause for fault in faults), "; ".join(remedies))
    return given


def settings_from_keys(given: Mapping[str, Any], base: Settings | None = None) -> Settings:
    """By the rules of the command line, whose refusals are put in the file's words."""
    try:
        return make_settings(base, **{SETTINGS[key].keyword: value for key, value in given.items()})
    except UsageError as error:
        remedy = error.remedy.replace("add --trace", 'add "trace": true')
        raise UsageError(_as_keys(error.cause), _as_keys(remedy)) from None


def _as_keys(text: str) -> str:
    return re.sub(r"(?<![\w'-])--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), text)
