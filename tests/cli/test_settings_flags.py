"""A remedy may name any setting's flag, so each command that profiles must take them all."""

import re

import pytest

from opprofd.common.settings import SETTINGS
from tests.support.cli import opprofd, opprofd_json, source


@pytest.mark.parametrize("command", ["attach", "run", "demo", "diagnose"])
def test_a_command_that_profiles_takes_every_setting(command):
    options = opprofd(command, "--help").stdout.partition("\nOptions:\n")[2]
    listed = re.findall(r"^  (?:-\w, )?(--[a-z-]+)", options, re.MULTILINE)
    assert {setting.flag for setting in SETTINGS.values()} <= set(listed) and len(listed) == len(set(listed))


def test_diagnose_follows_the_flags_that_it_recommends(start_job):
    job = start_job("numpy_loop.py")
    report = opprofd_json("diagnose", job.pid, "-d", 1, "--force-ptrace", "--rate", 20, code=None)
    job.finish()
    assert source(report, "native")["method"] == "ptrace"


def test_a_file_cannot_be_profiled_again():
    assert "PID" in opprofd("diagnose", "run.opprof", "--force-ptrace", code=2).stderr
