"""Machine-readable output on stdout, and notes for people on stderr."""

import contextlib
import sys

import msgspec

from opprofd.common.text import printable


def print_json(document: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(document) + b"\n")
    sys.stdout.buffer.flush()


def note(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have hung up
        print(printable(text), file=sys.stderr, flush=True)
