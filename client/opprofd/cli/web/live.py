"""The page of a running session. It costs nothing until a browser asks, and then a bounded share of a core."""

import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from opprofd.analysis.exports.html.data import PageData
from opprofd.analysis.profile import Arguments, InMemory, Profile
from opprofd.analysis.report.jobs import trainers_among
from opprofd.analysis.window import process_key
from opprofd.analysis.window.jobs import JobKey, by_job, job_names
from opprofd.cli.live.state import LiveState
from opprofd.cli.views.jobs import job_facts
from opprofd.cli.web.site import ListedJob, News, Site
from opprofd.common.errors import NotFoundError, UnreachableError
from opprofd.common.text import printable
from opprofd.common.units import format_ms
from opprofd.protos.v1.window_pb2 import Window

_Result = TypeVar("_Result")

_CORES = 0.1
_POLL_S = 0.2
_STALE_S = 20
_READER_PRESENT_S = 4
_LAST_FETCH_S = 15
_MOST_CACHED_JOBS = 4
_MOST_NODES_NAMED = 4


@dataclass
class _Cached:
    maker: PageData = field(default_factory=PageData)
    data: bytes = b""
    intervals: int = 0
    due_s: float = 0


class LivePage:
    """The session's state is read on the session's thread alone, in `refresh`. The page is made on the server's."""

    def __init__(self, site: Site, daemons: Sequence[str] | None) -> None:
        self.link = site.link
        self._site, self._daemons = site, daemons
        self._state = LiveState()
        self._recording: Path | None = None
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._run_id = secrets.token_hex(4)
        self._listed: list[ListedJob] = []
        self._list_due_s = 0.0
        self._making = threading.Lock()
        self._cache: dict[JobKey, _Cached] = {}
        self._asked_s = -float(_READER_PRESENT_S)
        self._is_ending = False
        self._has_last_data = threading.Event()

    def begin(self, state: LiveState, recording: Path | None) -> None:
        self._state, self._recording, self._site.source = state, recording, self

    def refresh(self) -> None:
        while not self._tasks.empty():
            task, result = self._tasks.get()
            try:
                result.set_result(task())
            except Exception as error:  # a fault in the page must not end the profiling
                result.set_exception(error)

    def serve_until(self, event: threading.Event) -> None:
        """For the time after the session, in which nothing else calls `refresh`."""
        while not event.wait(_POLL_S):
            self.refresh()

    def close(self) -> None:
        """A browser that is following gets the last data first."""
        self._is_ending, self._list_due_s = True, 0
        deadline_s = time.monotonic() + _LAST_FETCH_S
        while time.monotonic() < deadline_s and not self._has_last_data.wait(0.02):
            if time.monotonic() > self._asked_s + _READER_PRESENT_S and not self._making.locked():
                break
            self.refresh()

    def news(self, job: str) -> News:
        self._asked_s = time.monotonic()
        news = self._in_session(lambda: self._news(job))
        if news.tone == "gone" and not news.version:
            self._has_last_data.set()
        return news

    def data(self, job: str) -> bytes:
        with self._making:
            is_last = self._is_ending
            key, intervals = self._in_session(lambda: self._find(job))
            cached = self._cache[key] = self._cache.pop(key, _Cached())
            if len(self._cache) > _MOST_CACHED_JOBS:
                del self._cache[next(iter(self._cache))]
            if self._is_due(cached) and cached.intervals != intervals:
                began_s = time.process_time()
                profile = self._profile(key, self._in_session(lambda: self._history(key)))
                cached.data, cached.intervals = cached.maker.of(profile), intervals
                cached.due_s = time.monotonic() + (time.process_time() - began_s) / _CORES
            self._asked_s = time.monotonic()
            if is_last:
                self._has_last_data.set()
            return cached.data

    def _in_session(self, task: Callable[[], _Result]) -> _Result:
        result = Future[_Result]()
        self._tasks.put((task, result))
        if not wait([result], _STALE_S).done:
            raise UnreachableError("opprofd is busy")
        return result.result()

    def _is_due(self, cached: _Cached) -> bool:
        return self._is_ending or time.monotonic() >= cached.due_s

    def _find(self, job: str) -> tuple[JobKey, int]:
        if key := next((key for key in self._state.jobs() if _key_text(key) == job), None):
            return key, self._state.activity(key).intervals
        raise NotFoundError("there is no such job")

    def _history(self, job: JobKey) -> list[Window]:
        collector = self._state.collector
        return collector.history.windows(set(map(process_key, by_job(collector.totals.windows())[job])))

    def _profile(self, job: JobKey, windows: list[Window]) -> Profile:
        names = (window.process.name for window in trainers_among(windows))
        profile = Profile([("", InMemory(windows))], next(names, "") or job.id)
        # For the command that gives the same figures in a terminal.
        sources = [str(self._recording)] if self._recording else self._daemons or []
        profile.arguments = Arguments(sources, None if self._daemons is None else job.id)
        return profile

    def _news(self, job: str) -> News:
        running = self._state.jobs()
        key = next((key for key in running if _key_text(key) == job), None) or next(iter(running), None)
        news = News(jobs=[] if self._daemons is None else self._list())
        silence_s = 0.0
        if key is not None:
            intervals, silence_s = self._state.activity(key)
            if (cached := self._cache.get(key)) and not self._is_due(cached):
                intervals = cached.intervals
            news.job, news.version = _key_text(key), f"{self._run_id} {intervals} {self._is_ending}"
        down = [node.address for node in self._state.collector.nodes if not node.up]
        if self._is_ending:
            news.text, news.tone = "Profiling has ended. This is its last data.", "gone"
        elif down:
            more = f" and {len(down) - _MOST_NODES_NAMED} more" * (len(down) > _MOST_NODES_NAMED)
            news.text, news.tone = (
                printable(f"No answer from {', '.join(down[:_MOST_NODES_NAMED])}{more}"),
                "stale",
            )
        elif key is not None and not running[key]:
            news.text, news.tone = "This job is no longer profiled", "stale"
        elif silence_s > _STALE_S:
            news.text, news.tone = f"No new samples for {format_ms(1000 * round(silence_s))}", "stale"
        else:
            news.text = "Live"
        return news

    def _list(self) -> list[ListedJob]:
        running = self._state.jobs()
        keys = list(map(_key_text, running))
        if time.monotonic() >= self._list_due_s or keys != [job.key for job in self._listed]:
            began_s = time.thread_time()
            rows = {JobKey(row.id or "", row.user or ""): row for row in self._state.report(False).jobs}
            names = job_names(running)
            self._listed = [
                ListedJob(
                    _key_text(key),
                    printable(names[key] or "(unnamed)"),
                    [printable(fact) for fact in (*job_facts(row), "ended" * (not running[key])) if fact],
                    row.verdict.outcome if row.verdict else None,
                    printable(row.verdict.headline) if row.verdict else "",
                )
                for key in running
                if (row := rows.get(key))
            ]
            self._list_due_s = time.monotonic() + (time.thread_time() - began_s) / _CORES
        return self._listed


def _key_text(job: JobKey) -> str:
    """As the page's data names a job."""
    return "/".join(filter(None, (job.user, job.id))) or "job"
