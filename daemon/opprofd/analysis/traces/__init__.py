"""Trace files and traced windows: a reader for each format makes events, and `summarize` makes tables."""

from opprofd.analysis.traces.event_list import EventList
from opprofd.analysis.traces.events import Event, Header, Kind, Thread
from opprofd.analysis.traces.read import is_trace, read_trace
from opprofd.analysis.traces.summary import summarize

__all__ = ["Event", "EventList", "Header", "Kind", "Thread", "is_trace", "read_trace", "summarize"]
