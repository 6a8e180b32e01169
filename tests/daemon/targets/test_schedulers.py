"""What tests/deploy cannot show with its real Slurm and API server."""

import queue
import socket
import subprocess
import threading

import pytest

from opprofd.common.errors import OpprofdError
from opprofd.daemon.targets.schedulers.answers import Answers
from opprofd.daemon.targets.schedulers.kubernetes import pod_labels
from opprofd.daemon.targets.schedulers.pod_owners import ApiServer
from opprofd.daemon.targets.schedulers.slurm import job_of
from tests.support.jobs import PATIENCE_S, wait_until
from tests.support.needs import need_root

UID = "0a1b2c3d-0000-1111-2222-333344445555"
IN_POD = f"0::/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-{'ab' * 32}.scope\n"
SLUID = "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0\n"
NO_PROCESS = 2**22 + 1
PARTS = {"SLURM_JOB_ID_HET_GROUP_0": "7", "SLURM_JOB_ID_HET_GROUP_1": "8"}


@pytest.fixture(autouse=True)
def outside_kubernetes(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.mark.parametrize(
    ("cgroups", "uid"),
    [
        (IN_POD, UID),
        (f"4:cpu:/kubepods/burstable/pod{UID}/x", UID),
        (f"0::/kubepods/pod{'c' * 32}/x", "c" * 32),
    ],
)
def test_the_kubelets_folder_is_believed_before_the_environment(tmp_path, cgroups, uid):
    for name in (f"team_train-0_{uid}", f"other_train-1_{'f' * 32}"):
        (tmp_path / name).mkdir()
    labels = pod_labels(cgroups, {"HOSTNAME": "forged"}, str(tmp_path))
    assert (labels["namespace"], labels["pod"]) == ("team", "train-0")


def test_without_that_folder_a_pod_never_has_its_nodes_name(tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "n7.example")
    names = {"train-0": "train-0", "n7": UID, socket.gethostname(): UID, "": UID}
    for hostname, pod in names.items():
        assert pod_labels(IN_POD, {"HOSTNAME": hostname}, str(tmp_path / "none")) == {"pod": pod}


@pytest.mark.parametrize(
    ("cgroups", "environment", "expected"),
    [
        ("0::/slurmstepd.scope/job_42/step_0", {"SLURM_JOB_ID": "1"}, "42"),
        ("6:freezer:/slurm_n1/uid_5/job_42/step_batch\n0::/", {}, "42"),
        (SLUID, {"SLURM_JOB_ID": "42"}, "42"),
        (SLUID, {}, "sEKNKTV3WPV500"),
        ("0::/slurmstepd.scope/job_8/step_0", {"SLURM_JOB_ID": "7", **PARTS}, "7"),
        pytest.param(
            "0::/slurmstepd.scope/job_9/step_0", {"SLURM_JOB_ID": "9", **PARTS}, "9", id="inherited"
        ),
        ("0::/user.slice", {}, ""),
    ],
)
def test_slurms_id_from_a_cgroup(cgroups, environment, expected):
    assert job_of(NO_PROCESS, cgroups, environment) == expected


@pytest.mark.privileged
@pytest.mark.parametrize(("uid", "expected"), [(0, "42"), (65534, "1")])
def test_under_a_sluid_only_roots_slurmstepd_gives_the_number(uid, expected):
    need_root()
    step = "printf slurmstepd >/proc/$$/comm; sh -c 'echo $$; read _'; :"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "user": uid, "cwd": "/"}
    with subprocess.Popen(["slurmstepd: [42.0]", "-c", step], executable="/bin/sh", **options) as parent:
        assert job_of(int(parent.stdout.readline()), SLUID, {"SLURM_JOB_ID": "1"}) == expected


def test_nobody_waits_for_an_answer_and_a_failure_is_asked_again(caplog):
    replies, asked = queue.SimpleQueue(), []

    def ask(question):
        asked.append((question, threading.get_ident()))
        if isinstance(reply := replies.get(timeout=PATIENCE_S), Exception):
            raise reply
        return reply

    answers = Answers(ask, retry_s=0)
    assert [answers.get("pod") for _ in range(3)] == [None] * 3
    for reply in (OpprofdError("it is down"), OpprofdError("it is down"), "llama"):
        replies.put(reply)
    assert wait_until(lambda: answers.get("pod"), "the answer") == answers.get("pod") == "llama"
    assert len(asked) == 3 and threading.get_ident() not in dict(asked).values()
    assert caplog.text.count("it is down") == 1


def test_a_pod_without_a_service_account_gets_the_cause(tmp_path):
    with pytest.raises(OpprofdError, match=r"API server does not say.*token"):
        ApiServer("127.0.0.1", "1", tmp_path).top_owner(("team", "train-0", UID))
