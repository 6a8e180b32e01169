"""The flame graph, driven in headless Chromium."""

from itertools import groupby

import pytest

from opprofd.analysis.window.stacks import Frame
from opprofd.common.text import printable
from tests.support.export_profiles import (
    HOSTILE_NAMES,
    crowded_windows,
    hostile_windows,
    profile_of,
    training_windows,
)
from tests.support.flame import (
    BACKSPACE,
    CROWD,
    DOWN,
    ENTER,
    ESCAPE,
    RIGHT,
    UP,
    WALL,
    box_spot,
    click,
    crumbs,
    found,
    frame_at,
    give_new_data,
    painted_labels,
    press,
    row_names,
    search,
    settle,
)
from tests.support.named_windows import DATA_UTILS, MODEL_UTILS, NET, SHARES, confusing_windows
from tests.support.page import finding_about
from tests.support.page_jobs import START_MS, slows_down, with_straggler
from tests.support.stepping_windows import FORWARD, stepping, worker

pytestmark = pytest.mark.external


def choose(page, **choices):
    page.driver.execute_script("store.set(arguments[0])", choices)
    settle(page)


def test_it_zooms_and_back_undoes_that(show):
    page = show(training_windows())
    assert frame_at(page, 0.5, 2)[:2] == ["forward", "/w/train.py:22"]
    assert frame_at(page, 0.5, 2)[2].startswith(f"4.50 s, 75% {WALL}")
    frame_at(page, 0.9, 2, click=True)
    assert page.texts("#crumbs > *") == ["All", "<module>", "load", f"1.50 s, 25% {WALL}"]
    assert frame_at(page, 0.1, 0)[0] == "load"
    page.driver.back()
    assert page.texts("#crumbs > *") == ["All", "6.00 s"]
    click(page, "#folding")
    assert frame_at(page, 0.5, 2)[0] == "_call_impl"
    click(page, "#scope option[value=all]")
    assert page.texts("#crumbs b") == ["18.0 s"]
    click(page, "[data-measure=gpu]")
    assert page.texts("#crumbs > *") == ["All", "80.0 ms"]
    assert [frame_at(page, 0.5, depth)[0] for depth in (3, 4, 5)] == ["forward", "aten::mm", "gemm"]


def test_a_word_finds_functions_and_not_their_folders_or_files(show):
    page = show(confusing_windows())
    expected = {
        "AUGMENT": "100 ms, 5.0%",  # which is also the folder of every file
        "data/": "200 ms, 10%",
        "data/utils.py:7": "200 ms, 10%",
        "utils.py": "600 ms, 30%",
        "helper (model/utils.py:7)": "400 ms, 20%",
        "fit.py:22": "800 ms, 40%",
    }
    assert {text: search(page, text) for text in expected} == {
        text: f"Matches: {figures} {WALL}." for text, figures in expected.items()
    }
    for text in ("fit", "data", "time", "thread", "fit.py:2", "it.py:22", "("):
        assert search(page, text).startswith("No match"), text


def test_the_breakdown_s_name_for_native_code_finds_its_box(show):
    page = show([stepping().window, worker(101)])
    name = row_names(page, "workers")[0]
    choose(page, threads="all")
    assert name == "PIL (native)" and search(page, name).startswith("Matches: 2.00 s, 50%")


def test_a_line_says_that_its_wait_for_a_core_is_left_out(show):
    window = stepping([("aten::mm", FORWARD, 2000)]).window
    thread = window.host_figures.threads[0]
    thread.cpu_ns = thread.run_queue_ns = thread.cpu_ns // 2
    page = show([window])
    click(page, "#lines .place")
    assert page.texts("#lines .share") == ["100%"]
    assert found(page) == (
        f"Matches: 1.00 s, 50% {WALL}. That is without its part of the 50% spent waiting for a core."
    )


def test_a_folded_frame_is_found_and_counted_once(show):
    assert search(show(training_windows()), "_call_impl") == f"Matches: 4.50 s, 75% {WALL}."


