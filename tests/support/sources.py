"""Driving one source by hand, as an attachment would."""

from opprofd.analysis.window import Draft
from opprofd.daemon.sources.base import now_ns


def collect(source, target, start_ns, following):
    """The window from `start_ns` until now, as `source` alone fills it."""
    draft = Draft()
    draft.window.process.CopyFrom(target.process)
    draft.window.start_unix_ns = start_ns
    draft.window.duration_ns = now_ns() - start_ns
    source.collect(draft, following)
    return draft.window
