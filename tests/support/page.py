"""Reading and working the HTML page in a browser."""

from opprofd.protos.v1.verdict_pb2 import OUTCOME_FINDING, Finding, Verdict

ESCAPE = "\ue00c"


def finding_about(name):
    finding = Finding(kind="data_loading", message=name, advice=name, evidence=[name], share=0.25)
    finding.function, finding.file, finding.line = "load", "/w/data.py", 7
    return Verdict(outcome=OUTCOME_FINDING, headline=name, findings=[finding])
