"""The page's verdict, step bar, charts and heat map, in headless Chromium."""

import base64
import time

import pytest

from opprofd.analysis.exports import export
from opprofd.analysis.exports.html import page_shell
from opprofd.analysis.exports.html.clock import zones
from opprofd.analysis.exports.html.data import page_data
from opprofd.analysis.loading import load
from opprofd.analysis.views.catalogue import VIEWS, View
from opprofd.analysis.views.fields import Field
from opprofd.analysis.window import add_duration, add_reading
from opprofd.analysis.window.stacks import Frame
from opprofd.common.text import printable
from opprofd.common.units import MS
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from tests.diagnosis import stored
from tests.support.export_profiles import HOSTILE_NAMES, profile_of, training_windows
from tests.support.jobs import wait_until
from tests.support.made_windows import blank, record
from tests.support.page import ESCAPE, finding_about
from tests.support.page_jobs import START_MS, slows_down, with_straggler
from tests.support.stepping_windows import BATCH, TORCH, stepping

pytestmark = pytest.mark.external

TAB, ENTER, SHIFT, END, HOME = "\ue004", "\ue007", "\ue008", "\ue010", "\ue011"
LEFT, UP, RIGHT = "\ue012", "\ue013", "\ue014"
STEP_TIME = "#step [data-key='Step time'] dd"
HOST_PARTS = "#bar-host .parts button"
FAST_STEP = ["operators 90% · 90.0 ms", "waiting for data 10% · 10.0 ms"]
SLOW_STEP = ["waiting for data 55% · 110 ms", "operators 45% · 90.0 ms"]


