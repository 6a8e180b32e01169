"""Where one user's job touches another's: setuid programs, pipes, rules, restarts and the daemon's limits."""

import json
import subprocess
import uuid

import pytest

from opprofd.client import make_settings
from opprofd.common.errors import DeniedError, LimitError, NotFoundError, OpprofdError
from opprofd.daemon.api.hub import NOT_ONLY_YOURS
from opprofd.daemon.attachment.attachment import DURATION_OVER
from tests.support.jobs import PATIENCE_S, wait_until
from tests.support.users import ADA, BOB, SharedNode

pytestmark = [pytest.mark.privileged, pytest.mark.matrix]

SETUID, SETGID = 0o4755, 0o2755
FORKS = """
import harness, itertools, os, time
harness.ready()
for turn in itertools.takewhile(lambda _: harness.running(), itertools.count()):
    if not os.fork():
        time.sleep(0.01 * 1.5 ** (turn % 10))
        os._exit(0)
    os.wait()
"""


@pytest.fixture
def node():
    with SharedNode() as shared:
        yield shared


def spawn(job):
    job.tell("spawn")
    job.wait_for("child")
    return int(job.stdout.split()[-1])


def pids_of(attachment):
    return {process.pid for process in attachment.processes}


def test_a_users_attachment_leaves_out_a_privileged_child_also_after_a_restart(node):
    jobs = [
        node.job(ADA, "train.py", node.privileged_python(mode), script="changes_user.py")
        for mode in (SETUID, SETGID)
    ]
    with node.serve():
        attachment = node.client(ADA).attach([job.pid for job in jobs], make_settings(on_hang=2))
    with node.serve():
        ada, children = node.client(ADA), [spawn(job) for job in jobs]
        for job, child in zip(jobs, children, strict=True):
            assert [one.process.pid for one in ada.dump(job.pid).processes] == [job.pid]
            assert len(node.client("operator").dump(job.pid).processes) == 2
            assert "(1 trainer)" in ada.check(job.pid).items[0].detail
            job.tell("wait")
            for call in (ada.attach, ada.dump, ada.check):
                with pytest.raises(DeniedError, match="setuid"):
                    call(child)
                with pytest.raises(NotFoundError, match="there is no process"):
                    getattr(node.client(BOB), call.__name__)(child)
        assert {one.process.pid for one in ada.processes().processes} == {job.pid for job in jobs}
        holders, dumps = [], []
        for message in ada.stream(attachment.id):
            assert "privileged_secret" not in str(message)
            assert not any(f"pid: {child}\n" in str(message) for child in children)
            holders += [one for w in message.windows for b in w.blocker_series for one in b.holders]
            dumps += [dump for window in message.windows for dump in window.dump_series]
            if holders and dumps:
                break
        assert not any(holder.pid or holder.name for holder in holders)
        assert [pids_of(one) for one in ada.attachments()] == [{job.pid for job in jobs}]
    for job in jobs:
        job.finish()


def test_a_process_that_runs_a_setuid_program_is_let_go_with_nothing_of_it_shown(node):
    job = node.job(ADA, "train.py", node.privileged_python(SETUID), script="changes_user.py")
    with node.serve():
        ada = node.client(ADA)
        stream = ada.stream(ada.attach(job.pid).id)
        next(stream)
        job.tell("exec")
        job.wait_for("privileged")
        assert "privileged_secret" not in str(ada.dump())
        rest = list(stream)
        last = [window for message in rest for window in message.windows][-1]
        assert last.last and not last.sources and "privileged_secret" not in str(rest)
    job.finish()


