import threading

from opprofd.daemon.attachment.publisher import MAX_BACKLOG, Publisher
from opprofd.daemon.attachment.triggers import Triggers
from opprofd.protos.v1.inspect_pb2 import JobDump
from opprofd.protos.v1.service_pb2 import Settings, StreamWindowsResponse
from tests.support.jobs import wait_until
from tests.support.made_windows import sampled


def test_a_disk_that_hangs_costs_bounded_memory_and_a_counted_gap():
    disk_is_back, delivered = threading.Event(), []
    publisher = Publisher(
        Triggers(Settings(), None, JobDump), [lambda _: disk_is_back.wait(), delivered.append]
    )
    for sequence in range(1, MAX_BACKLOG + 11):
        publisher.publish(StreamWindowsResponse(windows=[sampled(sequence)]))
    publisher.publish(StreamWindowsResponse(end_reason="detached"))
    disk_is_back.set()
    wait_until(lambda: delivered and delivered[-1].end_reason, "the last interval")
    assert (len(delivered), delivered[-1].dropped_windows) == (MAX_BACKLOG + 1, 10)
