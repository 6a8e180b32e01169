"""The formats by name and suffix, and the options that each takes.

A writer imports what it needs when it runs, since some need numpy.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from opprofd.analysis.exports import weights
from opprofd.analysis.exports.destination import check_destination, is_stream, open_destination
from opprofd.common.errors import OpprofdError, UsageError

if TYPE_CHECKING:
    from opprofd.analysis.profile import Profile

_LAUNCHES = "launches"


class Export:
    """One export, checked before any profile is read. `path` may be `-`, for standard output."""

    def __init__(
        self,
        path: str | Path,
        format: str | None = None,
        *,
        weight: str | None = None,
        view: str | None = None,
        columns: Sequence[str] | None = None,
        sort: str | None = None,
        unit: str | None = None,
        top: int | None = None,
        overwrite: bool = False,
    ) -> None:
        self.path, self.overwrite = Path(path), overwrite
        self.format = _named(format) if format else _by_suffix(self.path)
        self.weight = weight and weight.lower().removesuffix("s")
        self.view, self.columns, self.sort, self.unit, self.top = view, columns, sort, unit, top
        self.notes: list[str] = []
        """What the user should know about what was written."""
        for option in ("weight", "view", "columns", "sort", "unit", "top"):
            if getattr(self, option) is not None and option not in FORMATS[self.format].options:
                takers = ", ".join(name for name, one in FORMATS.items() if option in one.options)
                raise UsageError(f"--{option} does not apply to {self.format}", f"it is for {takers}")
        if self.weight is not None and self.weight not in weights.TITLES:
            raise UsageError(f"--weight: {weight!r} is unknown", f"choose from {', '.join(weights.TITLES)}")
        if self.format in ("csv", "kvp"):
            self._check_view()
        check_destination(self.path, overwrite)

    def write(self, profile: "Profile") -> None:
        compress = self.format == "pprof" or self.path.suffix.lower() == ".gz"
        with open_destination(self.path, self.overwrite, compress, FORMATS[self.format].is_private) as file:
            FORMATS[self.format].write(self, profile, file)

    def _check_view(self) -> None:
        from opprofd.analysis.views import view_name

        self.view = view_name(self.view or ("operators" if self.format == "csv" else _LAUNCHES), (_LAUNCHES,))
        if self.format == "kvp" and self.view != _LAUNCHES:
            raise UsageError(f"the {self.view} view cannot be written as kvp", "use --format csv")
        if self.view == _LAUNCHES and (self.sort or self.unit or self.top):
            raise UsageError("launches take no --sort, --unit or --top", "all are listed, in microseconds")

    def weigh(self, profile: "Profile") -> tuple[dict[str, weights.Measure], str]:
        """The profile's measures, and the one that leads."""
        found = weights.measures(profile.totals)
        weight = weights.choose(found, self.weight)
        self.notes.append(f"weighted by {weights.TITLES[weight]}")
        return found, weight


def export(profile: "Profile", path: str | Path, format: str | None = None, **options: Any) -> None:
    """The options are those of `Export`."""
    Export(path, format, **options).write(profile)


def _chrome(_: Export, profile: "Profile", file: BinaryIO) -> None:
    from opprofd.analysis.exports.chrome import write_chrome

    write_chrome(profile, file)


def _pprof(request: Export, profile: "Profile", file: BinaryIO) -> None:
    from opprofd.analysis.exports.pprof import pprof_message
    from opprofd.analysis.recording.opening import reading

    with reading(profile.name):  # only a damaged file has times whose sum overflows
        message = pprof_message(*request.weigh(profile), profile.totals)
    file.write(message.SerializeToString())


def _speedscope(request: Export, profile: "Profile", file: BinaryIO) -> None:
    from opprofd.analysis.exports.speedscope import write_speedscope

    write_speedscope(*request.weigh(profile), profile.name, file)


def _folded(request: Export, profile: "Profile", file: BinaryIO) -> None:
    from opprofd.analysis.exports.folded import write_folded

    found, weight = request.weigh(profile)
    write_folded(found[weight], file)
    if weight in ("wall", "cpu") and "operator" in found:
        request.notes.append("for the traced operators, add --weight operator")


def _html(request: Export, profile: "Profile", file: BinaryIO) -> None:
    from opprofd.analysis.exports.html import write_html

    write_html(profile, request.weight, file)


def _recording(request: Export, profile: "Profile", file: BinaryIO) -> None:
    from opprofd.analysis.exports.recording import write_recording

    write_recording(profile, file, None if is_stream(request.path) else request.path.parent)


def _rows(request: Export, profile: "Profile", file: BinaryIO) -> None:
    if request.view is None or request.view == _LAUNCHES:
        from opprofd.analysis.exports.launches import write_launches

        return write_launches(profile, file, request.format, request.columns)
    from opprofd.analysis.exports.tables import write_view
    from opprofd.analysis.views import table

    tables = table(profile.report, request.view, request.sort, request.unit, request.top)
    if not any(one.rows for one in tables):
        raise OpprofdError(f"the {request.view} view of {profile.name} is empty", tables[0].note)
    write_view(tables, file, request.columns)


class Format(NamedTuple):
    write: Callable[[Export, "Profile", BinaryIO], None]
    suffixes: tuple[str, ...]
    options: tuple[str, ...] = ()
    is_private: bool = False


FORMATS = {
    "html": Format(_html, (".html", ".htm"), ("weight",)),
    "speedscope": Format(_speedscope, (".speedscope.json", ".speedscope"), ("weight",)),
    "chrome": Format(_chrome, (".json", ".trace")),
    "pprof": Format(_pprof, (".pprof", ".pb", ".prof"), ("weight",)),
    "folded": Format(_folded, (".folded", ".collapsed"), ("weight",)),
    "csv": Format(_rows, (".csv",), ("view", "columns", "sort", "unit", "top")),
    "kvp": Format(_rows, (".kvp",), ("view", "columns")),
    "recording": Format(_recording, (".opprof",), is_private=True),
}
"""The first whose suffix matches is taken."""


def _named(name: str) -> str:
    if name.lower() not in FORMATS:
        raise UsageError(f"--format: {name!r} is not a format", f"choose from {', '.join(FORMATS)}")
    return name.lower()


def _by_suffix(path: Path) -> str:
    dotted = "." + path.name.lower().removesuffix(".gz")
    for name, one in FORMATS.items():
        if dotted.endswith(one.suffixes):
            return name
    suffixes = ", ".join(one.suffixes[0] for one in FORMATS.values())
    remedy = f"end it in {suffixes}, or give --format. For a flame graph to look at, use .html"
    raise UsageError(f"cannot tell the format from the name {path}", remedy)
