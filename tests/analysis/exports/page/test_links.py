"""Links from findings and tables into the flame graph, driven in headless Chromium."""

import pytest

from opprofd.analysis.window.stacks import Frame
from opprofd.protos.v1.verdict_pb2 import OUTCOME_FINDING, Finding, Verdict
from tests.support.export_profiles import add_stack
from tests.support.flame import WALL, click, found, search, settle
from tests.support.named_windows import DATA_UTILS, IN_WORKER, SHARES, confusing_windows
from tests.support.page_jobs import START_MS, nth
from tests.support.stepping_windows import USUAL, stepping

pytestmark = pytest.mark.external

RARE = Frame("log_metrics", "/w/logs.py", 12)


def blaming(frame, **who):
    finding = Finding(
        kind="io", message="slow", function=frame.function, file=frame.file, line=frame.line, **who
    )
    return Verdict(outcome=OUTCOME_FINDING, headline="slow", findings=[finding])


def test_a_finding_leads_to_its_line_in_a_worker(show):
    page = show(confusing_windows(), blaming(IN_WORKER, pid=100))
    click(page, "#verdict .place")
    assert found(page) == "Matches: 2.00 s, 100% of the sampled wall time of the workers' MainThread."
    assert page.one("#readout").text.startswith("decode\n/w/augment/loading.py:31")
    page.driver.back()
    assert (found(page), page.one("#scope").get_attribute("value")) == ("", "main")
    assert search(page, "decode").startswith("No match")
    click(page, "#elsewhere")
    assert found(page).startswith("Matches: 2.00 s")


def test_a_finding_leads_to_its_line_in_another_thread(show):
    draft = stepping()
    add_stack(draft, [RARE], 500, thread="logger")
    add_stack(draft, [], 1500, thread="logger")
    page = show([draft.window], blaming(RARE))
    click(page, "#verdict .place")
    assert found(page) == "Matches: 500 ms, 25% of the sampled wall time of thread logger."


def test_a_finding_leads_to_its_line_on_another_rank_at_another_time(show):
    def parts(index, rank):
        return (*USUAL[:2], ("(python)", (RARE,), 800)) if (index, rank) == (3, 1) else USUAL

    windows = [
        nth(i, stepping(parts(i, rank), pid=100 + rank, rank=rank)) for i in range(4) for rank in (0, 1)
    ]
    page = show(windows, blaming(RARE, rank=1, pid=101, host="n1"))
    narrow = "store.set({rank: app.scope.job.ranks[0].id, range: arguments[0]})"
    page.driver.execute_script(narrow, [START_MS, START_MS + 4000])
    settle(page)
    click(page, "#verdict .place")
    assert found(page) == f"Matches: 800 ms, 10% {WALL}."
    assert page.one("#flame-whose").text == "Rank 1, whole run"


def test_a_line_s_link_is_to_that_file_alone(show):
    # One path is the end of the other, and one differs only in case.
    others = [Frame("helper", file, 7) for file in (f"/copy{DATA_UTILS.file}", "/w/augment/Data/utils.py")]
    page = show(confusing_windows({**SHARES, DATA_UTILS: 0.06, others[0]: 0.03, others[1]: 0.01}))
    links = [link for link in page.all("#breakdown .place") if "utils.py" in link.text]
    assert len({link.text for link in links}) == len(links) == 4
    shares = []
    for link in links:
        page.driver.execute_script("arguments[0].click()", link)
        settle(page)
        shares.append(found(page).split()[3])
    assert shares == ["20%", "6.0%", "3.0%", "1.0%"]
