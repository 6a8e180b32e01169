import json

from opprofd.cli.live.displays import open_display
from opprofd.common.units import SECOND
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from opprofd.protos.v1.service_pb2 import StreamWindowsResponse
from tests.support.made_windows import sampled


def test_a_workers_long_window_does_not_lengthen_the_line(capfd):
    worker = sampled(1, pid=200, role=ROLE_WORKER)
    worker.duration_ns = 30 * SECOND
    with open_display(json=False, jsonl=True) as display:
        display.add(StreamWindowsResponse(windows=[sampled(15), worker]))
    line = json.loads(capfd.readouterr().out)
    assert (line["start"], line["duration_ms"]) == ("2026-01-01T00:00:28.000Z", 2000)
    assert [process["duration_ms"] for process in line["processes"]] == [2000, 30_000]
