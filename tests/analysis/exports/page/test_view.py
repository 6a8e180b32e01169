"""The page's verdict, step bar, charts and heat map, in headless Chromium."""

import pytest

from tests.support.export_profiles import (
    training_windows,
)
from tests.support.jobs import wait_until
from tests.support.made_windows import blank
from tests.support.page import finding_about, frame_at
from tests.support.stepping_windows import stepping, worker

pytestmark = pytest.mark.external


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


def test_it_follows_the_system_s_theme_and_can_be_switched(show, browser):
    dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    browser.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
    page = show(training_windows())

    def red():
        return int(page.one("body").value_of_css_property("background-color").partition("(")[2].split(",")[0])

    assert red() < 40
    page.one("#theme").click()
    assert red() > 220


def test_a_profile_with_nothing_in_it_says_so(show):
    page = show([blank(1).window])
    assert not page.all("canvas")
    assert "nothing was traced" in page.one("#gaps").text
