"""The part of a window that is derived only for a subscriber who names it."""

from opprofd.analysis.breakdown import breakdown_of
from opprofd.analysis.breakdown.messages import write_rows
from opprofd.analysis.window.parts import Parts, keep_parts
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, ROLE_WORKER
from opprofd.protos.v1.service_pb2 import PART_BREAKDOWN, StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window


def prepare_parts(window: Window, parts: Parts) -> None:
    """Leaves a whole window with just these parts. It takes too long for the event loop."""
    is_wanted = PART_BREAKDOWN in parts and window.process.role in (ROLE_TRAINER, ROLE_WORKER)
    rows = breakdown_of(window) if is_wanted else []
    keep_parts(window, parts)
    if rows:
        write_rows(window, rows)


def with_parts(message: StreamWindowsResponse, parts: Parts) -> StreamWindowsResponse:
    own = StreamWindowsResponse()
    own.CopyFrom(message)
    for window in own.windows:
        prepare_parts(window, parts)
    return own
