"""Asking the page's model in a browser, and comparing its answers with the report's."""

import base64
import math
import shlex
from collections import Counter
from importlib.resources import files

import msgspec

from opprofd.analysis.exports.weights import measures
from opprofd.analysis.loading import load
from opprofd.analysis.report import build_report
from opprofd.analysis.views.catalogue import tables_on_page
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.window.stacks import Frame
from opprofd.common.units import MS

_DESCRIBING = ("phase", "line is", "in", "warnings")
_ALSO_DESCRIBING = {
    "kernels": ["operator"],
    "threads": ["thread"],
    "ranks-ranks-and-their-processes": ["name"],
}
_VIEW = """
const view = run.view(arguments[0]);
const plain = (table) => ({ ...table, details: table.details && table.rows.map((_, row) => table.details(row)) });
const bar = (one) => one && { ...one, parts: one.parts.map((part) => ({ ...part, open: part.open() })), phases: null };
const totals = ({ name }) => [name, view.stacks(name).owners.flatMap(({ ms }) => ms).reduce((a, b) => a + b)];
const asked = ["command", "isExact", "durationMs", "shown", "steps", "limit", "communication", "slowest", "selection"];
return {
  ...Object.fromEntries(asked.map((name) => [name, view[name]])),
  tables: view.tables.map(plain), host: bar(view.host), gpu: bar(view.gpu), workers: bar(view.workers),
  stacks: Object.fromEntries(view.measures.map(totals)),
};
"""


class Model:
    """The model's scripts alone, in an empty page."""

    def __init__(self, browser):
        self._driver = browser.driver
        self._driver.get("about:blank")
        folder = files("opprofd.analysis.exports.html") / "scripts/model"
        scripts = [path.read_text() for path in sorted(folder.iterdir())]
        self._driver.execute_script("\n".join(['"use strict";', *scripts, "window.openRun = openRun;"]))

    def open(self, data):
        """Returns the jobs."""
        script = "return openRun(arguments[0]).then((run) => (window.run = run).jobs)"
        return self._driver.execute_script(script, base64.b64encode(data).decode())

    def ask(self, script, *arguments):
        wrapped = f"return JSON.stringify((function () {{ {script} }})(...arguments))"
        return msgspec.json.decode(self._driver.execute_script(wrapped, *arguments))

    def view(self, **selection):
        return self.ask(_VIEW, selection)


def random_selection(rng, job):
    first, stop = sorted(rng.sample(range(len(job["edges"])), 2))
    rank = rng.choice([None, *(rank["id"] for rank in job["ranks"] if rank["rank"] is not None)])
    return {"job": job["id"], "since": job["edges"][first], "until": job["edges"][stop], "rank": rank}


def profile_for(view):
    """What the view's own command reads."""
    words = shlex.split(view["command"])[2:]
    first_flag = next((place for place, word in enumerate(words) if word.startswith("--")), len(words))
    flags = dict(zip(words[first_flag::2], words[first_flag + 1 :: 2], strict=True))
    ranks = [int(rank) for rank in flags["--rank"].split(",")] if "--rank" in flags else ()
    return load(words[:first_flag], flags.get("--since"), flags.get("--until"), ranks, flags.get("--job"))


def differences(view):
    """The page keeps its tables to the nanosecond, and each of thousands of stacks to the microsecond."""

    def is_equal(name, ours, theirs):
        if isinstance(ours, str | None) or isinstance(theirs, str | None):
            return ours == theirs
        least = 0.5 if name.startswith("stacks") else 1e-6 if "share" in name else 1e-4
        return math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=least)

    return [pair for pair in figure_pairs(view, profile_for(view)) if not is_equal(*pair)]