def test_the_operators_attachment_is_a_users_only_while_all_of_it_is(node):
    job = node.job(ADA, "train.py", node.privileged_python(SETUID), script="changes_user.py")
    with node.serve():
        ada, operator = node.client(ADA), node.client("operator")
        attachment = operator.attach(job.pid, make_settings(duration=PATIENCE_S))
        stream = ada.stream(attachment.id)
        next(stream)
        child = spawn(job)
        rest = list(stream)
        assert rest[-1].end_reason == NOT_ONLY_YOURS and f"pid: {child}\n" not in str(rest)
        wait_until(lambda: child in {w.process.pid for w in operator.history()}, "the child's window")
        assert {window.process.pid for window in ada.history()} == {job.pid}
        assert not (ada.attachments() or ada.jobs() or ada.detach_all() or list(node.client(BOB).history()))
        with pytest.raises(OpprofdError, match="already profiled") as caught:
            ada.attach(job.pid)
        assert attachment.id not in str(caught.value)
    job.finish()


def test_an_attachment_stays_its_users_while_brief_children_come_and_go(node):
    (node.folder / "forks.py").write_text(FORKS)
    job = node.job(ADA, "train.py", script=node.folder / "forks.py")
    with node.serve():
        attachment = node.client("operator").attach(job.pid, make_settings(duration=3))
        messages = list(node.client(ADA).stream(attachment.id))
    assert messages[-1].end_reason == DURATION_OVER
    assert len({window.process.pid for message in messages for window in message.windows}) > 1
    job.finish()


def test_a_hang_names_no_process_of_another_user(node):
    with subprocess.Popen(["sleep", "600"], stdin=subprocess.PIPE, user=BOB, cwd="/") as reader:
        node.callback(reader.kill)
        end = reader.stdin.fileno()
        (node.folder / "writer.py").write_text(
            f"import harness, os\nharness.ready()\nos.write({end}, bytes(2**20))"
        )
        job = node.job(ADA, "train.py", script=node.folder / "writer.py", pass_fds=[end])
        try:
            with node.serve():
                ada = node.client(ADA)
                stream = ada.stream(ada.attach(job.pid).id)
                blocker = next(one for message in stream for w in message.windows for one in w.blocker_series)
        finally:
            reader.kill()
    assert [(holder.pid, holder.name) for holder in blocker.holders] == [(0, "")]


def test_a_rule_keeps_users_apart_and_leaves_room_for_each(node):
    """The ranks have one parent and one script, as those of one job would."""
    name = f"{uuid.uuid4().hex}.py"
    (node.folder / "rules").write_text(json.dumps({"rules": [{"name": "all", "command": name}]}))
    ranks = {uid: node.job(uid, name, env={"RANK": "0"}) for uid in (BOB, ADA)}
    more = node.job(BOB, name)
    with node.serve("--rules", node.folder / "rules", "--max-attachments", 4) as daemon:
        wait_until(
            lambda: "share" in daemon.log and len(node.client("operator").attachments()) == 2, "the rule"
        )
        assert [one.pids for one in node.client(ADA).attachments()] == [[ranks[ADA].pid]]
        assert [one.pids for one in node.client(BOB).attachments()] in ([[ranks[BOB].pid]], [[more.pid]])


def test_one_user_cannot_use_up_the_daemon(node):
    first, second, bobs = (node.job(uid, "train.py") for uid in (ADA, ADA, BOB))
    with node.serve("--max-attachments", 4, "--max-subscribers", 4):
        ada, bob = node.client(ADA), node.client(BOB)
        future = ada.stream(since_unix_ns=0)
        with pytest.raises(DeniedError, match="samples a second"):
            ada.attach(first.pid, make_settings(rate=2000))
        own = ada.attach(first.pid).id
        next(future)
        for call in (lambda: ada.attach(second.pid), lambda: next(ada.stream())):
            with pytest.raises(LimitError, match="share"):
                call()
        bobs_stream = bob.stream(bob.attach(bobs.pid).id)
        next(bobs_stream)
        node.client("operator").attach(second.pid)
        ada.detach(own)
        for message in future:  # up to the end, it has nothing of Bob's, which began after the stream did
            assert all(window.process.pid != bobs.pid for window in message.windows)
            if message.end_reason:
                break
