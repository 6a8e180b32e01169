"""Screens name the package that holds a shared object. Programs still get the object's own name."""

import pytest

from opprofd.analysis.classify.labels import package_of_file
from opprofd.analysis.report import build_report
from opprofd.analysis.views import table
from tests.support.made_windows import blank


@pytest.mark.parametrize(
    ("path", "package"),
    [
        ("/env/lib/python3.11/site-packages/PIL/_imaging.cpython-311-x86_64-linux-gnu.so", "PIL"),
        ("/usr/lib/python3/dist-packages/numpy.libs/libopenblas-0cf96a72.so", "numpy"),
        ("/env/site-packages/ops-1.0.egg/ops/_C.so", "ops"),
        ("/env/site-packages/_cffi_backend.so", None),
        ("/usr/lib/libjpeg.so.62", None),
    ],
)
def test_the_package_follows_from_the_path(path, package):
    assert package_of_file(path) == package


def test_a_package_has_one_row_on_screen():
    window = blank(1).window
    for name, ms in {"aten::mm": 4, "(in _imaging)": 3, "(in _webp)": 2, "(in libz)": 1}.items():
        window.native.operators.add(name=name, samples=ms, self_ns=ms * 10**6, total_ns=ms * 10**6)
    for name in ("(in _imaging)", "(in _webp)"):
        window.native.packages.add(name=name, package="PIL")
    report = build_report([window])
    shown = [row[:2] for row in table(report, "operators", medium="terminal")[0].rows]
    assert shown == [("(in PIL)", 5), ("aten::mm", 4), ("(in libz)", 1)]
    assert [row[0] for row in table(report, "operators")[0].rows][1:3] == ["(in _imaging)", "(in _webp)"]