@pytest.fixture(autouse=True)
def set_zone(monkeypatch):
    def set_zone(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    set_zone("UTC")
    yield set_zone
    monkeypatch.undo()
    time.tzset()


@pytest.fixture
def phone(browser):
    command = browser.driver.execute_cdp_cmd
    screen = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    command("Emulation.setDeviceMetricsOverride", screen)
    command("Emulation.setTouchEmulationEnabled", {"enabled": True})
    yield
    command("Emulation.setTouchEmulationEnabled", {"enabled": False})
    command("Emulation.clearDeviceMetricsOverride", {})


def drag(page, start, end, **keys):
    page.drag(page.spot(".stack .drawing", start), page.spot(".stack .drawing", end), **keys)


def press(page, *keys):
    page.driver.switch_to.active_element.send_keys(*keys)


def tab_to(page, selector, backwards=False):
    for _ in range(40):
        press(page, SHIFT * backwards + TAB)
        if page.driver.execute_script("return document.activeElement.matches(arguments[0])", selector):
            return
    pytest.fail(f"the keyboard does not reach {selector}")


def back(page, to):
    page.driver.back()
    wait_until(to, "Back to undo a choice")


def add_gpu(window, load, sm_load=None):
    gpu = window.gpus.add(uuid=f"GPU-{window.process.pid}", name="H100", used_by_process=True)
    add_reading(gpu.utilization, load, window.duration_ns, window.start_unix_ns)
    if sm_load:
        add_reading(gpu.gpm.add(name="sm_busy").value, sm_load, window.duration_ns, window.start_unix_ns)


def test_the_verdict_the_step_and_the_run_lead(show):
    page = show(training_windows(), finding_about("the loader is slow"))
    assert page.texts("#verdict h2, #verdict .tag") == ["the loader is slow", "data loading", "25% at stake"]
    assert [one.get_attribute("id") for one in page.all("main > section")][:3] == ["verdict", "step", "time"]
    assert page.texts(".mark.finding") == ["data loading · whole run"]
    assert "/proc is hidden (1 of 4 processes) → remount it" in page.one("#gaps").text
    page.point_at(".steps .drawing", 0.5, 20)
    readings = dict(zip(page.texts("#tooltip dt"), page.texts("#tooltip dd"), strict=True))
    assert (readings["Step time"], readings["GPU load"]) == ("200 ms", "90%")


def test_a_part_of_the_step_opens_to_its_operators_and_lines(show):
    page = show(slows_down())
    page.one("#bar-host .bar .activity-operator").click()
    assert {"aten::mm", "train.py:7"} <= set(page.one(".inside").text.split())
    back(page, lambda: not page.all(".inside"))
    page.one("#step .switches [data-key=phase]").click()
    assert page.texts(HOST_PARTS)[1].startswith("data 33%")


def test_a_worker_s_wait_for_a_task_is_not_its_wait_for_data(show):
    asks = Frame("_worker_loop", f"{TORCH}/utils/data/_utils/worker.py", 310), *BATCH[3:]
    parts = [("poll", BATCH, 1200), ("poll", asks, 800)]
    worker = stepping(parts, None, pid=101, role=ROLE_WORKER).window
    worker.process.parent_pid = 100
    page = show([stepping().window, worker])
    assert page.texts("#bar-workers .parts button") == ["waiting for data 60%", "waiting for a task 40%"]
    assert page.texts("#workers .lead") == ["waiting for data", "waiting for a task"]


def test_dragging_narrows_the_page_and_back_and_links_restore_it(show):
    page = show(slows_down())
    drag(page, 0.99, 0.51)
    assert page.texts("#range") == ["00:00:20 – 00:00:40 UTC · 20.0 s×"]
    assert (page.texts(STEP_TIME)[0], page.texts(HOST_PARTS)) == ("200 ms", SLOW_STEP)
    assert page.texts("#breakdown h2 .faint") == ["00:00:20 – 00:00:40 UTC"]
    assert page.texts("#verdict .asking, #totals .asking") == ["whole run", "whole run"]
    link = page.driver.current_url
    drag(page, 0.01, 0.24)
    assert page.texts(HOST_PARTS) == FAST_STEP
    back(page, lambda: page.texts(HOST_PARTS) == SLOW_STEP)
    back(page, lambda: not page.all("#range"))
    page.open(link)
    assert page.texts(HOST_PARTS) == SLOW_STEP


@pytest.mark.parametrize("fragment", ["range=%5B1%2C", "range=[1,2]&rank=%229%22&job=%22gone%22&open=7"])
def test_a_link_that_does_not_fit_shows_the_whole_run(show, fragment):
    page = show(slows_down())
    page.open(f"{page.driver.current_url}#{fragment}")
    assert page.texts("#step h2 .faint") == ["whole run"]


def test_a_second_range_gives_a_diff(show):
    page = show(slows_down())
    drag(page, 0.01, 0.49)
    drag(page, 0.51, 0.99, shift=True)
    assert page.texts("#diff .tiles dd:not(.faint)") == ["100 ms a step", "200 ms a step", "+100%"]
    assert "waiting for data" in page.one("#diff tbody tr").text
    before, after = (page.one(f"#bar-host{side} .bar").size["width"] for side in "AB")
    assert after == pytest.approx(2 * before, abs=2)


def test_a_slowdown_is_marked_and_compared_on_the_headline_s_clock(show, set_zone):
    set_zone("IST-5:30")
    page = show(stored.read("loader_slows_later"))
    began = page.one("#verdict h2").text.partition(" at about ")[2][:12]
    assert began.endswith(" IST")
    assert page.texts(".mark.finding")[0].startswith(f"slowdown · {began[:8]} – ")
    assert page.texts("#verdict .tag")[1].startswith(f"{began[:8]} – ")
    assert page.texts("#time h2 .faint") == ["times in IST (UTC+05:30)"]
    assert page.one("header p").text.endswith(" IST")
    page.one(".before-after").click()
    assert page.texts("#diff [data-key=Change] dd")[0].startswith("+")


def test_the_clock_follows_the_end_of_summer_time(set_zone):
    set_zone("CET-1CEST,M3.5.0,M10.5.0/3")
    change_ms, hour_ms = 1_792_890_000_000, 3_600_000  # 2026-10-25T01:00:00Z
    start_ms = change_ms - 50 * hour_ms
    expected = [(start_ms, 2 * hour_ms, "CEST"), (change_ms, hour_ms, "CET")]
    assert zones(start_ms, change_ms + hour_ms) == expected


@pytest.mark.parametrize(("ranks", "slow"), [(2, 1), (70, 43)])
def test_the_heat_map_shows_the_straggler_and_a_click_narrows_to_it(show, ranks, slow):
    page = show(with_straggler(ranks, slow, windows=4))
    box = "const { x, y, width, height } = arguments[0].getBoundingClientRect(); return [x, y, width, height]"
    hot = page.all("#heat path:not(.level-0, .level-1, [d=''])")
    assert len(hot) == 1
    (x, y, width, height), whole = (
        page.driver.execute_script(box, one) for one in (*hot, page.one("#ranks-map"))
    )
    assert (x, width) == pytest.approx((whole[0] + whole[2] / 2, whole[2] / 2), abs=1)
    assert height >= 4
    assert page.texts(".behind") == [f"rank {slow} is behind by 20% of a step"]
    spot = {"x": x + width / 2, "y": y + height / 2}
    page.drag(spot, spot)
    assert page.texts("#rank :checked") == [f"rank {slow}"]
    assert page.texts("#bar-host .step-name .faint") == [f"100 ms · rank {slow}"]
    back(page, lambda: page.texts("#rank :checked") == [f"All {ranks} ranks"])


def test_a_slow_gpu_shows_though_the_ranks_were_traced_at_different_times(show):
    windows = with_straggler(2, None, windows=4)
    for window, compute_ms in (windows[0], 40), (windows[5], 90):
        window.traced.captures = 1
        window.traced.gpu_time.busy_ns = window.traced.gpu_time.compute_ns = compute_ms * MS
        window.traced.gpu_parts.add(activity="compute", operator="aten::mm", wall_ns=compute_ms * MS)
        window.traced.gpu_parts.add(activity="idle", wall_ns=(100 - compute_ms) * MS)
        add_duration(window.traced.gpu_steps, 100 * MS)
    page = show(windows)
    page.one("#heat-measure [value=compute]").click()
    assert page.texts(".behind") == ["rank 1 is behind by 50% of a step"]


def test_without_tracing_a_slow_gpu_shows_in_its_multiprocessors(show):
    windows = with_straggler(3, None, windows=4)
    for window in windows:
        add_gpu(window, 1, sm_load=0.9 if window.process.rank == 2 else 0.5)
    page = show(windows)
    assert page.texts(".behind") == ["rank 2 is behind by 40% of the time"]
    assert page.texts("#step [data-key='Slowest rank'] dd") == [
        "rank 2",
        "its GPU's multiprocessors are 90% busy, median 50%",
    ]


def test_without_tracing_the_gpu_s_bar_has_its_load_and_what_it_waits_for(show):
    windows = slows_down()[:4]
    for window in windows:
        add_gpu(window, 0.6)
    assert show(windows).texts("#bar-gpu .parts button") == [
        "busy 60% · 60.0 ms",
        "idle, waiting for the host 30% · 30.0 ms",
        "idle, waiting for data 10% · 10.0 ms",
    ]


def test_jobs_that_run_one_script_are_told_apart(show):
    windows = [stepping(pid=pid).window for pid in (71, 72)]
    for window in windows:
        window.process.name = "train.py"
        window.attachment_id = window.process.job.id = str(window.process.pid)
    page = show(windows)
    assert page.texts("#job option") == ["71 · train.py", "72 · train.py"]
    page.one("#against option:last-child").click()
    assert [text[:2] for text in page.texts("#diff .tiles .faint")[:2]] == ["72", "71"]
    assert page.texts("#verdict .outcome span, #breakdown h2 .faint") == ["B · whole run"] * 2


def test_a_range_s_limit_is_that_of_all_ranks_as_in_its_report(show):
    windows = with_straggler(4, None)
    page = show(windows)
    drag(page, 0.01, 0.49)
    limit = profile_of(windows[:16]).report.limit
    expected = [limit.by, f"{limit.share:.0%} of the time · all 4 ranks"]
    assert page.texts("#step [data-key='Limited by'] dd") == expected


def test_the_keyboard_alone_opens_narrows_and_compares(show):
    page = show(with_straggler(4, 2))
    tab_to(page, HOST_PARTS)
    press(page, ENTER)
    assert "aten::mm" in page.one(".inside").text
    tab_to(page, "#charts")
    press(page, HOME, RIGHT)
    assert page.texts("#announcer")[0].startswith("rank 2 · 00:00:02 – 00:00:04 UTC, Step time 100 ms")
    press(page, SHIFT, RIGHT, RIGHT)
    assert page.texts("#range") == ["00:00:02 – 00:00:08 UTC · 6.00 s×"]
    tab_to(page, "#compare", backwards=True)
    press(page, ENTER)
    press(page, END, SHIFT, LEFT)
    assert page.texts("#baseline, #range") == [
        "A00:00:02 – 00:00:08 UTC×",
        "B00:00:12 – 00:00:16 UTC · 4.00 s×",
    ]
    assert page.all("#diff")
    press(page, ESCAPE, ESCAPE)
    assert not page.all("#diff, #range, #baseline")
    tab_to(page, "#ranks-map")
    press(page, UP, ENTER)
    assert page.texts("#rank :checked") == ["rank 1"]
    assert page.driver.switch_to.active_element.get_attribute("id") == "ranks-map"


def test_on_a_phone_all_fits_a_tap_tells_the_share_and_a_swipe_narrows(phone, show):
    page = show(with_straggler(4, 2), finding_about("very_long_name_" * 20))
    page.touch(page.spot("#bar-host .bar .activity-collective"))
    wait_until(lambda: page.one("#tooltip").text.endswith("30% of the time, 30.0 ms a step"), "the share")
    page.touch(page.spot(".stack .drawing", 0.9))
    assert "90% · 90.0 ms" in page.texts("#tooltip dd")
    page.touch(*(page.spot(".stack .drawing", across) for across in (0.55, 0.7, 0.95)))
    assert page.texts("#range") == ["00:00:08 – 00:00:16 UTC · 8.00 s×"]
    page.touch(page.spot("#ranks-map", 0.5, 0.1))
    assert page.texts("#rank :checked") == ["rank 0"]
    assert page.driver.execute_script("return [document.documentElement.scrollWidth, innerWidth]") == [
        390,
        390,
    ]


def test_marks_and_a_comparison_fit_a_phone(phone, show):
    page = show(stored.read("loader_slows_later"))
    page.one(".before-after").click()
    assert page.all("#diff")
    assert page.driver.execute_script("return document.documentElement.scrollWidth") == 390


def test_names_of_processes_and_hosts_stay_text(show):
    name, windows = "".join(HOSTILE_NAMES), with_straggler(2, 1)
    for window in windows:
        window.host = window.process.name = name
    page = show(windows, finding_about(name))
    page.point_at("#ranks-map", 0.5, 5)
    assert printable(name) in page.texts("#tooltip b")[0]
    assert printable(name) in page.texts("header")[0]
    assert (len(page.all("script")), page.all("img")) == (2, [])
    assert page.driver.execute_script("return window.harmed") is None


def test_labelled_files_are_chosen_from_a_list_and_compared(browser, tmp_path):
    windows = slows_down()
    old, new = record(tmp_path / "old.opprof", windows[:10]), record(tmp_path / "new.opprof", windows[10:])
    export(load([f"before={old}", f"after={new}"]), tmp_path / "both.html")
    browser.open((tmp_path / "both.html").as_uri())
    assert "old.opprof, new.opprof" in browser.driver.title
    assert browser.texts(HOST_PARTS) == FAST_STEP
    browser.one("#job option:last-child").click()
    assert browser.texts(HOST_PARTS) == SLOW_STEP
    browser.one("#against option:last-child").click()
    assert browser.texts("#diff [data-key=Change] dd")[0] == "+100%"
    assert browser.errors() == []


def test_new_data_keeps_the_reader_s_place(browser, tmp_path):
    page, windows, driver = browser, slows_down(), browser.driver

    def deliver(count):
        data = base64.b64encode(page_data(profile_of(windows[:count]))).decode()
        driver.execute_async_script("app.show(arguments[0]).then(arguments[1])", data)

    (tmp_path / "live.html").write_bytes(page_shell("app.status('Connecting', 'stale');"))
    page.open((tmp_path / "live.html").as_uri())
    assert page.texts("#status, #empty h2") == ["Connecting", "No data yet"]
    deliver(8)
    page.one(HOST_PARTS).click()
    page.mouse("Pressed", page.spot(".stack .drawing", 0.15))
    deliver(10)
    page.mouse("Moved", end := page.spot(".stack .drawing", 0.45))
    page.mouse("Released", end)
    assert driver.execute_script("return store.state.range") == [START_MS + 2000, START_MS + 10_000]

    page.one("#breakdown th button").click()
    order = page.texts("#breakdown td:first-child")
    driver.execute_script("scrollTo(0, 300)")
    place = "return [document.activeElement, Math.round(document.activeElement.getBoundingClientRect().top)]"
    before, height = driver.execute_script(place), page.one("#verdict").size["height"]
    deliver(20)
    assert page.one("#verdict").size["height"] != height
    assert driver.execute_script(place) == [before[0], pytest.approx(before[1], abs=1)]
    assert (page.texts("#breakdown td:first-child"), page.texts(HOST_PARTS)) == (order, FAST_STEP)
    assert page.all(".inside")
    assert page.errors() == []


def test_a_new_view_reaches_the_page(show, monkeypatch):
    def waits(report, layout):
        fields = Field("activity", "text", "name"), Field("waited", "time", "wall_ms")
        return layout.table("Waits", report.phases, fields)

    monkeypatch.setitem(VIEWS, "waits", View(lambda *given: [waits(*given)], page=waits))
    page = show(training_windows())
    page.one("[data-key='table/waits'] summary").click()
    assert page.texts("[data-table=waits] td") == ["forward", "4.50 s", "data", "1.50 s"]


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
    assert not page.all("#flame, #lanes")
    assert "nothing was traced" in page.one("#gaps").text
