"""The page's tables, driven in headless Chromium."""

from collections import Counter

import pytest

from opprofd.analysis.exports import export
from opprofd.analysis.loading import load
from tests.support.export_profiles import add_call, training_windows
from tests.support.flame import ENTER, TAB, click, found, give_new_data, press, row_names, settle
from tests.support.jobs import wait_until
from tests.support.made_windows import blank
from tests.support.named_windows import HEBREW, KERNELS, communicating_windows, confusing_windows
from tests.support.needs import need_gpu_traces
from tests.support.page import finding_about

pytestmark = pytest.mark.external


@pytest.fixture
def phone(browser):
    size = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    yield
    browser.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def open_everything(page):
    page.driver.execute_script(
        "for (const one of document.querySelectorAll('#tables details:not([open]) > summary')) one.click()"
    )
    settle(page)


def test_operators_are_sorted_filtered_and_opened_by_keyboard(show):
    page = show(training_windows())
    assert row_names(page, "operators") == ["aten::mm", "aten::add", "(python)", "(cudaLaunchKernel)"]
    page.one("#operators [aria-label='traced calls']").send_keys(ENTER)
    assert row_names(page, "operators") == ["aten::add", "aten::mm", "(cudaLaunchKernel)", "(python)"]
    press(page, ENTER)
    assert row_names(page, "operators") == ["(cudaLaunchKernel)", "aten::mm", "aten::add", "(python)"]
    assert page.texts("#operators th[aria-sort=ascending] span") == ["Calls"]
    page.one("#operators .filter").send_keys("mm")
    press(page, TAB * (len(page.all("#operators th")) + 1), ENTER)
    opener = page.driver.switch_to.active_element
    assert (opener.accessible_name, opener.get_attribute("aria-expanded")) == ("Details of aten::mm", "true")
    assert page.one("#operators table").accessible_name.startswith("Operators")
    assert page.texts("#operators .panel .rows td") == [
        *("[768,256]x[256,512]", "forward train.py:22", "backward", "4", "60.0 ms", "15.0 ms", "50.0 ms"),
        *("[256,768]x[768,512]", "forward train.py:22", "forward", "2", "40.0 ms", "20.0 ms", "30.0 ms"),
        *("gemm", "2", "80.0 ms"),
    ]
    page.one("#operators .panel .place").send_keys(ENTER)
    assert found(page).startswith("Matches: 100 ms, 77% of the traced operator time")
    opener.send_keys(ENTER)
    assert not page.all("#operators .panel")


def test_new_rows_leave_the_order_the_opened_row_the_focus_and_the_scroll(show):
    def windows(calls):
        draft = blank(1)
        for number in range(30):
            add_call(draft, f"aten::op{number}", (HEBREW,), 30 + number, calls(number))
        return [draft.window]

    page = show(windows(lambda number: number + 1))
    click(page, "#operators [aria-label='traced calls']")
    click(page, "#operators .opener")
    page.driver.execute_script("document.querySelector('#operators .panel .place').focus()")
    focused = page.driver.switch_to.active_element
    top = page.driver.execute_script(
        "return arguments[0].getBoundingClientRect().top", page.one("#operators")
    )
    give_new_data(page, windows(lambda number: 100 if number < 2 else number + 1))
    assert row_names(page, "operators")[2:4] == ["aten::op29", "aten::op28"]
    assert page.texts("#operators .opened > .lead") == ["aten::op29"]
    assert page.driver.switch_to.active_element == focused
    moved = page.driver.execute_script(
        "return arguments[0].getBoundingClientRect().top", page.one("#operators")
    )
    assert abs(moved - top) < 80  # the two rows that came in above it


def test_on_a_phone_every_figure_and_place_is_on_the_screen(phone, show):
    page = show(confusing_windows())
    open_everything(page)
    click(page, "#operators .opener")
    outside = """const nodes = '.rows td, .rows .share, .place .file, .flame :is(button, input)';
        return [...document.querySelectorAll(nodes)]
        .filter((node) => node.getBoundingClientRect().right > document.documentElement.clientWidth
          || node.scrollWidth > node.clientWidth + 1).map((node) => node.textContent)"""
    wait_until(lambda: not page.driver.execute_script(outside), "every cell to fit")
    assert page.one("#operators .opened > .lead").text == "aten::mm"
    assert "long.py:123" in page.one("#breakdown").text
    assert [node.text for node in page.all("#breakdown .share")][:2] == ["40%", "20%"]


def test_a_right_to_left_name_keeps_its_place(show):
    verdict = finding_about(f"slow in {HEBREW.function} (קובץ.py:45)")
    verdict.findings[0].function, verdict.findings[0].file = HEBREW.function, HEBREW.file
    page = show(confusing_windows(), verdict)
    lefts = """const texts = document.createTreeWalker(document.querySelector(arguments[0]), NodeFilter.SHOW_TEXT);
        const found = [];
        while (texts.nextNode()) for (const word of arguments[1]) {
          const at = texts.currentNode.data.indexOf(word), range = new Range();
          if (at < 0) continue;
          range.setStart(texts.currentNode, at), range.setEnd(texts.currentNode, at + word.length);
          found.push(range.getBoundingClientRect().left);
        }
        return found"""
    for selector in ("#verdict .place", "#verdict h2"):
        name, file, ending = page.driver.execute_script(lefts, selector, [HEBREW.function, "קובץ", ".py"])
        assert name < file < ending, selector


def test_kernels_look_different_and_open_to_their_full_names(show):
    page = show(confusing_windows())
    labels = row_names(page, "kernels")
    assert len(set(labels)) == len(KERNELS) and max(map(len, labels)) <= 80
    for telling in ("MulFunctor", "DivFunctor", "128x128x16", "256x128x16", KERNELS[-1]):
        assert sum(telling in label for label in labels) == 1
    page.driver.execute_script(
        "document.querySelectorAll('#kernels .shortened').forEach((one) => one.click())"
    )
    assert sorted(row_names(page, "kernels")) == sorted(KERNELS)


def test_real_kernels_differ_without_being_numbered(show):
    traces = [need_gpu_traces() / f"{name}.json.gz" for name in ("nccl_ddp_a100", "bert_pystack_h100")]
    names = list({kernel.name for trace in traces for kernel in load([trace]).report.kernels})
    labels = show(confusing_windows()).driver.execute_script(
        "return [...kernelLabels(arguments[0]).values()]", names
    )
    assert len(set(labels)) == len(names) > 50
    assert not [label for label in labels if len(label) > 100 or "#" in label]


def test_hidden_communication_is_given_as_a_share_of_communication(show):
    page = show(communicating_windows())
    open_everything(page)
    script = """const row = [...document.querySelectorAll('tr')]
          .find((one) => one.cells[0].textContent === arguments[0]);
        return Object.fromEntries([...row.cells].map((cell) => [cell.dataset.label, cell.textContent]))"""
    row = page.driver.execute_script(script, "hidden communication")
    assert (row["of communication"], row["of all GPU time"]) == ("75%", "15%")


def test_no_two_tables_have_one_title(browser, every_kind_of_profile, tmp_path):
    for number, profile in enumerate(every_kind_of_profile):
        export(profile, path := tmp_path / f"{number}.html")
        browser.open(path.as_uri())
        script = "return [...document.querySelectorAll('h2, #tables summary')].map((one) => one.firstChild.textContent)"
        titles = Counter(browser.driver.execute_script(script))
        assert len(titles) > 3 and set(titles.values()) == {1}, titles
