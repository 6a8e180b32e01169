"""Whatever a job or py-spy can put in front of the parsers."""

import contextlib
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.analysis.window.stacks import Frame
from opprofd.common.errors import OpprofdError
from opprofd.daemon.linux.cgroup import cgroup_folders, parse_mounts, read_cpu_limit
from opprofd.daemon.linux.procfs import parse_stat
from opprofd.daemon.sources.python.formats import ThreadKey, parse_dump, parse_record
from opprofd.daemon.targets.command_line import Program, parse_command
from opprofd.daemon.targets.labels import Ranks, ranks_from
from opprofd.daemon.targets.permissions import ProcessCredentials, explain_denial
from opprofd.daemon.targets.schedulers.kubernetes import pod_labels
from opprofd.daemon.targets.schedulers.slurm import job_of

FRAMES = [
    {"name": "thread (7): a): b", "file": ""},
    {"name": "thread (0x7F10)"},
    {"name": "f", "file": "x", "line": 3},
]
RECORD = json.dumps({"profiles": [{"samples": [[0, 2], [0], [0, 2], [1, 2]]}], "shared": {"frames": FRAMES}})
DUMP = json.dumps([{"thread_id": 1, "owns_gil": True, "frames": [{"name": "f", "filename": "x", "line": 3}]}])
STAT = "12 (%s) S 7 " + " ".join(map(str, range(5, 53)))
MOUNTS = (
    "1 0 0:1 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
    "2 0 0:2 /docker/a /cg/cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
    "3 0 0:3 / /cg/unified rw - cgroup2 cgroup2 rw\n"
)


@st.composite
def damaged(draw, text):
    start, cut = draw(st.integers(0, len(text))), draw(st.integers(0, 3) | st.just(len(text)))
    filler = draw(st.binary(max_size=4) | st.sampled_from([b"9", b"-", b"[]", b"null"]))
    return text.encode()[:start] + filler + text.encode()[start + cut :]


def test_threads_that_share_a_profile_are_told_apart():
    first, second = parse_record(RECORD.encode())
    assert first == (ThreadKey(7, 0, "a): b"), [(Frame("f", "x", 3),), ()], [0, 1, 0])
    assert second.key == ThreadKey(0, 0x7F10, "")


@given(damaged(RECORD), damaged(DUMP))
def test_damaged_output_of_py_spy_is_read_or_refused(record, dump):
    with contextlib.suppress(OpprofdError):
        assert all(max(thread.series) < len(thread.stacks) for thread in parse_record(record))
    with contextlib.suppress(OpprofdError):
        assert len(parse_dump(dump)) <= 1


@given(st.text(), damaged(STAT % "x"))
def test_stat_with_any_name_or_any_damage(name, broken):
    stat = parse_stat(STAT % name)
    assert (stat.name, stat.parent_pid, stat.start_ticks, stat.exit_signal) == (name, 7, 22, 38)
    stat = parse_stat(broken.decode(errors="replace"))
    assert stat is None or isinstance(stat.start_ticks, int)


@pytest.mark.parametrize(
    ("line", "name", "kind"),
    [
        ("/v/bin/python3.12 -u -W ignore -X dev /w/train.py -m x", "train.py", Program.SCRIPT),
        ("python -um pkg.train --key secret", "pkg.train", Program.SCRIPT),
        ("python -c secret", "python -c", Program.SCRIPT),
        ("python /w/pkg/__main__.py", "pkg", Program.SCRIPT),
        ("python - secret", "python", Program.SCRIPT),
        ("python /v/bin/torchrun train.py", "torchrun", Program.LAUNCHER),
        ("python -mpaddle.distributed.launch", "paddle.distributed.launch", Program.LAUNCHER),
        ("python /s/torch/_inductor/compile_worker/__main__.py", "compile_worker", Program.HELPER),
        ("python -m opprofd serve --private", "opprofd", Program.OPPROFD_DAEMON),
        ("ray::Trainer secret", "kernel-name", Program.SCRIPT),
    ],
)
def test_command_lines(line, name, kind):
    assert parse_command(line.split(), "kernel-name") == (name, kind)


@given(st.lists(st.text() | st.sampled_from(["-m", "-c", "-X", "-", "--", "--check-hash-based-pycs"])))
def test_any_command_line_has_a_name(words):
    assert parse_command(["python", *words], "python").name


def test_the_nearest_launcher_gives_the_rank():
    assert ranks_from({"SLURM_PROCID": "1", "RANK": "9", "LOCAL_RANK": "1"}) == Ranks(9, 1)
    assert ranks_from({"LOCAL_RANK": "-1", "PADDLE_TRAINER_ID": "2"}) == Ranks(2)


@given(
    st.dictionaries(st.sampled_from(["RANK", "LOCAL_RANK", "SLURM_JOB_ID", "HOSTNAME"]), st.text()), st.text()
)
def test_any_environment_and_cgroup_give_values_that_fit(environment, cgroups):
    assert all(number is None or 0 <= number < 2**31 for number in ranks_from(environment))
    labels = [*pod_labels(cgroups, environment).values(), job_of(os.getpid(), cgroups, environment) or ""]
    assert all(value.isascii() for value in labels)


def test_cgroup_folders_of_both_versions():
    def folders(controllers, path):
        return cgroup_folders(path, [mount for mount in parse_mounts(MOUNTS) if mount.holds(controllers)])

    assert folders("cpu,cpuacct", "/docker/a/b") == ["/cg/cpu/b", "/cg/cpu"]
    assert folders("", "/x") == ["/cg/unified/x", "/cg/unified"]
    assert folders("", "/../x") == []


@given(damaged("/docker/a/b"), damaged(MOUNTS))
def test_damaged_cgroup_lists_lead_nowhere_else(path, mounts):
    folders = cgroup_folders(path.decode(errors="replace"), [*parse_mounts(mounts.decode(errors="replace"))])
    assert not any("/../" in folder for folder in folders)


def test_the_tightest_quota_of_version_2_counts(tmp_path):
    for name, quota, throttled in (("own", "max", 1), ("pod", "150000", 7), ("node", "400000", 9)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cpu.max").write_text(f"{quota} 100000\n")
        (tmp_path / name / "cpu.stat").write_text(f"nr_throttled 3\nthrottled_usec {throttled}\n")
    assert read_cpu_limit([str(folder) for folder in tmp_path.iterdir()]) == (1.5, 7000)
    assert read_cpu_limit([str(tmp_path / "own")]) == (None, None)


def user(uid, capabilities=0):
    return ProcessCredentials(frozenset([uid]), frozenset([uid]), capabilities)


@pytest.mark.parametrize(
    ("ours", "theirs", "yama", "dumpable", "cause", "remedy"),
    [
        (user(1000), user(1001), 1, False, "another user", "sudo /"),
        (user(1000), user(1000), 1, True, "ptrace_scope is 1", "opprofd run"),
        (user(1000), user(1000), 2, True, "ptrace_scope is 2", "attach 41`"),
        (user(1000), user(1001), 3, False, "ptrace_scope is 3", "reboot"),
        (user(1000), user(1000), 0, False, "not dumpable", "attach 41`"),
        (user(0), user(0), 1, True, "lacks CAP_SYS_PTRACE", "--cap-add SYS_PTRACE"),
        (user(0, 1 << 19), user(0), 0, True, "security module", "unconfined"),
    ],
)
def test_each_denial_has_its_one_remedy(ours, theirs, yama, dumpable, cause, remedy):
    denial = explain_denial(41, ours, theirs, yama, dumpable, "attach")
    assert cause in denial.cause
    assert remedy in denial.remedy.replace("env ", "/")
