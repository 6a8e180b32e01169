"""Reading and working the HTML page in a browser."""

from opprofd.protos.v1.verdict_pb2 import OUTCOME_FINDING, Finding, Verdict

ROW_HEIGHT = 20
ESCAPE = "\ue00c"
OPERATOR_NAMES = "#operators > div > .scroll > table > tbody > tr:not(.panel) > td:first-child"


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
