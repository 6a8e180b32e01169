import contextlib

import pytest

from opprofd.daemon.sources import steps
from opprofd.protos.v1.inspect_pb2 import SOURCE_STATE_OK
from tests.support.steps import Counting


@pytest.fixture
def count():
    """Starts to count, as `Counting` takes it."""
    if (health := steps.check(None)).state != SOURCE_STATE_OK:
        pytest.skip(health.reason)
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Counting(*args, **options))
