"""What is known of each attachment without reading its windows: its job, ranks, span, step time and verdict.

That is a `Job` message with one attachment id. A daemon notes it beside the windows. For other files, and for those of
release a14cc4c, it is worked out from each process's first and last windows, and has no verdict.
"""

from opprofd.analysis.recording.reader import Recording, StreamKey
from opprofd.analysis.steps.attachment_summary import RECENT_WINDOWS, AttachmentSummary
from opprofd.analysis.window import in_end_order
from opprofd.common.grouping import group_by
from opprofd.protos.v1.service_pb2 import Job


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
    blocks = [
        last._replace(position=position)
        for last in map(recording.last_block, streams)
        for position in {0, *range(max(last.position + 1 - RECENT_WINDOWS, 0), last.position + 1)}
    ]
    summary = AttachmentSummary(host, attachment_id)
    summary.add(in_end_order(map(recording.peek, blocks)))
    return summary.job()
