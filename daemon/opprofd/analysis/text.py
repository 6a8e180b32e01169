"""Names come from the job, so they are bounded on the way in and made inert on the way out."""

MAX_NAME_CHARS = 1024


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
