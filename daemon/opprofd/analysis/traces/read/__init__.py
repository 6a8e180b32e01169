"""From a file to its events."""

import os
from typing import BinaryIO

from opprofd.analysis.traces.event_list import EventList
from opprofd.analysis.traces.read.files import TRACE_FEWER_STEPS, Text, open_regular
from opprofd.analysis.traces.read.kineto import KinetoReader
from opprofd.analysis.traces.read.paddle import PaddleReader, looks_like_paddle
from opprofd.analysis.traces.read.scanner import TOO_DEEP, TOO_LARGE, Scanner, not_a_trace
from opprofd.common.errors import LimitError, OpprofdError

MAX_EVENTS = 20_000_000
_FOREIGN_AFTER_RECORDS = 500_000
"""So many records with none that we know: it is most likely some other program's trace."""


def is_trace(path: str | os.PathLike[str]) -> bool:
    """Whether the file begins as a Chrome trace does. `read_trace` may still refuse it."""
    try:
        with open_regular(path) as file:
            Scanner(Text(file, str(path)))
    except LimitError:
        return True  # for read_trace to state the limit
    except OpprofdError:
        return False
    return True


def read_trace(source: str | os.PathLike[str] | BinaryIO, max_events: int = MAX_EVENTS) -> EventList:
    """Reads a path, or an open file from its start. Damage is skipped and counted in the header's losses."""
    if isinstance(source, str | os.PathLike):
        with open_regular(source) as file:
            return _read(Text(file, str(source)), max_events)
    return _read(Text(source, "the trace"), max_events)


def _read(text: Text, max_events: int) -> EventList:
    scanner = Scanner(text)
    reader = PaddleReader() if looks_like_paddle(scanner) else KinetoReader()
    records = 0
    for batch in scanner.batches():
        reader.add(batch)
        records += len(batch)
        if reader.count > max_events:
            raise LimitError(
                f"{text.name} holds more than {max_events:,} events, which is the limit", TRACE_FEWER_STEPS
            )
        if not reader.count and records + scanner.losses.total() > _FOREIGN_AFTER_RECORDS:
            if scanner.losses.total() > records:
                break
            raise LimitError(
                f"{text.name} has no PyTorch or Paddle event within the limit of {_FOREIGN_AFTER_RECORDS:,} records",
                "if it is their trace, put its events before its flows and metadata",
            )
    if not reader.count and (limit := min(scanner.losses.keys() & {TOO_DEEP, TOO_LARGE}, default="")):
        raise LimitError(f"{text.name} holds only {limit}", "export it again")
    if not reader.count and scanner.losses:
        raise OpprofdError(
            f"{text.name} is damaged, and none of its events can be read", "copy or export it again"
        )
    if not reader.count and scanner.field("schemaVersion") is None:
        raise not_a_trace(text.name)
    events = reader.finish(scanner)
    if not events.is_summable():
        raise OpprofdError(f"{text.name} holds impossibly large times or sizes", "export it again")
    return events
