"""History through real daemons: it gives what a recording of the same windows gives, and says what is missing."""

import json
import os
import signal
import subprocess
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opprofd.analysis.findings import diagnose
from opprofd.analysis.loading import load
from opprofd.analysis.loading.times import time_range
from opprofd.analysis.recording import RecordingWriter
from opprofd.analysis.traces import EventList, summarize
from opprofd.analysis.window import end_unix_ns, in_end_order
from opprofd.analysis.window.stacks import Frame, StackInterner
from opprofd.cli import loading
from opprofd.client import Client, Credentials, Fleet, OpprofdError, read_history
from opprofd.client.channel import CALL_TIMEOUT_S
from opprofd.common.units import MS, SECOND
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from opprofd.protos.v1.service_pb2 import GetExcerptRequest
from opprofd.protos.v1.verdict_pb2 import OUTCOME_FINDING, Verdict
from tests.diagnosis import stored
from tests.diagnosis.cases import CASES
from tests.support.cli import OPPROFD, Served, opprofd, opprofd_json
from tests.support.jobs import wait_until
from tests.support.made_cluster import MadeAttachment, MadeDaemon
from tests.support.made_history import of_job, serve_history, store
from tests.support.made_windows import INTERVAL_NS, START_NS, as_json, record, sampled, spelled_out
from tests.support.traces import events_of, kineto_text, training_step

LONG, SHORT, SLOWS_AT, TRACED_AT, DUMPED_AT = 240, 40, 121, 30, 5
ALICE, BOB = 61001, 61002
HOUR_NS = 3600 * SECOND
VERDICT = Verdict(outcome=OUTCOME_FINDING, headline="the last verdict")


def first_job(node):
    """Alice's has a rank and a worker on each of two nodes, and its steps double half way."""
    windows = []
    for n in range(1, LONG + 1):
        step_ms = 100 if n < SLOWS_AT else 200
        windows.append(sampled(n, step_ms, pid=100, rank=node, attachment=f"a{node}"))
        if n % 4 == 0:
            windows.append(sampled(n, 0, pid=101, rank=node, attachment=f"a{node}", role=ROLE_WORKER))
    return [of_job(window, "4711", host=f"n{node}", uid=ALICE) for window in windows]


def second_job():
    """Bob's shares the first node for a while, and has a rank 0 too."""
    windows = [sampled(n, 400, pid=200, rank=0, attachment="b") for n in range(61, 61 + SHORT)]
    return [of_job(window, "4712", "bob", "n0", BOB) for window in windows]


def add_capture(window):
    """Returns its id and its events."""
    events = events_of(kineto_text(training_step()))
    events.rows = events.rows.copy()
    events.rows["start_unix_ns"] += window.start_unix_ns - events.span()[0]
    window.traced.captures = 1
    window.traced.capture_series.append(summarize(events).traced.capture_series[0])
    window.traced.capture_series[0].id = f"capture-of-{window.host}"
    return window.traced.capture_series[0].id, events.encode()


