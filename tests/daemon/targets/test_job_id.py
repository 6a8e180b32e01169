"""Which processes count as one job."""

import os

import pytest

from opprofd.analysis.window.jobs import JobKey, by_job
from opprofd.client import Client, Collector
from opprofd.daemon.targets.job_id import Basis, job_id
from opprofd.daemon.targets.labels import user_name
from opprofd.protos.v1.common_pb2 import JobId, Process
from opprofd.protos.v1.service_pb2 import StreamWindowsRequest
from opprofd.protos.v1.window_pb2 import Window
from tests.support.cli import Served
from tests.support.jobs import wait_until

MEETING = {"MASTER_ADDR": "n01", "MASTER_PORT": "29500"}
ONE_TORCHRUN = {**MEETING, "TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "2"}


def identify(environment, rank=0, user="ada", parent_pid=1, name="train.py", **labels):
    process = Process(pid=os.getpid(), parent_pid=parent_pid, rank=rank, world_size=2, name=name)
    process.labels.update(labels, user=user)
    return job_id(process, environment)


def test_the_scheduler_comes_before_the_rendezvous():
    assert identify(MEETING, slurm_job="4711") == (Basis.SCHEDULER, "4711")
    assert identify(MEETING, namespace="vision", owner="resnet") == (Basis.SCHEDULER, "vision/resnet")


@pytest.mark.parametrize(
    "environment", [MEETING, {"PADDLE_MASTER": "n01:6170"}, {"PMIX_NAMESPACE": "prterun-n01-77@1"}]
)
def test_ranks_of_one_rendezvous_agree_whatever_they_run(environment):
    first = identify(environment)
    assert first[0] == Basis.RENDEZVOUS
    assert identify(environment, rank=1, parent_pid=os.getpid(), name="critic.py") == first
    assert identify(environment, user="bob") != first
    assert identify({name: value + "1" for name, value in environment.items()}) != first


def test_each_torchrun_that_has_all_its_ranks_is_a_job_also_after_it_restarts_them():
    assert identify(ONE_TORCHRUN) != identify(ONE_TORCHRUN, parent_pid=os.getpid())
    assert identify(ONE_TORCHRUN) == identify({**ONE_TORCHRUN, "MASTER_PORT": "41234"}, rank=1)


def test_an_exported_address_does_not_join_jobs_without_ranks():
    assert identify(MEETING, rank=None) == (Basis.PROCESS, "")


def test_a_launchers_first_windows_join_the_job_that_its_ranks_name():
    def window(attachment_id, job, start):
        process = Process(job=JobId(id=job, user="ada"))
        return Window(host="n1", attachment_id=attachment_id, start_unix_ns=start, process=process)

    early, late, other = window("a", "a", 1), window("a", "4711", 2), window("b", "b", 1)
    assert by_job([late, other, early]) == {JobKey("4711", "ada"): [late, early], JobKey("b", "ada"): [other]}


def test_a_daemon_lists_and_streams_by_job(start_job):
    local = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    environments = [{**local, "RANK": "0"}, {**local, "RANK": "1"}, {"SLURM_JOB_ID": "4711"}, {}]
    jobs = [start_job("numpy_loop.py", env=env) for env in environments]
    with Served() as daemon, Client(daemon.address) as client:
        first, second, scheduled, alone = attached = [client.attach(job.pid) for job in jobs]

        assert first.job == second.job
        assert scheduled.job.id == "4711"
        assert {attachment.job.user for attachment in attached} == {user_name(os.getuid())}
        wait_until(lambda: client.jobs(first.job.id)[0].ranks == [0, 1], "both ranks")
        listed = {job.job.id: set(job.running_attachment_ids) for job in client.jobs()}
        assert listed == {
            first.job.id: {first.id, second.id},
            "4711": {scheduled.id},
            alone.job.id: {alone.id},
        }

        request = StreamWindowsRequest(job="4711", since_unix_ns=0)
        stream = client._responses(client._stub.StreamWindows, request)
        messages = [next(stream), next(stream)]
        assert {w.process.pid for message in messages for w in message.windows} == {jobs[2].pid}


def test_a_process_that_is_attached_to_again_is_one_job_and_its_twin_another(start_job):
    job, twin = start_job("numpy_loop.py"), start_job("numpy_loop.py")
    with Served() as daemon, Client(daemon.address) as client:
        for _ in range(2):
            attachment = client.attach(job.pid)
            next(client.stream(attachment.id))
            client.detach(attachment.id)

        [listed] = client.jobs()
        report = Collector(client.history()).report()
        assert len(listed.attachment_ids) == 2
        assert [row.id for row in report.jobs] == [listed.job.id]
        assert report.verdict == report.jobs[0].verdict
        assert client.attach(twin.pid).job.id != listed.job.id
