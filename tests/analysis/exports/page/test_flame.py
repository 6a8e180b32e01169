"""The page's flame graph and tables, in headless Chromium."""

import pytest

from opprofd.common.text import printable
from tests.support.export_profiles import (
    HOSTILE_NAMES,
    crowded_windows,
    hostile_windows,
    training_windows,
)
from tests.support.page import ESCAPE, OPERATOR_NAMES, finding_about, frame_at, search

pytestmark = pytest.mark.external


def test_the_flame_graph_zooms(show):
    page = show(training_windows())
    assert frame_at(page, 0.5, 2) == ["forward", "/w/train.py:22", "4.50 s, 75% of sampled wall time; self 0"]
    frame_at(page, 0.9, 2, click=True)
    assert page.texts("#crumbs > *") == ["sampled wall time", "<module>", "load", "1.50 s"]
    assert frame_at(page, 0.1, 0)[0] == "load"
    page.one("body").send_keys(ESCAPE)
    assert page.texts("#crumbs > *") == ["sampled wall time", "6.00 s"]
    page.one("#folding").click()
    assert frame_at(page, 0.5, 2)[0] == "_call_impl"
    page.one("#scope option[value=all]").click()
    assert page.one("#crumbs b").text == "18.0 s"
    page.one("[data-measure=gpu]").click()
    assert page.texts("#crumbs > *") == ["traced GPU time", "80.0 ms"]
    assert [frame_at(page, 0.5, depth)[0] for depth in (3, 4, 5)] == ["forward", "aten::mm", "gemm"]


def test_the_flame_graph_is_searched(show):
    page = show(training_windows())
    picture = "return document.querySelector('canvas').toDataURL()"
    frame_at(page, 0.5, 0)
    before = page.driver.execute_script(picture)
    assert search(page, "LOAD") == "1.50 s match, 25%"
    assert page.driver.execute_script(picture) != before
    assert search(page, "_call_impl") == "4.50 s match, 75%"  # folded, and twice in its stack
    assert search(page, "data.py:7") == "1.50 s match, 25%"
    assert search(page, "module.py:150") == "No match"


def test_operators_are_sorted_filtered_and_opened(show):
    page = show(training_windows())
    assert page.texts(OPERATOR_NAMES) == ["aten::mm", "aten::add", "(python)", "(cudaLaunchKernel)"]
    calls = page.all("#operators th button")[page.texts("#operators th").index("tracedcalls")]
    calls.click()
    assert page.texts(OPERATOR_NAMES) == ["aten::add", "aten::mm", "(cudaLaunchKernel)", "(python)"]
    calls.click()
    assert page.texts(OPERATOR_NAMES) == ["(cudaLaunchKernel)", "aten::mm", "aten::add", "(python)"]
    page.one("#filter").send_keys("mm")
    page.one(OPERATOR_NAMES).click()
    assert page.texts(".panel .scroll td") == [
        *("[768,256]x[256,512]", "forward train.py:22", "backward", "4", "60.0 ms", "15.0 ms", "50.0 ms"),
        *("[256,768]x[768,512]", "forward train.py:22", "forward", "2", "40.0 ms", "20.0 ms", "30.0 ms"),
        *("gemm", "2", "80.0 ms"),
    ]
    page.one(".panel .link").click()
    assert page.one("#found").text == "100 ms match, 77%"
    page.one(OPERATOR_NAMES).click()
    assert not page.all(".panel")


def test_hostile_names_are_only_text(show):
    page = show(hostile_windows(), finding_about("".join(HOSTILE_NAMES)))
    spelled = sorted(map(printable, HOSTILE_NAMES))
    assert sorted(page.texts(OPERATOR_NAMES)) == spelled
    assert page.texts("h1") == [printable("".join(HOSTILE_NAMES))]
    shown = {frame_at(page, (place + 0.5) / len(spelled), 1)[0] for place in range(len(spelled))}
    assert shown == {name.strip() for name in spelled}
    page.driver.execute_script("document.querySelectorAll('tr[aria-expanded]').forEach((row) => row.click())")
    assert len(page.all(".panel")) == len(spelled)
    assert (len(page.all("script")), page.all("img")) == (2, [])
    assert page.driver.execute_script("return window.harmed") is None


def test_tens_of_thousands_of_stacks_and_a_very_deep_one(show):
    page = show(crowded_windows(20_000))
    assert page.one("#crumbs b").text == "20.0 s"
    assert search(page, "recurse") == "1.00 ms match, 0.0%"
    assert len(page.all("body *")) < 1000