def add_dump(window):
    dump = window.dump_series.add(host=window.host, unix_ns=end_unix_ns(window))
    stack = StackInterner(dump.stack_table).index((Frame("wait_for_ever", "/w/stuck.py", 3),))
    dump.processes.add(process=window.process).threads.add(name="MainThread", stack=stack)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two daemons, a third with no history, and one recording of all the same windows."""
    folder = tmp_path_factory.mktemp("history")
    nodes = [first_job(0) + second_job(), first_job(1)]
    events = [[add_capture([w for w in own if w.process.pid == 100][TRACED_AT])] for own in nodes]
    add_dump(nodes[0][DUMPED_AT])
    with RecordingWriter(folder / "all.opprof", is_latest=False) as writer:
        writer.add(sorted(nodes[0] + nodes[1], key=end_unix_ns))
        for [capture] in events:
            writer.add_events(*capture)
    for node, windows in enumerate(nodes):
        store(folder / f"n{node}", windows, VERDICT, events[node])
    with ExitStack() as stack:
        daemons = [
            stack.enter_context(serve_history(folder / f"n{n}", "--host-name", f"n{n}")) for n in range(3)
        ]
        addresses = [daemon.address for daemon in daemons]
        yield SimpleNamespace(
            folder=folder,
            recording=writer.path,
            addresses=addresses,
            flags=[word for address in addresses for word in ("--address", address)],
            fleet=stack.enter_context(Fleet(addresses)),
        )


def without_nodes(report):
    return {**report, "nodes": []}


def close_to(value):
    """Roll-ups add gauges in another order, which shows in the last bit."""
    if isinstance(value, dict):
        return {key: close_to(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(close_to, value))
    return pytest.approx(value, rel=1e-12) if isinstance(value, float) else value


@settings(max_examples=8)
@given(
    st.sampled_from([None, "4711", "alice/4711", "4712"]),
    st.none() | st.integers(0, 99),
    st.none() | st.integers(100, LONG),
    st.sampled_from([(), (0,), (0, 1)]),
)
def test_any_job_range_and_ranks_give_the_report_of_a_recording(cluster, job, first, last, ranks):
    since, until = (None if n is None else START_NS + n * INTERVAL_NS for n in (first, last))
    remote = read_history(cluster.fleet, job, since, until, ranks)
    local = load([cluster.recording], since, until, ranks, job)
    assert without_nodes(as_json(remote.report)) == close_to(as_json(local.report))
    assert in_end_order(w for _, w in remote.windows()) == in_end_order(w for _, w in local.windows())
    assert remote.dumps == local.dumps


def test_a_job_is_read_alone_and_offsets_count_from_its_own_ends(cluster):
    for source in (cluster.flags, [cluster.recording]):
        report = opprofd_json("report", *source, "--job", "4712", "--since", "10s", "--until", "-20s")
        assert [(row["host"], row["pid"]) for row in report["processes"]] == [("n0", 200)]
        assert (report["start"], report["duration_ms"]) == ("2026-01-01T00:02:10.000Z", 50_000)
        assert report["steps"]["mean_ms"] == pytest.approx(400, rel=0.02)


def test_diagnose_finds_what_happened_to_a_job_that_has_ended(cluster, tmp_path):
    kept = tmp_path / "kept.opprof"
    report = opprofd_json("diagnose", *cluster.flags, "--job", "4711", "-o", kept, code=3)
    assert (
        report["findings"][0]["kind"] == "slowdown" and [node["up"] for node in report["nodes"]] == [True] * 3
    )
    nowhere = "--address", f"unix:{tmp_path}/none"
    assert "exists" in opprofd("diagnose", *nowhere, "--since", "1m", "-o", kept, code=2).stderr
    assert opprofd_json("diagnose", kept, code=3)["findings"] == report["findings"]
    calm = opprofd_json("diagnose", *cluster.flags, "--job", "4711", "--until", "3m", code=None)
    assert "slowdown" not in [finding["kind"] for finding in calm["findings"]]


@pytest.mark.parametrize("name", ["timeline.json", "stacks.folded"])
def test_an_export_equals_that_of_a_recording(cluster, tmp_path, name):
    asked = "--job", "4711", "--since", "50s", "--until", "70s"
    opprofd("export", *cluster.flags, *asked, "-o", remote := tmp_path / name)
    opprofd("export", cluster.recording, *asked, "-o", local := tmp_path / f"local-{name}")
    assert sorted(remote.read_text().split(",\n")) == sorted(local.read_text().split(",\n"))
    assert name != "timeline.json" or remote.read_text().count('"cat":"kernel"') > 1


def test_what_was_read_can_be_kept_as_a_private_recording(cluster, tmp_path):
    opprofd("export", *cluster.flags, "--job", "4711", "--until", "2m", "-o", path := tmp_path / "job.opprof")
    kept, whole = load([path]), load([cluster.recording], until="2m", job="4711")
    assert list(map(spelled_out, kept.totals)) == list(map(spelled_out, whole.totals))
    assert [(window, events.encode()) for _, window, events in kept.captures()] == [
        (window, events.encode()) for _, window, events in whole.captures()
    ]
    assert len(list(kept.captures())) == 2 and len(kept.dumps) == 1
    assert os.listdir(tmp_path) == [path.name] and path.stat().st_mode & 0o777 == 0o600


def test_diff_takes_two_jobs_two_ranges_or_a_file_and_a_job(cluster):
    def steps_ms(*args, **options):
        changes = opprofd_json("diff", *args, **options)
        return pytest.approx((changes["before"]["step_ms"], changes["after"]["step_ms"]), rel=0.02)

    file, flags = cluster.recording, cluster.flags
    assert steps_ms(*flags, "--job", "4711", "--until-a", "4m", "--since-b", "4m") == (100, 200)
    assert steps_ms(*flags, "--job-a", "4712", "--job-b", "4711", "--since-b", "-1m") == (400, 200)
    assert steps_ms(file, "--job-a", "4712", "--job-b", "4711", "--since-b", "-1m") == (400, 200)
    assert steps_ms(file, "--job", "4711", "--until-a", "4m", "--since-b", "4m") == (100, 200)
    other = cluster.folder / "n1"
    assert steps_ms(other, "--until-a", "4m", "--job", "4712", *flags) == (100, 400)
    assert steps_ms(other, "--until-a", "4m", "--job-b", "4712", env=with_address(cluster)) == (100, 400)


def test_a_file_of_several_jobs_cannot_pass_the_gate_until_one_is_chosen(cluster, tmp_path):
    gate = "diff", cluster.recording, cluster.recording, "--fail-above", "500%"
    pooled, chosen = opprofd_json(*gate), opprofd_json(*gate, "--job", "4712")
    assert not pooled["judged"] and "holds 2 jobs" in pooled["notes"][0] and "--job" in pooled["notes"][0]
    assert chosen["judged"] and "jobs" not in str(chosen["notes"])
    for run in "12":  # a folder of runs is still one baseline
        record(tmp_path / f"{run}.opprof", [of_job(sampled(n, attachment=run), run) for n in range(1, 20)])
    assert opprofd_json("diff", tmp_path, tmp_path, "--fail-above", "500%")["judged"]


def test_an_ended_job_is_listed_with_the_verdict_of_all_its_nodes(tmp_path):
    """Alone, each node of the straggler's job sees something else, and none can say that the other job was well."""
    made = {"1": "slow_shard", "2": "uneven_batches_cured"}
    with ExitStack() as stack:
        flags = []
        for rank in (0, 1):
            parts = [MadeAttachment(stored.read(made[job]), f"n{rank}", job, {rank: rank}, 2) for job in made]
            for part in parts:
                store(tmp_path / f"n{rank}", part.windows, diagnose(in_end_order(part.windows)))
            daemon = stack.enter_context(serve_history(tmp_path / f"n{rank}", "--host-name", f"n{rank}"))
            flags += ["--address", daemon.address]
        jobs = {job["id"]: job for job in opprofd_json("jobs", *flags)["jobs"]}
    first = jobs["1"]["findings"][0]
    assert (jobs["1"]["running"], first["kind"], first["rank"]) == (False, "straggler", CASES[made["1"]].rank)
    assert jobs["2"]["verdict"]["outcome"] == "no_bottleneck"


