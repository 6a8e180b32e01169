"""Two users on one daemon. Every RPC in the service's descriptor is aimed by one at the other's job."""

import json
import shutil
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import text_format
from google.protobuf.message_factory import GetMessageClass

from opprofd.analysis.recording import NodeHistory
from opprofd.client import Client, make_settings
from opprofd.common.errors import NotFoundError
from opprofd.protos.v1 import service_pb2
from opprofd.protos.v1.common_pb2 import Process
from opprofd.protos.v1.window_pb2 import Window
from tests.support.cli import opprofd, opprofd_json
from tests.support.jobs import PATIENCE_S, wait_until
from tests.support.users import ADA, BOB, SharedNode, as_user, token_of

pytestmark = [pytest.mark.privileged, pytest.mark.matrix]

SERVICE = service_pb2.DESCRIPTOR.services_by_name["ProfilerService"]
RELEASE_STATE = Path(__file__).parents[2] / "promises/stored/state"
FREE_PID = 2**22 + 1  # above the most that a kernel gives out
# The fields of requests that name nothing on the node. A new field must join these, or `aims`.
NEUTRAL = {
    *("all", "at_unix_ns", "needs_subscriber", "no_children", "only_traced", "parts", "ranks", "settings"),
    *("since_unix_ns", "steps", "until_unix_ns", "wait_for_python"),
}
CHANGING = {"Detach", "Trace"}


def aims(pid, attachment_id, job, capture_id):
    return {
        **{"pid": pid, "pids": [pid], "job": job, "capture_id": capture_id},
        **{"attachment_id": attachment_id, "attachment_ids": [attachment_id]},
    }


@pytest.fixture(scope="module")
def node():
    with SharedNode() as shared:
        shutil.copytree(RELEASE_STATE / "history", shared.state_dir / "history")
        history = NodeHistory(shared.state_dir, 2**31, 2**62)
        for uid in (ADA, BOB):
            traced = Window(
                attachment_id=f"old{uid}", process=Process(pid=1, owner_uid=uid), start_unix_ns=time.time_ns()
            )
            traced.traced.captures = 1
            traced.traced.capture_series.add(id=f"capture{uid}")
            history.add_events(f"capture{uid}", f"events of {uid}".encode())
            history.add([traced])
        history.close()
        slurm = {"SLURM_JOB_ID": "4711", "RANK": "0", "WORLD_SIZE": "1"}  # one of the two has forged it
        jobs = {uid: shared.job(uid, f"script{uid}.py", env=slurm) for uid in (ADA, BOB)}
        with shared.serve("--metrics", "127.0.0.1:0", "--allow-trace", "--history-age", "3650d"):
            # Bob's is the operator's doing, and Ada's her own.
            ids = {
                BOB: shared.client("operator").attach(jobs[BOB].pid, make_settings(on_hang=2)).id,
                ADA: shared.client(ADA).attach(jobs[ADA].pid).id,
            }
            for uid, name in ids.items():
                wait_until(lambda: list(shared.client(uid).history(name)), "a stored window")  # noqa: B023
            yield SimpleNamespace(**vars(shared), client=shared.client, jobs=jobs, ids=ids)
        for job in jobs.values():
            job.finish()


def answer(node, user, method, fields):
    """All that the caller gets, as text. A stream that stays open is left after two intervals."""
    request = GetMessageClass(method.input_type)(**fields)
    is_endless = method.name == "StreamWindows"
    with grpc.insecure_channel(node.daemon.address) as channel:
        call = channel.unary_stream(f"/{SERVICE.full_name}/{method.name}")(
            request.SerializeToString(),
            5 if is_endless else PATIENCE_S,
            [("authorization", f"Bearer {token_of(user)}")],
        )
        texts = []
        try:
            for data in call:
                texts.append(
                    text_format.MessageToString(GetMessageClass(method.output_type).FromString(data))
                )
        except grpc.RpcError:
            if call.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                texts.append(f"{call.code()} {call.details()} {call.trailing_metadata()}")
    lines = "\n".join(texts).splitlines()
    return "\n".join(line for line in lines if not line.startswith("unix_ns") and "  unix_ns" not in line)


def requests(method, aimed):
    """One for each field that names something, and one with them all."""
    names = method.input_type.fields_by_name
    assert set(names) <= NEUTRAL | set(aimed), f"say how to aim {method.name} at a job"
    past = {"since_unix_ns": 0} if "since_unix_ns" in names else {}
    own = {name: value for name, value in aimed.items() if name in names}
    return [past | {name: value} for name, value in own.items()] + [past | own] * (len(own) > 1)


def answers(node, user, calls):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda call: answer(node, user, *call), calls))


def bobs(node):
    return aims(node.jobs[BOB].pid, node.ids[BOB], f"{BOB}/4711", f"capture{BOB}")


def tells_of_bob(node, text):
    return any(mark in text for mark in (str(BOB), node.ids[BOB], f"pid: {node.jobs[BOB].pid}\n"))


