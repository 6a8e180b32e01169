"""Fills the generated parts of docs/reference from the code: `python -m tests.tools.reference`.

A page marks a table as `<!-- generated: NAME -->...<!-- end -->`, where NAME is one of BLOCKS, and a single
figure as `<!--MODULE.CONSTANT-->...<!---->`, where the module's name leaves out `opprofd.`.
"""

import pkgutil
import re
from collections import Counter, defaultdict, deque
from itertools import starmap
from pathlib import Path
from types import NoneType
from typing import get_args, get_origin, get_type_hints

import click

from opprofd.analysis.diff import Diff
from opprofd.analysis.exports import FORMATS
from opprofd.analysis.report import Report
from opprofd.analysis.report.dump import Dump
from opprofd.analysis.views.catalogue import VIEWS
from opprofd.cli.app import build_app
from opprofd.cli.job_metrics.series import HELP as JOB_HELP
from opprofd.client.fleet.statuses import JobStatus
from opprofd.common.settings import SETTINGS
from opprofd.common.units import SECOND
from opprofd.daemon.api.interceptor import _READ_METHODS
from opprofd.daemon.api.metrics.catalogue import HELP
from opprofd.daemon.command import serve

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs" / "reference").glob("*.md"))


def code(*names):
    return ", ".join(f"`{name}`" for name in names)


def table(headings, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def spellings(option):
    return ", ".join([*sorted(option.opts, key=lambda name: name[1] == "-"), *option.secondary_opts])


def spell(option):
    return code(f"{spellings(option)} {option.metavar or ''}".strip())


def commands():
    """What a flag means is left to `--help`. Flags are the same if they have the same help."""
    app = build_app([serve])
    settings = {setting.flag for setting in SETTINGS.values()}
    flags = {
        name: [
            (spell(option), option.help)
            for option in command.params
            if isinstance(option, click.Option) and not option.hidden
        ]
        for name, command in app.commands.items()
    }
    of_settings = {flag for flag in flags["attach"] if settings & set(re.findall(r"--[\w-]+", flag[0]))}
    for name, command in app.commands.items():
        if settings <= {flag for option in command.params for flag in option.opts}:
            flags[name] = [flag for flag in flags[name] if flag not in of_settings]
    uses = Counter(flag for own in flags.values() for flag in own)

    def row(name, command):
        usage = " ".join([name, *(metavar for metavar, _ in command.arguments)])
        summary = " ".join(command.help.split()).partition(". ")[0].rstrip(".")
        return code(usage), f"{summary}.", ", ".join(flag[0] for flag in flags[name] if uses[flag] == 1)

    shared = ", ".join(flag[0] for flag, count in uses.items() if count > 1)
    listed = table(("command", "purpose", "its own flags"), starmap(row, app.commands.items()))
    return f"{listed}\n\nSeveral commands share {shared}."


def settings():
    options = {option.name: option for option in build_app().commands["attach"].params}

    def row(setting):
        option = options[setting.keyword]
        allowed = f" It must be {setting.range.words}." if setting.range else ""
        meaning = option.help + " It turns tracing on." * setting.starts_tracing + allowed
        return code(setting.key), spell(option), meaning

    return table(("key", "flag", "meaning"), map(row, SETTINGS.values()))


def fields(document):
    """A row for each type of object in a JSON document, under the outermost keys that hold one."""
    places, queue = defaultdict(list), deque([(document, "")])
    while queue:
        kind, path = queue.popleft()
        if get_origin(kind):
            path += "[]" * (get_origin(kind) in (list, tuple))
            queue.extendleft((part, path) for part in get_args(kind))
        elif hasattr(kind, "__struct_fields__") or hasattr(kind, "_fields"):
            if not places[kind]:
                queue.extend((hint, f"{path}.{name}") for name, hint in get_type_hints(kind).items())
            if not places[kind] or path.count(".") == 1:
                places[kind].append(path[1:])

    def row(kind, paths):
        names = [
            code(name) + "?" * (NoneType in get_args(hint)) for name, hint in get_type_hints(kind).items()
        ]
        return "the document" if kind is document else code(*paths), ", ".join(names)

    return table(("object", "fields"), starmap(row, places.items()))


def views():
    by_thread = code(*(name for name, view in VIEWS.items() if view.by_thread))
    return f"The views are {code(*VIEWS)}.\n`--per-thread` applies to {by_thread}."


def formats():
    rows = [
        (code(name), code(*one.suffixes), code(*(f"--{flag}" for flag in one.options)))
        for name, one in FORMATS.items()
    ]
    return table(("`--format`", "suffixes", "flags"), rows)


def metrics(meanings=HELP):
    return table(("metric", "meaning"), [(code(f"opprofd_{name}"), text) for name, text in meanings.items()])


def rpcs():
    proto = (ROOT / "protos/opprofd/protos/v1/service.proto").read_text(encoding="utf-8")
    names = re.findall(r"^ *rpc (\w+)", proto, re.MULTILINE)
    rows = [
        ("read", code(*(name for name in names if name in _READ_METHODS))),
        ("control", code(*(name for name in names if name not in _READ_METHODS))),
    ]
    return table(("role", "RPCs"), rows)


BLOCKS = {
    "commands": commands,
    "settings": settings,
    "report fields": lambda: fields(Report),
    "diff fields": lambda: fields(Diff),
    "job fields": lambda: fields(JobStatus),
    "dump fields": lambda: fields(Dump),
    "views": views,
    "formats": formats,
    "metrics": metrics,
    "job_metrics": lambda: metrics(JOB_HELP),
    "rpcs": rpcs,
}


def figure(name):
    """A constant in the unit that its name ends in. A fraction is a share."""
    value = pkgutil.resolve_name(f"opprofd.{name}")
    if name.endswith("_BYTES"):
        return f"{value / 2**30:g} GiB" if value >= 2**30 else f"{value / 2**20:g} MiB"
    if name.endswith("_NS"):
        return f"{value / SECOND:g} s"
    return f"{value:.0%}" if value < 1 else f"{value:,.12g}"


def fill(text):
    text = re.sub(
        r"(<!-- generated: (.+?) -->).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n\n{BLOCKS[match[2]]()}\n\n{match[3]}",
        text,
        flags=re.DOTALL,
    )
    return re.sub(r"(<!--([\w.]+)-->).*?<!---->", lambda match: f"{match[1]}{figure(match[2])}<!---->", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(fill(page.read_text(encoding="utf-8")), encoding="utf-8")