def with_address(cluster):
    return os.environ | {"OPPROFD_ADDRESS": cluster.addresses[0]}


def test_the_environments_address_counts_only_with_a_typed_job(cluster, tmp_path):
    record(tmp_path / "latest.opprof", [sampled(1, pid=7)])

    def pids(*args):
        return [row["pid"] for row in opprofd_json("report", *args, env=with_address(cluster))["processes"]]

    assert (pids(), pids("--job", "4712")) == ([7], [200])


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        ("report DAEMONS --job 9", 1, "jobs are 4712, 4711"),
        ("report FILE --job 9", 1, "it has 4711, 4712"),
        ("report DAEMONS --job=", 2, "--job is empty"),
        ("report DAEMONS --job 4712 --since 1h", 1, "it runs from 2026-01-01"),
        ("report DAEMONS --job 4712 --rank 1", 1, "job 4712 has no rank 1"),
        ("report DAEMONS FILE", 2, "either files or daemons"),
        ("diff DAEMONS --job 4711", 2, "--job-a and --job-b"),
        ("diff DAEMONS --until-a 4m --since-b 4m", 2, "holds 2 jobs (4711, 4712)"),
        ("diff", 2, "diff needs A and B"),
    ],
)
def test_what_cannot_be_read_is_said(cluster, command, code, said):
    meanings = {"DAEMONS": cluster.flags, "FILE": [cluster.recording]}
    args = [arg for word in command.split() for arg in meanings.get(word, [word])]
    result = opprofd(*args, code=code, env=os.environ | {"TZ": "UTC"})
    assert said in result.stderr and not result.stdout


