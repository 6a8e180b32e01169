"""Text from outside: bounded on the way in, and made inert on the way out."""

import codecs
from pathlib import Path

from opprofd.common.errors import UsageError

MAX_NAME_CHARS = 1024
_MAX_FILE_BYTES = 2**20


def storable(name: str) -> str:
    """`name` as protobuf accepts it: valid UTF-8, and of bounded length."""
    if len(name) > MAX_NAME_CHARS:
        name = name[: MAX_NAME_CHARS - 1] + "…"
    return name if name.isascii() else name.encode("utf-8", "backslashreplace").decode()


def printable(name: str) -> str:
    """`name` with control and formatting characters spelled out, so that a terminal only shows it."""
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def read_text(path: Path, what: str) -> str:
    """A small file that a person wrote, with any editor. `what` names it in an error."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise UsageError(f"{what} {path} is larger than 1 MiB", "check that it is the right file")
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise UsageError(
            f"cannot read {what} {path}: {error.strerror}", "check its path and permissions"
        ) from None
    except UnicodeDecodeError:
        raise UsageError(f"{what} {path} is not text", "save it as UTF-8") from None
