"""That different things read differently, and one thing the same, in tables and exports."""

import random
from collections import Counter

import pytest

from opprofd.analysis.classify.namesakes import telling_apart
from opprofd.analysis.diff import compare
from opprofd.analysis.exports import export
from opprofd.analysis.exports.weights import measures
from opprofd.analysis.views import VIEWS, table
from opprofd.analysis.window.names import FullNames
from opprofd.analysis.window.stacks import Frame
from opprofd.analysis.window.wording import file_label
from tests.support.export_profiles import add_stack, profile_of
from tests.support.made_windows import blank
from tests.support.named_windows import (
    DATA_UTILS,
    MAIN,
    MODEL_UTILS,
    NET,
    SHARES,
    communicating_windows,
    confusing_windows,
)
from tests.support.stepping_windows import stepping


def texts(one):
    return [
        [column.format(value) for column, value in zip(one.columns, row, strict=True)] for row in one.rows
    ]


def test_a_function_has_one_name_under_every_measure(tmp_path):
    profile = profile_of(confusing_windows())
    found = measures(profile.totals)
    for measure in ("wall", "cpu", "operator"):
        frames = {frame for stacks in found[measure].values() for stack in stacks for frame in stack}
        assert {frame.function for frame in frames if frame.line == NET.line} == {"Net.forward"}
    export(profile, tmp_path / "stacks.folded", weight="operator")
    assert ";Net.forward (" in (tmp_path / "stacks.folded").read_text()


def test_a_method_never_takes_the_name_of_another_class():
    draft = blank(1)
    for name, line in ("Net.forward", 10), ("Net.forward", 14), ("Head.forward", 30):
        add_stack(draft, [Frame(name, "/w/model.py", line)], 1)
    bare = [Frame("forward", "/w/model.py", line) for line in (12, 30, 50)] + [
        Frame("forward", "/w/b.py", 12)
    ]
    named = FullNames([draft.window]).of(tuple(bare))
    assert [frame.function for frame in named] == ["Net.forward", "Head.forward", "forward", "forward"]


def test_files_of_one_name_are_told_apart_in_tables():
    (breakdown, _) = table(profile_of(confusing_windows()).report, "breakdown", medium="terminal")
    cells = {cell for row in texts(breakdown) for cell in row}
    assert {"data/utils.py:7", "model/utils.py:7", "fit.py:22"} <= cells


def test_a_finding_says_which_of_two_files_it_means():
    parts = ("(python)", (MAIN, DATA_UTILS), 1600), ("aten::mm", (MAIN, MODEL_UTILS), 400)
    windows = [stepping(parts).window for _ in range(8)]
    for index, window in enumerate(windows):
        window.start_unix_ns += index * window.duration_ns
    verdict = profile_of(windows).verdict
    assert "(data/utils.py:7)" in verdict.headline


def test_a_diff_keeps_them_apart_across_checkouts():
    after = confusing_windows(SHARES | {DATA_UTILS: 0.2, MODEL_UTILS: 0.1}, folder="/checkout")
    diff = compare(profile_of(confusing_windows()), profile_of(after))
    changes = {row.frame.file: round(row.delta_ms) for row in diff.breakdown if row.frame}
    assert {file: ms for file, ms in changes.items() if ms} == {"data/utils.py": 10, "model/utils.py": -10}


def test_checkouts_agree_on_labels_even_where_one_lacks_a_file():
    first, second = ["/a/utils.py", "/a/data/utils.py"], ["/b/utils.py", "/b/data/utils.py"]
    with telling_apart(first, second, ["/c/data/utils.py"], ["/d/utils.py"]):
        labels = list(map(file_label, [*first, *second, "/d/utils.py", "/c/data/utils.py"]))
    assert labels == ["utils.py", "data/utils.py"] * 3


def test_no_two_files_share_a_label_and_a_library_gives_way():
    chance = random.Random(0)
    for _ in range(200):
        folders = ("", "/", "/a/", "/b/", "a/", "/a/b/", "/b/b/", "/env/site-packages/a/")
        files = {chance.choice(folders) + chance.choice(("x.py", "y.py")) for _ in range(5)}
        with telling_apart(files):
            assert len(set(map(file_label, files))) == len(files), files
    files = "/w/utils.py", "/env/site-packages/torch/utils.py"
    with telling_apart(files):
        assert list(map(file_label, files)) == ["utils.py", "torch/utils.py"]


def test_hidden_communication_is_a_share_of_communication():
    report = profile_of(communicating_windows()).report
    (time,) = table(report, "gpu", medium="terminal")
    assert [column.name for column in time.columns[2:]] == ["of all GPU time", "of communication"]
    assert texts(time)[-2:] == [
        ["hidden communication", "15.0 ms", "15%", "75%"],
        ["exposed communication", "5.00 ms", "5.0%", "25%"],
    ]
    (in_csv,) = table(report, "gpu")
    assert (in_csv.columns[2].key, in_csv.rows[-1]) == ("share", ("overlap", 15, 0.15, 0.75))


@pytest.mark.parametrize("medium", ["terminal", "file"])
def test_no_view_has_two_tables_of_one_title(every_kind_of_profile, medium):
    for profile in every_kind_of_profile:
        for view in VIEWS:
            titles = Counter(one.title for one in table(profile.report, view, medium=medium))
            assert set(titles.values()) <= {1}, (profile.name, view)
