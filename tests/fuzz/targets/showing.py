"""What the commands do with a file once it has been opened."""

import contextlib
import io
import zlib

from opprofd.analysis.diff import compare
from opprofd.analysis.exports.formats import FORMATS, export
from opprofd.analysis.loading import load
from opprofd.analysis.views import VIEWS
from opprofd.cli.views.report import ReportOptions, print_document, print_views


def _view(name, per_thread=False):
    return lambda profile, _: print_views(profile, ReportOptions([name], None, None, 3, per_thread))


def _export(name):
    return lambda profile, folder: export(profile, folder / "export", name, overwrite=True)


USES = [
    lambda profile, _: print_document(profile, ReportOptions(["hangs"], None, None, None, False)),
    lambda profile, _: compare(profile, profile, 0.1),
    *map(_view, dict.fromkeys(["overview", *VIEWS])),
    _view("operators", per_thread=True),
    _view("stacks", per_thread=True),
    *map(_export, FORMATS),
]


def show(path, folder):
    """Makes the report and one other use of it. All of them would take too long, so the input picks one."""
    profile = load([path])
    assert profile.report
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
        USES[zlib.crc32(path.read_bytes()) % len(USES)](profile, folder)