def test_nodes_that_do_not_answer_are_named_and_none_answering_is_an_error(cluster, tmp_path):
    dead = [f"unix:{tmp_path}/{number}" for number in range(6)]
    (hosts := tmp_path / "hosts").write_text("\n".join([cluster.addresses[1], *dead]))
    result = opprofd("report", "--json", "--hosts-file", hosts, "--job", "4711")
    nodes = json.loads(result.stdout)["nodes"]
    assert [(node["address"], node["up"]) for node in nodes if node["error"]] == [
        (one, False) for one in dead
    ]
    assert all(address in result.stderr for address in dead)
    assert f"DOWN  {dead[0]}" in opprofd("report", "--hosts-file", hosts).stdout
    with Fleet([cluster.addresses[1], dead[0]]) as fleet, pytest.raises(OpprofdError, match=dead[0]):
        read_history(fleet, "4712")  # it may be on that node
    with Fleet(dead) as fleet, pytest.raises(OpprofdError, match="none of the 6 daemons"):
        read_history(fleet)


def test_a_daemon_with_two_addresses_counts_once(cluster, tmp_path):
    (tmp_path / "again").symlink_to(cluster.addresses[0].removeprefix("unix:"))
    with Fleet([cluster.addresses[0], f"unix:{tmp_path}/again"]) as fleet:
        assert read_history(fleet, "4712").totals[0].duration_ns == SHORT * INTERVAL_NS


def test_progress_rises_to_the_end_of_each_read(cluster):
    told = {}
    profile = read_history(
        cluster.fleet, progress=lambda what, share: told.setdefault(what, []).append(share)
    )
    assert list(profile.windows()) and list(profile.captures())
    assert list(told) == ["the history", "the windows", "the traced events"]
    for shares in told.values():
        assert shares == sorted(shares) and any(0 < share < 1 for share in shares) and shares.count(1) == 1


def test_progress_is_shown_only_on_a_long_read_and_only_on_stderr(capsys, monkeypatch):
    line = loading.ProgressLine()
    for now_s, share in (0, 0), (0.5, 0.1), (1.5, 0.25), (2, 0.3), (7, 0.9), (8, 1):
        monkeypatch.setattr(loading, "time", SimpleNamespace(monotonic=lambda now_s=now_s: now_s))
        line("the history", share)
    assert capsys.readouterr() == ("", "reading the history: 25%\nreading the history: 90%\n")


def test_ctrl_c_ends_a_read_that_a_node_holds_up():
    asked, released = threading.Event(), threading.Event()

    class Stuck(MadeDaemon):
        def ListJobs(self, request, context):
            asked.set()
            released.wait()
            return super().ListJobs(request, context)

    daemon = Stuck("n1")
    with subprocess.Popen(
        [*OPPROFD, "report", "--address", daemon.address], stderr=subprocess.PIPE
    ) as command:
        try:
            wait_until(asked.is_set, "the call")
            command.send_signal(signal.SIGINT)
            assert (command.wait(CALL_TIMEOUT_S / 2), command.stderr.read()) == (130, b"")
        finally:
            released.set()
            command.kill()
            daemon.stop()


def test_a_time_of_day_is_the_latest_that_the_daemons_have():
    day_ns, span = 24 * HOUR_NS, (START_NS, START_NS + (3 * 24 + 12) * HOUR_NS)
    at_three = START_NS + 3 * HOUR_NS
    assert time_range("03:00Z", "04:00Z", span) == (at_three, at_three + HOUR_NS)
    assert time_range("03:00Z", "04:00Z", span, last_day=True)[1] == at_three + 3 * day_ns + HOUR_NS
    assert time_range("23:00Z", "03:00Z", span, last_day=True)[0] == at_three + 3 * day_ns - 4 * HOUR_NS
    assert time_range("2026-01-02", "03:00Z", span, last_day=True)[1] <= at_three + 2 * day_ns


