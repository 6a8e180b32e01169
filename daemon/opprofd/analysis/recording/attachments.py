"""What is known of each attachment without reading its windows: its job, ranks, span, step time and verdict.

That is a `Job` message with one attachment id. A daemon notes it beside the windows. For other files, and for those of
release a14cc4c, it is worked out from each process's first and last windows, and has no verdict.
"""

from itertools import islice

from opprofd.analysis.recording.opening import reading
from opprofd.analysis.recording.reader import Recording, StreamKey
from opprofd.analysis.recording.schema import Block
from opprofd.analysis.recording.selection import fewest_blocks
from opprofd.analysis.steps.attachment_summary import RECENT_WINDOWS, AttachmentSummary
from opprofd.analysis.steps.counts import step_count
from opprofd.analysis.window import in_end_order
from opprofd.common.grouping import group_by
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER
from opprofd.protos.v1.service_pb2 import Job
from opprofd.protos.v1.window_pb2 import Window


def attachments_in(recording: Recording) -> list[Job]:
    listed = [one for one in recording.listed_attachments() if len(one.attachment_ids) == 1]
    known = {(one.host, one.attachment_ids[0]) for one in listed}
    streams = recording.streams()
    by_attachment = group_by(streams, lambda stream: _attachment_of(streams[stream]))
    return listed + [
        _worked_out(recording, *key, own) for key, own in by_attachment.items() if key not in known
    ]


def _attachment_of(stream: StreamKey) -> tuple[str, str]:
    return stream.host, stream.attachment_id


def _worked_out(recording: Recording, host: str, attachment_id: str, streams: list[int]) -> Job:
    summary = AttachmentSummary(host, attachment_id)
    with reading(recording.path):  # peeking checks no numbers
        summary.add(in_end_order(window for stream in streams for window in _ends_of(recording, stream)))
    return summary.job()


def _ends_of(recording: Recording, stream: int) -> list[Window]:
    """Its first and last windows. If a trainer had stopped stepping, also the latest roll-up in which it stepped."""
    count = recording.last_block(stream).position + 1
    tail = max(count - RECENT_WINDOWS, 1)
    first, *last = (recording.peek(Block(stream, 0, position)) for position in (0, *range(tail, count)))
    if last and last[-1].process.role == ROLE_TRAINER and not any(map(step_count, last)):
        earlier = map(recording.peek, reversed(fewest_blocks(stream, [(1, tail)])))
        last += islice(filter(step_count, earlier), 1)
    return [first, *last]
