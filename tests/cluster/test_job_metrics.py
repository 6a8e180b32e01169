"""`top --metrics`."""

import signal
import threading
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from opprofd.analysis.window.jobs import JobKey
from opprofd.cli.job_metrics.board import FORGOTTEN_NS, STALE_NS, Board
from opprofd.cli.job_metrics.rounds import Rounds
from opprofd.client import Client, Credentials, Fleet
from opprofd.client.verdicts import JobVerdict, Judged
from opprofd.common.errors import UnreachableError
from opprofd.protos.v1.verdict_pb2 import OUTCOME_NO_BOTTLENECK, Verdict
from tests.diagnosis import stored
from tests.support.cli import Served, opprofd
from tests.support.made_cluster import MadeAttachment, MadeDaemon, still_running
from tests.support.running import Running

TOKEN = "a-token-of-some-length"
ODD_NAME = 'team/"a\\b"\n模型'


class TwoDaemons:
    """As a board hears of them."""

    def __init__(self):
        self.now_ns = 0
        self.board = Board(lambda: self.now_ns)

    def round(self, on, down="", job="4711"):
        healthy = JobVerdict(Verdict(outcome=OUTCOME_NO_BOTTLENECK), list(on), list(on), len(on), step_ms=5)
        errors = {address: UnreachableError("no daemon answers") for address in down}
        self.board.update("ab", Judged({JobKey(job, "alice"): healthy} if on else {}, errors))
        return self.shown()

    def shown(self):
        samples = [(name, dict(labels), value) for name, labels, value in self.board.samples()]
        outcomes = [labels["outcome"] for name, labels, value in samples if name == "job_verdict" and value]
        totals = (sum(s[2] for s in samples if s[0] == name) for name in ("job_nodes_down", "daemon_up"))
        return (*outcomes, *totals)


def test_a_job_is_not_healthy_while_one_of_its_nodes_is_down():
    fleet = TwoDaemons()
    assert fleet.round("a", down="b") == ("no_bottleneck", 0, 1)
    assert fleet.round("ab") == ("no_bottleneck", 0, 2)
    assert fleet.round("a", down="b") == fleet.round("a", down="b") == ("cannot_tell", 1, 1)
    assert fleet.round("", down="ab") == ("cannot_tell", 2, 0)
    assert fleet.round("ab") == ("no_bottleneck", 0, 2)


def test_old_verdicts_are_not_shown():
    fleet = TwoDaemons()
    fleet.round("ab")
    fleet.now_ns += STALE_NS
    assert fleet.shown() == ("cannot_tell", 2, 0)


def test_jobs_are_forgotten_when_they_end_or_their_nodes_stay_away():
    fleet = TwoDaemons()
    for number in range(100):
        assert fleet.round("ab", job=str(number)) == ("no_bottleneck", 0, 2)
    assert fleet.round("", down="a") == ("cannot_tell", 1, 1)
    fleet.now_ns += FORGOTTEN_NS
    assert fleet.round("", down="a") == (0, 1)


def scrape(address, token=TOKEN):
    request = urllib.request.Request(
        f"http://{address}/metrics", headers={"Authorization": f"Bearer {token}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        families = text_string_to_metric_families(response.read().decode())
    return [sample for family in families for sample in family.samples]


def test_the_command_names_the_culprit_and_outlasts_a_daemon_that_is_down(tmp_path, request):
    recorded = still_running(stored.read("slow_shard"))
    daemons = [
        MadeDaemon(f"n{n}", [MadeAttachment(recorded, f"n{n}", ODD_NAME, {n: n}, 2, labels={"pod": f"p{n}"})])
        for n in range(3)
    ]
    for daemon in daemons:
        request.addfinalizer(daemon.stop)
    daemons[2].stop()
    (tmp_path / "token").write_text(TOKEN)
    flags = ["--token-file", tmp_path / "token", "--address", ",".join(daemon.address for daemon in daemons)]
    with Running("top", "--metrics", "127.0.0.1:0", *flags) as top:
        top.wait_until(lambda: f"{daemons[2].address} is down" in top.stderr, "the first round")
        address = top.stderr.partition("metrics on ")[2].split()[0]
        samples = scrape(address)
        with pytest.raises(urllib.error.HTTPError, match="401"):
            scrape(address, "another-token-as-long")
        top.finish(signal_number=signal.SIGTERM)
    job = {"training_job": ODD_NAME, "user": "alice"}
    current = [s.labels for s in samples if s.name == "opprofd_job_verdict" and s.value]
    assert current == [
        job | {"outcome": "finding", "kind": "straggler", "rank": "1", "host": "n1", "pod": "p1"}
    ]
    values = {s.name.removeprefix("opprofd_job_"): s.value for s in samples if "training_job" in s.labels}
    assert values["ranks_seen"] == values["world_size"] == values["nodes"] == 2
    assert values["finding_share_ratio"] > 0.25 and values["step_duration_seconds"] and values["limit_ratio"]
    assert [s.value for s in samples if s.name == "opprofd_daemon_up"] == [1, 1, 0]


def test_a_daemon_that_refuses_is_down_and_not_asked_in_every_round(tmp_path, capsys):
    (tmp_path / "token").write_text(TOKEN)
    board = Board()
    with (
        Served("--token-file", tmp_path / "token") as daemon,
        Fleet([daemon.address], Credentials("another-token-as-long")) as fleet,
    ):
        rounds = Rounds(fleet, "", board, threading.Event())
        rounds._judge()
        fleet.close()  # another call would now raise
        rounds._judge()
    assert [value for name, _, value in board.samples() if name == "daemon_up"] == [0]
    assert capsys.readouterr().err.count("does not know this token") == 1


def test_it_serves_beside_the_usual_output(tmp_path, start_job):
    (tmp_path / "token").write_text(TOKEN)
    job = start_job("numpy_loop.py")
    flags = ["--metrics", "127.0.0.1:0", "--serve-token-file", tmp_path / "token", "--jsonl"]
    with Served() as daemon, Client(daemon.address) as client:
        name = client.attach(job.pid).job.id
        with Running("top", *flags, "--address", daemon.address) as top:
            top.wait_for_reports(1)
            address = top.stderr.partition("metrics on ")[2].split()[0]
            top.wait_until(
                lambda: any(s.labels.get("training_job") == name for s in scrape(address)), "the job"
            )
            top.finish(signal_number=signal.SIGINT)
    job.finish()


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ([], "--serve-token-file"),
        (["--metrics-open", "--serve-token-file", "token"], "drop it"),
    ],
)
def test_it_refuses_to_be_open_by_accident_or_to_ignore_a_token(tmp_path, flags, remedy):
    address = ["--address", f"unix:{tmp_path}/none", "-d", "1"]
    assert remedy in opprofd("top", "--metrics", "127.0.0.1:0", *address, *flags, code=2).stderr
