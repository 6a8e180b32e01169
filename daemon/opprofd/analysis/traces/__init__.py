"""Trace files and traced windows: a reader for each format makes events, and `summarize` makes tables."""

from opprofd.analysis.traces.events import Event, EventList, Header, Kind, Thread

__all__ = ["Event", "EventList", "Header", "Kind", "Thread"]
