"""What the page knows: each job's reports by rank and time, in a form that scripts/model adds up.

See docs/internals/page.md.
"""

import gc
import gzip
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import msgspec

from opprofd.analysis.classify.namesakes import files_of, telling_apart
from opprofd.analysis.exports.html.clock import zones
from opprofd.analysis.exports.html.data.job import JobData, Memory
from opprofd.analysis.exports.html.data.pool import Pool, as_text
from opprofd.analysis.exports.html.data.stacks import Tree
from opprofd.analysis.exports.weights import TITLES, choose
from opprofd.analysis.profile import Profile
from opprofd.analysis.recording.opening import reading
from opprofd.analysis.views import VIEWS
from opprofd.analysis.views.breakdown import WAITS_MORE
from opprofd.analysis.window import process_key
from opprofd.analysis.window.jobs import by_job

_ROWS_AN_UPDATE = 6000
_OBJECTS_A_COLLECTION = 100_000
_QUICK = 4  # gzip's higher levels take thrice as long, and save a fortieth


def page_data(profile: Profile, weight: str | None = None, against: Profile | None = None) -> bytes:
    """JSON in gzip. With `against`, the page compares the two."""
    return PageData(None).of(profile, weight, against)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Parts are many small objects without cycles, on which the collector would spend a seventh of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class PageData:
    """Makes the data of a growing profile again and again, and reads only the ranges that have changed.

    Each update works on the ranges that it could do without for only so many rows, so that none takes long.
    """

    def __init__(self, rows_an_update: int | None = _ROWS_AN_UPDATE) -> None:
        self._rows_an_update = rows_an_update
        self._tree, self._memory = Tree(), Memory()

    @_collecting_seldom()
    def of(self, profile: Profile, weight: str | None = None, against: Profile | None = None) -> bytes:
        profiles = [profile, against] if against else [profile]
        sides = {"A": profile, "B": against} if against else profile.runs()
        pool, measured = Pool(), set[str]()
        jobs: list[dict[str, Any]] = []
        with telling_apart(*(files_of(one.totals) for one in sides.values())):
            for side, one in sides.items():
                with reading(one.name):
                    jobs += self._jobs(side, one, pool, measured)
            tree = self._tree.data(pool.files)
        self._memory.forget_unused()
        edges = [edge for job in jobs for edge in job["edges"]] or [0]
        measures = {name: title for name, title in TITLES.items() if name in measured}
        head = {
            "title": " against ".join(map(_file_names, profiles)),
            "weight": choose(measures, weight) if measures else None,
            "measures": measures,
            "notes": [note for one in profiles for note in one.notes],
            "compares": against is not None,
            "zones": zones(min(edges), max(edges)),
            "order": list(VIEWS),
            "waitsMore": WAITS_MORE,
        }
        data = as_text(head) | {"jobs": jobs, "pool": pool.items, "tree": tree}
        return gzip.compress(msgspec.json.encode(data), _QUICK, mtime=0)

    def _jobs(self, side: str, profile: Profile, pool: Pool, measured: set[str]) -> Iterator[dict[str, Any]]:
        streams, jobs = profile.streams(), by_job(profile.totals)
        for key in sorted(jobs):
            totals, report = jobs[key], profile.reports[key]
            processes, name = set(map(process_key, totals)), "/".join(filter(None, (side, key.user, key.id)))
            own = [stream for stream in streams if stream.process in processes]
            job = JobData(name, totals, own, self._tree, self._memory)
            if self._rows_an_update is not None:
                job.leave_for_later(self._rows_an_update)
            history = [window for window in profile.history if process_key(window) in processes]
            names = (process.name for process in report.processes if process.name)
            head = job.head(report, history) | {
                "id": name or "job",
                "name": key.id,
                "user": key.user,
                "title": next(names, None) or _file_names(profile),
                "side": side,
                "files": list(map(shlex.quote, profile.arguments.files)),
                "job": _quoted(key.id if len(jobs) > 1 else profile.arguments.job),
                "onlyRanks": sorted(profile.arguments.ranks),
                "isRecorded": any(window.attachment_id for window in totals),
            }
            parts = [list(job.parts(rank)) for rank in job.ranks]
            measured.update(one.measure for own in parts for part in own if part for one in part.stacks)
            yield as_text(head) | {"parts": [[part and pool.part(part) for part in own] for own in parts]}


def _quoted(text: str | None) -> str | None:
    return shlex.quote(text) if text else None


def _file_names(profile: Profile) -> str:
    return ", ".join(PurePath(file).name for file in profile.name.split(", "))
