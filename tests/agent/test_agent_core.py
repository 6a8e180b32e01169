"""The agent's life in a real job: its lease, its sockets, forks and exit."""

import errno
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.agent import channel
from opprofd.client.launch import job_environment
from opprofd.common.errors import OpprofdError
from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.trace.inject import AgentLink, connect, link, rendezvous
from opprofd.daemon.targets.target import Target
from tests.support.agent import agent_threads, assert_answers, visit, wait_until_dormant
from tests.support.jobs import JOBS, PATIENCE_S, wait_until
from tests.support.needs import need_python, need_root


def read_until_gone(agent):
    with pytest.raises(OpprofdError) as gone:
        wait_until(lambda: agent.receive(1) and False, "the link to end")
    agent.close()
    return gone.value.cause


@pytest.fixture
def hooked(start_job, monkeypatch):
    """Starts a job as `opprofd run --trace` does."""
    monkeypatch.setenv("PYTHONPATH", str(JOBS))

    def start(**options):
        environment = job_environment(os.getpid(), trace=True)
        environment.pop("JOB_FOLDER", None)
        return start_job("agent_host.py", env=environment, **options)

    return start


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        yield AgentLink(ours), channel.Channel(theirs)


def test_a_silent_daemon_loses_its_lease_and_the_next_gets_in(hooked, monkeypatch):
    job = hooked()
    with monkeypatch.context() as patch:
        patch.setattr(link, "_RENEWALS_PER_LEASE", 1e-4)  # the first is the last
        assert "lease ran out" in read_until_gone(connect(Target(job.pid), PATIENCE_S, lease_s=0.3))
    wait_until_dormant(job.pid)
    assert visit(job.pid) == "import"
    job.finish()


def test_an_unknown_command_ends_the_session_and_not_the_job(hooked):
    job = hooked()
    agent = connect(Target(job.pid), PATIENCE_S)
    agent.send({"type": "exec", "code": "print(1)"})
    assert "unknown command" in read_until_gone(agent)
    visit(job.pid)
    assert job.finish() == "ready\n"


def test_the_daemon_hears_of_the_jobs_exit(hooked):
    job = hooked(python_args=["-X", "dev"])
    agent = connect(Target(job.pid), PATIENCE_S)
    assert_answers(agent)
    job.finish()
    assert read_until_gone(agent) in ("the job is exiting", "the agent has gone")


def test_its_thread_takes_no_signal(hooked):
    job = hooked()
    (thread,) = wait_until(lambda: agent_threads(job.pid), "the agent's thread")
    blocked = procfs.read_status(job.pid, thread).number("SigBlk", 16)
    assert all(blocked >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2))
    assert procfs.read_status(job.pid).number("SigBlk", 16) == 0
    job.finish()


def fork(job):
    job.tell("fork")
    job.wait_for(" sockets")
    return map(int, re.search(r"child (\d+) has (\d+)", job.stdout).groups())


@pytest.mark.parametrize("version", [None, pytest.param("3.13", marks=pytest.mark.matrix)])
def test_a_fork_leaves_the_agent_behind_and_raises_no_warning(start_job, version):
    job = start_job("agent_host.py", python=need_python(version) if version else sys.executable)
    agent = connect(Target(job.pid), PATIENCE_S)  # it returns while the agent is still importing
    child, sockets = fork(job)
    assert sockets == 0 and not agent_threads(child)
    assert_answers(agent)
    visit(child)
    agent.close()
    job.finish()


def test_under_run_a_fork_gets_its_own(hooked):
    job = hooked()
    child, _ = fork(job)
    assert visit(child) == visit(job.pid) == "import"
    job.finish()


def test_a_job_that_closes_our_sockets_keeps_its_own_files(hooked):
    job = hooked()
    agent = connect(Target(job.pid), PATIENCE_S)
    assert_answers(agent)  # its imports are over, so it has no other file open
    job.tell("close")
    read_until_gone(agent)
    wait_until(lambda: not agent_threads(job.pid), "the agent's thread to end")
    assert visit(job.pid) != "import"
    job.finish()