def test_a_node_whose_clock_is_an_hour_ahead_is_put_on_ours(tmp_path):
    windows = [of_job(sampled(n), "1") for n in range(1, 11)]
    capture_id, data = add_capture(windows[5])
    events = EventList.decode(data)
    events.rows = events.rows.copy()
    events.rows["start_unix_ns"] += HOUR_NS
    store(tmp_path, windows, events=[(capture_id, events.encode())], ahead_ns=HOUR_NS)
    with serve_history(tmp_path, ahead_ns=HOUR_NS) as daemon, Fleet([daemon.address]) as fleet:
        profile = read_history(fleet, "1", "00:00:09Z", "00:00:15Z")
        assert [window.sequence for _, window in profile.windows()] == [5, 6, 7]
        [(_, _, events)] = profile.captures()
    assert profile.totals[0].start_unix_ns == pytest.approx(windows[4].start_unix_ns, abs=SECOND)
    assert events.span()[0] == pytest.approx(windows[5].start_unix_ns, abs=SECOND)
    assert profile.report.nodes[0].clock_offset_ms == pytest.approx(HOUR_NS / MS, abs=1000)


def test_a_user_reads_and_lists_only_their_own(cluster, tmp_path):
    state = store(
        tmp_path / "state", first_job(1)[:20] + [of_job(w, "4712", "bob", "n1", BOB) for w in second_job()]
    )
    (tmp_path / "tokens").write_text(f"{'b' * 32} user={BOB}\n")
    with (
        serve_history(state, "--token-file", tmp_path / "tokens") as daemon,
        Client(daemon.address, Credentials("b" * 32)) as client,
    ):
        assert [job.job.id for job in client.jobs()] == ["4712"]
        assert {total.process.pid for total in read_history(Fleet([client])).totals} == {200}
        of_alice, of_nobody = (
            list(client.excerpt(GetExcerptRequest(attachment_ids=[a]))) for a in ("a1", "x")
        )
        assert of_alice == of_nobody and not list(client.history(attachment_ids=["a1"], only_traced=True))


def test_a_damaged_file_of_the_history_is_told_and_the_others_are_read(tmp_path):
    windows = [of_job(sampled(n), "1") for n in range(1, 21)]
    store(store(tmp_path, windows[:10]), windows[10:])
    min((tmp_path / "history").iterdir()).write_bytes(b"SQLite format 3\0 and no more")
    with serve_history(tmp_path) as daemon, Fleet([daemon.address]) as fleet:
        profile = read_history(fleet, "1")
    assert profile.report.duration_ms == 20_000 and "damaged" in profile.notes[0]


def test_a_job_is_remembered_whole_after_its_end_and_a_killed_daemon(start_job, tmp_path):
    job = start_job("plain_ranks.py", 2)
    with Served(state_dir=tmp_path) as daemon, Client(daemon.address) as client:
        attachment = client.attach(job.pid)
        wait_until(lambda: len({(w.process.pid, w.process.rank) for w in client.history()}) == 3, "windows")
        before_the_kill = list(client.history())
        os.kill(daemon.pid, signal.SIGKILL)
    with Served(state_dir=tmp_path) as daemon, Client(daemon.address) as client:
        wait_until(lambda: len(list(client.history())) > len(before_the_kill) + 3, "more windows")
        [running] = client.jobs()
        job.finish()
        wait_until(lambda: not client.attachments(), "the end")
        [ended], windows = client.jobs(), list(client.history())
        os.kill(daemon.pid, signal.SIGKILL)
    with Served(state_dir=tmp_path) as daemon, Fleet([daemon.address]) as fleet:
        assert fleet.nodes[0].client.jobs() == [ended]
        profile = read_history(fleet, ended.job.id)
        assert [window for _, window in profile.windows()] == windows
    assert (running.running_attachment_ids, ended.running_attachment_ids) == ([attachment.id], [])
    assert (ended.job, ended.attachment_ids, ended.name) == (running.job, [attachment.id], "plain_ranks.py")
    assert ended.verdict.headline and all(window in windows for window in before_the_kill)
    assert ended.start_unix_ns == min(window.start_unix_ns for window in windows)
    assert ended.end_unix_ns == max(map(end_unix_ns, windows))
    assert sum(total.duration_ns for total in profile.totals) == sum(w.duration_ns for w in windows)
