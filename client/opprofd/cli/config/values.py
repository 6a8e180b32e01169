"""JSON values that know their place in the file, so that every refusal can name it."""

import difflib
import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from opprofd.analysis.errors import UsageError
from opprofd.analysis.text import printable

LARGEST_COUNT = 10**9
_SHOWN_CHARS = 60


@dataclass(frozen=True)
class Members:
    """A JSON object as it was written, with any repeated key."""

    pairs: list[tuple[str, Any]]


@dataclass(frozen=True)
class Value:
    data: Any
    place: str = ""

    def refuse(self, fault: str, remedy: str = "") -> UsageError:
        return UsageError(printable(f"{self.place}: {fault}" if self.place else fault), remedy)

    def mismatch(self, wanted: str, remedy: str = "") -> UsageError:
        if isinstance(self.data, Members | list):
            shown = "a list" if isinstance(self.data, list) else "an object"
        else:
            shown = json.dumps(self.data, ensure_ascii=False)[:_SHOWN_CHARS]
        return self.refuse(f"expected {wanted}, not {shown}", remedy)

    def members(self, known: Collection[str] | None = None) -> dict[str, "Value"]:
        if not isinstance(self.data, Members):
            raise self.mismatch("an object")
        found: dict[str, Value] = {}
        for key, data in self.data.pairs:
            member = Value(data, f"{self.place}.{key[:_SHOWN_CHARS]}".removeprefix("."))
            if key in found:
                raise member.refuse("given twice", "keep one")
            if known is not None and key not in known:
                raise member.unknown(key, known)
            found[key] = member
        return found

    def unknown(self, key: str, known: Collection[str]) -> UsageError:
        close = difflib.get_close_matches(key[:_SHOWN_CHARS].lower(), known, n=1)
        return self.refuse(
            "unknown key", f"did you mean {close[0]}?" if close else f"known: {', '.join(known)}"
        )

    def items(self) -> list["Value"]:
        if not isinstance(self.data, list):
            raise self.mismatch("a list")
        return [Value(data, f"{self.place}[{index}]") for index, data in enumerate(self.data)]

    def boolean(self) -> bool:
        if not isinstance(self.data, bool):
            raise self.mismatch("true or false")
        return self.data

    def count(self, least: int = 0) -> int:
        if type(self.data) not in (int, float) or not least <= self.data <= LARGEST_COUNT or self.data % 1:
            raise self.mismatch(f"a whole number from {least} to {LARGEST_COUNT}")
        return int(self.data)

    def number(self) -> float:
        if type(self.data) not in (int, float) or not abs(self.data) <= LARGEST_COUNT:
            raise self.mismatch("a number")
        return float(self.data)

    def text(self) -> str:
        if not isinstance(self.data, str) or not self.data.strip():
            raise self.mismatch("text")
        if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", self.data):
            raise self.mismatch("text with no control characters", "in JSON a backslash is written \\\\")
        return self.data

    def file_name(self) -> str:
        try:
            os.fsencode(self.text())
        except UnicodeEncodeError:
            raise self.mismatch("a name that this locale can spell", "set LC_ALL=C.UTF-8") from None
        return self.text()

    def text_or_number(self) -> str:
        return self.text() if isinstance(self.data, str) else f"{self.number():.9f}".rstrip("0").rstrip(".")


def parse_json(text: str) -> Value:
    try:
        return Value(json.loads(text, object_pairs_hook=Members))
    except json.JSONDecodeError as error:
        raise UsageError(
            f"line {error.lineno}, column {error.colno}: {error.msg}",
            "write plain JSON: double quotes, no comments, no comma before a closing bracket",
        ) from None
    except (ValueError, RecursionError):
        raise UsageError("a number is too long, or the nesting too deep") from None