def test_another_users_things_are_answered_as_those_that_do_not_exist(node):
    real, missing = bobs(node), aims(FREE_PID, "0badc0de", "nobody/4711", "no-capture")
    calls = [
        (method, fields)
        for aimed in (real, missing)
        for method in SERVICE.methods
        for fields in requests(method, aimed)
    ]
    found = answers(node, ADA, calls)
    half = len(calls) // 2
    for (method, fields), of_bob, of_nothing in zip(calls, found[:half], found[half:], strict=False):
        for name in ("pid", "attachment_id", "job", "capture_id"):
            of_nothing = of_nothing.replace(str(missing[name]), str(real[name]))
        assert of_bob == of_nothing, (method.name, fields)
        assert "only the daemon's operator" not in of_bob
    assert node.ids[BOB] in [one.id for one in node.client(BOB).attachments()]


def test_what_names_nothing_gives_a_user_their_own_jobs_and_the_operator_all(node):
    """The operator's half shows that this test would see a leak."""
    calls = [
        (method, {"since_unix_ns": 0} if "since_unix_ns" in method.input_type.fields_by_name else {})
        for method in SERVICE.methods
        if method.name not in CHANGING
    ]
    mine = aims(node.jobs[ADA].pid, node.ids[ADA], "4711", f"capture{ADA}")
    needs_aim = {"Attach", "Check", "GetEvents", "GetRecentWindows"}
    with ThreadPoolExecutor() as pool:
        found = pool.map(lambda user: answers(node, user, calls), (ADA, "operator"))
    for (method, _), to_ada, to_operator in zip(calls, *found, strict=True):
        assert not tells_of_bob(node, to_ada) and "e508af30" not in to_ada, method.name
        if method.name in needs_aim:
            to_ada = answer(node, ADA, method, requests(method, mine)[-1])
            to_operator = answer(node, "operator", method, requests(method, bobs(node))[-1])
        if method.name != "GetInfo":
            assert str(ADA) in to_ada or node.ids[ADA] in to_ada, method.name
            assert tells_of_bob(node, to_operator), method.name


def test_a_forged_job_id_joins_nobody_elses_job(node):
    (job,) = node.client(ADA).jobs("4711")
    assert (job.job.user, job.attachment_ids) == (str(ADA), [node.ids[ADA]])
    assert {one.job.user for one in node.client("operator").jobs("4711")} == {str(ADA), str(BOB), "root"}


def test_the_releases_history_goes_by_the_user_that_it_noted(node):
    root, ada = node.client("root"), node.client(ADA)
    windows = list(root.history())
    assert windows == list(node.client("operator").history("e508af30")) and any(
        w.dump_series for w in windows
    )
    capture = next(one.id for window in windows for one in window.traced.capture_series)
    assert root.events(capture) and [job.attachment_ids for job in root.jobs()] == [["e508af30"]]
    with pytest.raises(NotFoundError):
        ada.events(capture)


def test_metrics_hold_a_users_own_series_only(node):
    def scrape(user):
        headers = {"Authorization": f"Bearer {token_of(user)}"}
        request = urllib.request.Request(f"http://{node.daemon.metrics_address}/metrics", headers=headers)
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode()
        return [line for line in text.splitlines() if not line.startswith("#")]

    own = scrape(ADA)
    assert own and all(f'attachment="{node.ids[ADA]}"' in line for line in own)
    assert any(node.ids[BOB] in line for line in scrape("operator"))


def test_the_kernel_tells_local_users_apart(node):
    def listed(uid):
        report = opprofd_json("ps", "--address", node.user_socket, launcher=as_user(uid))
        return {row["pid"] for row in report["processes"]}

    assert listed(ADA) == {node.jobs[ADA].pid}
    refused = opprofd(
        "dump", node.jobs[ADA].pid, "--address", node.user_socket, launcher=as_user(BOB), code=1
    )
    assert f"there is no process {node.jobs[ADA].pid}" in refused.stderr
    with Client(node.user_socket) as root:
        assert {one.id for one in root.attachments()} == set(node.ids.values())
    assert Path(node.daemon.address.removeprefix("unix:")).stat().st_mode & 0o077 == 0
    wait_until(lambda: not list(node.state_dir.glob("*.socket")), "the users' servers to end")


def test_trace_and_detach_of_all_reach_only_ones_own_and_are_audited(node):
    """It comes last, as it ends Ada's attachment."""
    assert node.client("root").trace() == node.client("root").detach_all() == []
    assert node.client(ADA).trace() == [node.ids[ADA]]
    opprofd("detach", "--all", "--address", node.user_socket, launcher=as_user(ADA))
    assert [one.id for one in node.client("operator").attachments()] == [node.ids[BOB]]
    lines = map(json.loads, (node.state_dir / "audit.log").read_text().splitlines())
    who = {line["audit"]: line["who"] for line in lines if line.get("attachment") == node.ids[ADA]}
    assert who["attach"].startswith(f"user {ADA} with control token") and f"user {ADA}" in who["trace"]
    assert who["detach"].startswith(f"local user {ADA}")
    with pytest.raises(NotFoundError):  # the daemon still holds its last intervals
        next(node.client(BOB).stream(node.ids[ADA]))