def test_the_job_may_close_them_between_any_two_of_the_agents_lines():
    said = subprocess.check_output([sys.executable, JOBS / "closing_anywhere.py"], text=True)
    tries, harmful = said.split(maxsplit=1)
    assert int(tries) > 50 and harmful == "[]\n"


def without_pidfd_getfd(*_):
    raise OSError(errno.ENOSYS, "as before Linux 5.6")


@pytest.mark.parametrize("launcher", [[], pytest.param(["unshare", "--net"], marks=pytest.mark.privileged)])
def test_an_old_kernel_reaches_it_by_the_listener(hooked, monkeypatch, launcher):
    if launcher:
        need_root()
    monkeypatch.setattr(rendezvous, "_by_socket_pair", without_pidfd_getfd)
    job = hooked(launcher=launcher)
    assert visit(job.pid) == "import"
    job.finish()


@pytest.mark.privileged
def test_another_user_is_not_let_in(hooked):
    need_root()
    job = hooked()
    name = wait_until(lambda: rendezvous.find_agent(Target(job.pid)), "the agent").name
    knock = f"import socket as s; c = s.socket(s.AF_UNIX, s.SOCK_SEQPACKET); c.connect({name!r}); print(c.recv(1))"
    command = [need_python("3.12"), "-c", knock]
    assert subprocess.check_output(command, user=12345, cwd="/") == b"b''\n"
    assert subprocess.check_output(command) == b"b'H'\n"
    job.finish()


def test_a_socket_that_only_bears_the_jobs_name_is_not_its_agent(start_job):
    job = start_job("agent_host.py")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as lookalike:
        lookalike.bind(f"\0opprofd-agent-{job.pid}-0-{'0' * 16}")
        lookalike.listen()
        assert rendezvous.find_agent(Target(job.pid)) is None
        with pytest.raises(OpprofdError, match="another process"):
            rendezvous.reach_agent(Target(job.pid), rendezvous.AgentAddress(lookalike.getsockname(), 0))
    job.finish()


def test_both_ends_speak_one_protocol():
    names = "PROTOCOL HELLO END PART DROPPED RENEW MESSAGE PACKET_BYTES MAX_MESSAGE_BYTES MAX_DESCRIPTORS"
    assert all(getattr(link, name) == getattr(channel, name) for name in names.split())


def test_long_messages_from_several_threads_arrive_whole_with_their_descriptors(pair):
    daemon, agent = pair

    def emit(letter):
        reader, writer = os.pipe()
        os.write(writer, letter.encode())
        os.close(writer)
        agent.emit({"text": letter * 100_000}, [reader])

    for letter in "abcd":
        threading.Thread(target=emit, args=(letter,)).start()
    for _ in range(4):
        message, (fd,) = wait_until(lambda: agent.flush() or daemon.receive(0.01), "a message")
        with open(fd) as file:
            assert message == {"text": file.read() * 100_000}


def test_a_daemon_that_does_not_read_costs_the_job_a_bounded_amount_and_the_loss_is_counted(pair):
    daemon, agent = pair
    for number in range(5000):
        agent.emit({"number": number})
    agent.emit({"not JSON": object()})
    numbers = []
    while not daemon.dropped:
        agent.flush()
        agent.report_losses()
        if received := daemon.receive(0):
            numbers.append(received[0]["number"])
    assert numbers == list(range(len(numbers))) and 0 < len(numbers) == 5001 - daemon.dropped < 2000


JSON_TEXTS = st.sampled_from([{}, {"cause": "\x1b"}, 3, -1, [], None]).map(lambda v: json.dumps(v).encode())


@given(st.lists(st.tuples(st.sampled_from(b"HEPDRM?"), JSON_TEXTS | st.binary(max_size=8)), max_size=6))
def test_whatever_a_job_sends_gives_objects_and_then_an_error(packets):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs, pytest.raises(OpprofdError) as end:
        for kind, text in packets:
            theirs.send(bytes([kind]) + text)
        theirs.close()
        daemon = AgentLink(ours)
        for _ in range(len(packets) + 1):
            assert isinstance(daemon.receive(PATIENCE_S)[0], dict)
    assert end.value.cause.isprintable()
