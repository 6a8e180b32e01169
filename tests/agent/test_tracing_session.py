"""A session while the job imports its framework."""

import sys
from types import SimpleNamespace

from opprofd.agent.tracing import TraceSession, frameworks


def test_the_end_of_an_import_is_watched_for_closely(monkeypatch):
    monkeypatch.setattr(frameworks, "_KINDS", (frameworks.Paddle,))
    monkeypatch.delitem(sys.modules, frameworks.Paddle.needs, raising=False)
    monkeypatch.setitem(sys.modules, "paddle", SimpleNamespace(__spec__=SimpleNamespace(_initializing=True)))
    session = TraceSession(lambda *_: None)
    session.handle({"type": "watch", "memory": False, "gpu": None, "nsight": False, "longest_step_ns": 1})
    usual_s = session.tick_s
    monkeypatch.setitem(sys.modules, frameworks.Paddle.needs, SimpleNamespace())
    assert session.tick_s < usual_s / 10
    session.close()
    assert session.tick_s == usual_s
