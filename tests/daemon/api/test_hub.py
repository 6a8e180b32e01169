import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.common.errors import LimitError
from opprofd.daemon.api.hub import QUEUE_MESSAGES, Hub
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from opprofd.protos.v1.window_pb2 import Window


async def drain(subscription):
    subscription.close()
    messages = []
    while (message := await subscription.next()) is not None:
        messages.append(message)
    return messages


@given(st.lists(st.integers(1, 4), min_size=1, max_size=200))
def test_every_window_is_either_delivered_or_counted(sizes):
    hub = Hub(max_subscribers=1)
    with hub.subscribe("", frozenset(), None, lambda _: True) as stalled:
        for sequence, size in enumerate(sizes):
            hub.publish(
                StreamWindowsResponse(attachment_id="a", sequence=sequence, windows=[Window()] * size)
            )
        messages = asyncio.run(drain(stalled))
    assert len(messages) == min(len(sizes), QUEUE_MESSAGES) and messages[-1].sequence == len(sizes) - 1
    assert sum(len(message.windows) + message.dropped_windows for message in messages) == sum(sizes)
    assert hub.dropped_windows == messages[0].dropped_windows


def test_a_late_subscriber_still_learns_of_the_end():
    hub = Hub(max_subscribers=1)
    hub.publish(StreamWindowsResponse(attachment_id="a", end_reason="the job ended"))
    with hub.subscribe("a", frozenset(), None, lambda _: True) as late:
        assert [message.end_reason for message in asyncio.run(drain(late))] == ["the job ended"]
        with pytest.raises(LimitError), hub.subscribe("", frozenset(), None, lambda _: True):
            pass