def figure_pairs(view, profile):
    """(name, the page's figure, the report's) for each figure of the view, or of the report's JSON and tables."""
    report = msgspec.json.decode(profile.report.to_json())
    yield "duration", view["durationMs"], report["duration_ms"]
    for name in ("unit", "count", "mean_ms", "min_ms", "max_ms", "scale_ms"):
        yield f"steps {name}", (view["steps"] or {}).get(name), (report["steps"] or {}).get(name)

    def is_shown(row):
        return view["shown"]["id"] == (
            f"{row['pid']}@{row['host']}" if row["rank"] is None else str(row["rank"])
        )

    host = [row for row in report["breakdown"] if row["role"] == "trainer" and is_shown(row)]
    yield from _bar_pairs("host", view["host"], host)
    if on_gpu := list(filter(is_shown, report["gpu_breakdown"])):
        yield from _bar_pairs("gpu", view["gpu"], on_gpu)
    for name in ("communication_ms", "exposed_ms"):
        theirs = (report["gpu_time"] or {}).get(name.replace("exposed", "exposed_communication"), 0)
        yield name, (view["communication"] or {}).get(name, 0), theirs
    for name, owners in measures(profile.totals).items():
        yield f"stacks {name}", view["stacks"].get(name), sum(own.total() for own in owners.values()) / MS

    shown = [window for window in profile.totals if str(window.process.rank) == view["shown"]["id"]]
    alone = profile.report if len(profile.report.jobs[0].ranks) < 2 else build_report(shown)
    wanted = [
        (name, table)
        for report, scopes in ((profile.report, ("job", "latest")), (alone, ("shown",)))
        for name, table in tables_on_page(report, Layout("page"))
        if table.scope in scopes
    ]
    tables = {(table["view"], table["title"]): table for table in view["tables"]}
    for name, table in wanted:
        same_view = [one for (other, _), one in tables.items() if other == name]
        ours = tables.get((name, table.title)) or (same_view[0] if name in ("breakdown", "workers") else None)
        yield from _table_pairs(ours["id"] if ours else table.title, ours, table)
    yield "tables", len(tables), len(wanted)


def _bar_pairs(name, bar, rows):
    parts = (bar or {}).get("parts", [])
    for figure in ("share", "step_ms"):
        ours = Counter({part["activity"]: part[figure] or 0 for part in parts})
        theirs = Counter()
        for row in rows:
            theirs[row["activity"]] += row[figure] or 0
        yield from ((f"{name} activity {figure}", ours[key], theirs[key]) for key in ours | theirs)
    ours, theirs = Counter(), Counter()
    for table in (table for part in parts for table in part["open"] if table["id"] == "lines"):
        for line, *_, share, _ in table["rows"]:
            ours[Frame(**line)] += share
    for row in (row for row in rows if row["frame"]):
        theirs[Frame(**row["frame"])] += row["share"]
    yield from ((f"{name} line share", ours[key], theirs[key]) for key in ours | theirs)


def _table_pairs(name, ours, table):
    """Rows are matched by their texts and ids, but for those that only describe a row."""
    if ours is None:
        yield f"{name} rows", 0, len(table.rows)
        return
    headings = [f"{column['group']} {column['name']}".strip() for column in ours["columns"]]
    described = (*_DESCRIBING, *_ALSO_DESCRIBING.get(name, ()))
    texts = (column.heading for column in table.columns if column.is_text or column.kind == "id")
    naming = [heading for heading in texts if heading in headings and heading not in described]

    def by_name(rows, headings):
        found = {}
        for row in rows:
            cells = {
                heading: Frame(**cell) if isinstance(cell, dict) else cell
                for heading, cell in zip(headings, row, strict=True)
            }
            found.setdefault(tuple(cells.get(heading) for heading in naming), []).append(cells)
        return found

    left, right = by_name(ours["rows"], headings), by_name(table.rows, [c.heading for c in table.columns])
    for key in left | right:
        for column in table.columns:
            if not column.is_text and column.kind != "id":
                sums = (
                    sum(row.get(column.heading) or 0 for row in side.get(key, ())) for side in (left, right)
                )
                yield f"{name} {column.heading}", *sums
    if table.details:
        opened = {row[0]: details for row, details in zip(ours["rows"], ours["details"] or (), strict=False)}
        for row, details in zip(table.rows, table.details, strict=True):
            for detail in details:
                same = next((one for one in opened.get(row[0], ()) if one["title"] == detail.title), None)
                yield from _table_pairs(f"{name} {detail.title}", same, detail)
