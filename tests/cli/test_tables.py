"""One definition of a table serves every output, and the terminal draws it within its size."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from opprofd.analysis.exports import export
from opprofd.analysis.exports.html.data import page_data
from opprofd.analysis.report import build_report
from opprofd.analysis.views import VIEWS, operators, table
from opprofd.analysis.views.catalogue import View
from opprofd.analysis.views.fields import Field
from opprofd.analysis.views.layout import Layout
from opprofd.analysis.window.merge import merge
from opprofd.analysis.window.stacks import Frame
from opprofd.cli.live.pages import page
from opprofd.cli.views.report import ReportOptions, print_views
from opprofd.cli.views.tables import print_tables
from tests.support.cli import opprofd
from tests.support.export_profiles import add_stack, profile_of, training_windows
from tests.support.made_windows import arbitrary, blank, sampled

MANY_OPERATORS = {f"aten::operator_with_a_long_name_{n}": 40 - n for n in range(30)}
CROWDED = build_report(merge(sampled(1, weights=MANY_OPERATORS, pid=100 + n, rank=n) for n in range(20)))


def test_a_view_that_is_listed_once_reaches_every_output(monkeypatch, tmp_path, capsys):
    def waits(report, layout):
        fields = Field("activity", "text", "name"), Field("waited", "time", "wall_ms")
        return layout.table("Waits", report.phases, fields)

    monkeypatch.setitem(VIEWS, "waits", View(lambda *given: [waits(*given)], waits, page=waits))
    profile = profile_of(training_windows())
    drawn = ["ACTIVITY  waited", "forward   4.50 s", "data      1.50 s"]
    assert [text.plain for text in page(profile.report, "", 100, 40)][-3:] == drawn
    print_views(profile, ReportOptions(["overview", "waits"], None, None, None, False))
    assert capsys.readouterr().out.count("\n".join(drawn[1:])) == 2
    export(profile, tmp_path / "out.csv", view="waits")
    assert (tmp_path / "out.csv").read_text() == "activity,waited_ms\nforward,4500.0\ndata,1500.0\n"
    assert b'"waited"' in gzip.decompress(page_data(profile))


def test_the_help_names_every_view():
    listed = opprofd("report", "--help").stdout.partition("--view")[2].partition("--sort")[0]
    assert [name for name in VIEWS if name not in listed] == []


@pytest.mark.parametrize("top", [1, 5, 28, 29, 30, 31])
def test_the_last_row_of_a_summary_holds_all_that_was_cut(top):
    drawn = operators.summary(CROWDED, Layout("summary", top=top))
    _, self_ms, shares, _ = zip(*drawn.rows, strict=True)
    assert (sum(self_ms), sum(shares)) == pytest.approx((20 * 2000, 1))
    assert len(drawn.rows) == min(top + 1, 30)
    assert (drawn.rows[-1][0] == f"({30 - top} more)") == (top < 29)


@given(st.integers(60, 200), st.integers(20, 60), st.sampled_from(["", "o", "r"]))
def test_the_live_screen_is_filled_and_not_overrun(width, height, key):
    lines = [text.plain for text in page(CROWDED, key, width, height)]
    assert len(lines) == min(height, {"": height, "o": 3 + 30, "r": 3 + 20}[key])
    assert max(map(cell_len, (text for text in lines if "█" not in text))) <= width


@given(st.integers(0, 2**32), st.sampled_from(["", "o", "s", "r", "f"]))
def test_the_live_screen_draws_whatever_is_known(seed, key):
    report = build_report([arbitrary(1, seed), arbitrary(1, seed + 1, pid=101)])
    assert all(text.plain.isprintable() for text in page(report, key, 80, 22))


def test_a_terminal_keeps_the_column_that_was_sorted_by(capsys):
    report = profile_of(training_windows()).report
    for key, other in (("min", "max"), ("max", "min")):
        print_tables(
            table(report, "calls", key, "ns", medium="terminal"), Console(force_terminal=True, width=80)
        )
        headings = capsys.readouterr().out.splitlines()[1]
        assert key in headings and other not in headings


def test_a_frame_is_drawn_whole_whatever_its_name(capsys):
    draft = blank(1)
    add_stack(draft, [Frame("a > b", "/w/train.py", 3)], 10)
    print_tables(table(build_report([draft.window]), "stacks", medium="terminal"), Console())
    assert capsys.readouterr().out.splitlines()[-1] == "      a > b train.py:3"