def test_a_search_keeps_its_base_under_a_zoom(show):
    page = show(confusing_windows())
    whole = search(page, "helper")
    frame_at(page, 0.5, 2, click=True)
    assert found(page) == f"{whole} Inside the zoomed box: 400 ms, 100% of that box."
    assert whole == f"Matches: 600 ms, 30% {WALL}."


@pytest.mark.parametrize("measure", ["wall", "gpu"])
def test_every_label_as_it_is_painted_finds_its_box(show, measure):
    page = show(confusing_windows())
    choose(page, measure=measure, threads="all")
    boxes = []
    for y, texts in groupby(painted_labels(page), lambda text: text[2]):
        for text, x, _ in texts:
            if ".py:" in text:
                boxes[-1][0] += f" {text}"
            else:
                boxes.append([text, x, y])
    assert len(boxes) > 6 and any("…" in label for label, _, _ in boxes)
    pixel = """const canvas = document.querySelector('.flame canvas');
        const copy = new OffscreenCanvas(1, 1).getContext('2d');
        copy.drawImage(canvas, -Math.round(arguments[0]), -arguments[1]);
        const rgb = copy.getImageData(0, 0, 1, 1).data.slice(0, 3);
        const hex = '#' + [...rgb].map((part) => part.toString(16).padStart(2, 0)).join('');
        return hex === getComputedStyle(canvas).getPropertyValue('--match')"""
    for label, x, y in boxes:
        assert search(page, label).startswith("Matches"), label
        assert page.driver.execute_script(pixel, x - 3, y), label


def test_names_are_the_same_under_each_measure_and_leave_room_for_their_place(show):
    page = show(confusing_windows())
    labels = [text for text, _, _ in painted_labels(page)]
    assert "…" in labels[labels.index("long.py:123") - 1]
    assert "model/utils.py:7" in labels
    frame_at(page, 0.2, 2, click=True)
    click(page, "[data-measure=operator]")
    assert crumbs(page) == ["All", "<module>", "Net.forward"]


def test_the_keyboard_alone_works_it_and_a_screen_reader_is_told(show):
    page = show(confusing_windows())

    def spoken():
        tree = page.driver.switch_to.active_element
        item = page.one("#" + tree.get_attribute("aria-activedescendant"))
        assert (tree.aria_role, tree.accessible_name, item.aria_role) == ("tree", "Flame graph", "treeitem")
        return item.accessible_name, item.get_attribute("aria-level")

    press(page, "/", "\t", "\t", DOWN, DOWN, RIGHT)
    name, level = spoken()
    assert name.startswith(f"helper, /w/augment/model/utils.py:7, 400 ms, 20% {WALL}") and level == "3"
    press(page, ENTER)
    assert crumbs(page) == ["All", "<module>", "helper"]
    press(page, UP)
    assert (crumbs(page), spoken()[0][:8]) == (["All", "<module>"], "<module>")
    press(page, BACKSPACE, DOWN, ENTER, ESCAPE)
    assert crumbs(page) == ["All"]
    press(page, "/", "augment", ENTER)
    assert spoken()[0].startswith("augment, /w/augment/fit.py:4, 100 ms, 5.0%")


def test_a_tap_shows_the_share_and_a_second_one_zooms(show):
    page = show(confusing_windows())
    spot = box_spot(page, 0.2, 2)
    page.touch(spot)
    assert f"800 ms, 40% {WALL}; 40.0 ms a step" in page.one("#readout").text
    assert crumbs(page) == ["All"]
    page.touch(spot)
    assert crumbs(page)[-1] == "Net.forward"


def test_it_follows_the_range_and_the_rank_and_says_so(show):
    page = show(with_straggler(4, slow=2))
    rank = page.driver.execute_script("return app.scope.job.ranks[2].id")
    assert "4 ranks" in page.one("#flame-whose").text
    choose(page, rank=rank, range=[START_MS + 8000, START_MS + 16000])
    assert search(page, "aten::mm") == f"Matches: 7.20 s, 90% {WALL}."
    whose = page.one("#flame-whose").text
    assert whose.startswith("Rank 2, ") and "whole run" not in whose


