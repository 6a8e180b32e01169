"""The HTML report, driven in headless Chromium."""

import pytest

from opprofd.analysis.exports import export
from opprofd.common.text import printable
from opprofd.protos.v1.verdict_pb2 import OUTCOME_FINDING, Finding, Verdict
from tests.support.browser import Browser
from tests.support.export_profiles import (
    HOSTILE_NAMES,
    crowded_windows,
    hostile_windows,
    profile_of,
    training_windows,
)
from tests.support.jobs import wait_until
from tests.support.made_windows import blank
from tests.support.stepping_windows import stepping, worker

pytestmark = pytest.mark.external

ROW_HEIGHT = 20
ESCAPE = "\ue00c"
OPERATOR_NAMES = "#operators > div > .scroll > table > tbody > tr:not(.panel) > td:first-child"


@pytest.fixture(scope="module")
def browser():
    browser = Browser()
    yield browser
    browser.driver.quit()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Afterwards it must have asked for nothing, and logged no error."""
    path = tmp_path / "report.html"

    def show(windows, verdict=None, **options):
        profile = profile_of(windows)
        if verdict:
            profile.verdict = verdict
        export(profile, path, **options)
        browser.open(path.as_uri())
        return browser

    yield show
    assert (browser.requests(), browser.errors()) == ([path.as_uri()], [])


def frame_at(page, across, depth, click=False):
    page.point_at("canvas", across, (depth + 0.5) * ROW_HEIGHT, click)
    return page.one("#tooltip").text.splitlines()


def search(page, text):
    page.one("#search").clear()
    page.one("#search").send_keys(text)
    return page.one("#found").text


def finding_about(name):
    finding = Finding(kind="data_loading", message=name, advice=name, evidence=[name], share=0.25)
    finding.function, finding.file, finding.line = "load", "/w/data.py", 7
    return Verdict(outcome=OUTCOME_FINDING, headline=name, findings=[finding])


def test_the_head_the_charts_and_what_was_not_measured(show):
    page = show(training_windows(), finding_about("the loader is slow"))
    assert page.one("h1").text == "train.py"
    assert page.one("main > section").get_attribute("id") == "verdict"
    assert page.texts("#verdict h2, #verdict .tag") == ["the loader is slow", "data loading", "25% at stake"]
    assert page.texts(".phases + .legend > span:not(.hint)") == ["forward 75%", "data 25%"]
    assert "/proc is hidden (1 of 4 processes) → remount it" in page.one("#gaps").text
    wait_until(lambda: len(page.all("polyline")) == 2, "the charts")
    for chart, expected in ((1, "200 ms at 4.00 s"), (2, "90% at 4.00 s")):
        page.point_at(f"figure:nth-child({chart}) svg", 0.7, 50)
        assert page.one("#tooltip").text == expected
    page.one("#verdict .link").click()
    assert page.one("#found").text == "1.50 s match, 25%"


def test_the_breakdown_comes_first_and_leads_into_the_flame_graph(show):
    page = show([stepping().window, worker(101)])
    order = [section.get_attribute("id") for section in page.all("main > section")]
    assert order[order.index("overview") + 1 :][:3] == ["breakdown", "workers", "flame"]
    assert page.texts("#breakdown tbody tr:first-child td")[:2] == ["aten::mm", "50.0"]
    page.one("#breakdown .link").click()
    assert page.one("#found").text == "1.20 s match, 60%"
    assert frame_at(page, 0.2, 3)[0] == "aten::mm"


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


def test_it_follows_the_system_s_theme_and_can_be_switched(show, browser):
    dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    browser.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
    page = show(training_windows())

    def red():
        return int(page.one("body").value_of_css_property("background-color").partition("(")[2].split(",")[0])

    assert red() < 40
    page.one("#theme").click()
    assert red() > 220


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


def test_a_profile_with_nothing_in_it_says_so(show):
    page = show([blank(1).window])
    assert not page.all("canvas")
    assert "nothing was traced" in page.one("#gaps").text