def test_two_ranges_give_the_change_in_each_step(show):
    page = show(slows_down())
    choose(page, baseline=[START_MS, START_MS + 20_000], range=[START_MS + 20_000, START_MS + 40_000])
    assert page.texts("#crumbs b") == ["100 ms → 200 ms a step: +100 ms (+100%)"]
    assert search(page, "waiting for data") == "Matches: 10.0 ms → 110 ms a step: +100 ms (+1000%)."
    assert page.texts(".flame .legend > span")[:4] == ["more time in B", "less", "within 5%", "gone"]


def test_two_recordings_are_matched_across_folders_and_edits_and_show_what_has_gone(show):
    def lower(frame):
        return Frame(frame.function, frame.file, frame.line + 3)

    shares = SHARES | {NET: 0.5, MODEL_UTILS: 0.05}
    del shares[DATA_UTILS]
    shares[Frame("added", NET.file, 70)] = 0.15
    after = confusing_windows({lower(frame): share for frame, share in shares.items()}, folder="/checkout")
    page = show(confusing_windows(), against=profile_of(after))
    assert frame_at(page, 0.2, 2)[::2] == ["Net.forward", "40.0 ms → 50.0 ms a step: +10.0 ms (+25%)"]
    labels = [text for text, _, _ in painted_labels(page)]
    assert labels.count("<module>") == 1
    assert search(page, "data/utils.py") == "Matches: 10.0 ms → 0 a step: −10.0 ms (gone)."
    press(page, ENTER)
    assert page.one("#readout").text.endswith("(gone)")
    assert search(page, "added").endswith("(new).")


def test_new_data_leaves_the_zoom_the_search_and_the_focus(show):
    page = show(confusing_windows())
    search(page, "aten::mm")
    frame_at(page, 0.5, 2, click=True)
    press(page, DOWN)
    give_new_data(page, confusing_windows(dict(reversed((SHARES | {NET: 0.1, MODEL_UTILS: 0.5}).items()))))
    assert page.texts("#crumbs > *") == ["All", "<module>", "helper", f"1.00 s, 50% {WALL}"]
    assert found(page).endswith("1.00 s, 100% of that box.")
    assert page.driver.switch_to.active_element.aria_role == "tree"
    assert page.one("#readout").text.startswith("aten::mm\n1.00 s")


def test_hostile_names_are_only_text(show):
    page = show(hostile_windows(), finding_about("".join(HOSTILE_NAMES)))
    spelled = sorted(map(printable, HOSTILE_NAMES))
    assert sorted(row_names(page, "operators")) == spelled
    assert sorted(frame_at(page, (at + 0.5) / len(spelled), 1)[0] for at in range(len(spelled))) == spelled
    page.driver.execute_script(
        "document.querySelectorAll('#operators .opener').forEach((one) => one.click())"
    )
    assert len(page.all("#operators .panel")) == len(spelled)
    assert all(search(page, name).startswith("Matches") for name in spelled)
    assert (len(page.all("script")), page.all("img")) == (2, [])
    assert page.driver.execute_script("return window.harmed") is None


def test_a_search_says_when_small_stacks_were_cut(show):
    page = show(crowded_windows(3000, depth=3, deepest=1))
    assert search(page, "leaf").endswith("More may be in the 33% that is kept only as (other).")


def test_tens_of_thousands_of_stacks_and_a_very_deep_one(show):
    page = show(training_windows())
    page.driver.execute_script(CROWD + "app.flame.update(...crowd(30000, 5000))")
    assert page.texts("#crumbs b") == ["30.0 s"]
    assert search(page, "recurse") == f"Matches: 1.00 ms, 0.0% {WALL}."
    press(page, ENTER, ENTER)  # a box too thin to see is reached all the same
    assert crumbs(page) == ["All", "recurse"]
    assert len(page.all(".flame *")) < 100
