"""The daemon's one reader of /proc."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import opprofd.daemon
from opprofd.daemon.access.policy import belongs_to
from opprofd.daemon.linux import procfs

STAND_ALONE = {"injector", "standalone"}


def test_no_other_module_spells_a_path_in_proc():
    spelling = {
        file.name
        for file in Path(opprofd.daemon.__file__).parent.rglob("*.py")
        if file.parent.name not in STAND_ALONE
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and str(node.value).startswith("/proc") and " " not in node.value
    }
    assert spelling == {"procfs.py"}


def test_a_process_cannot_claim_another_user_by_its_name():
    other = 8 if os.getuid() == 9 else 9
    name = f"Uid:\t{other}\t{other}\t{other}"
    program = f"print({name!r}, end='', file=open('/proc/self/comm', 'w'), flush=True); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", program], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        assert procfs.thread_name(child.pid, child.pid) == name
        assert not belongs_to(child.pid, frozenset([other]))
        assert belongs_to(child.pid, frozenset([os.getuid()]))
        child.communicate(b"\n")


def test_a_process_that_has_gone_gives_empty_results():
    with subprocess.Popen(["true"]) as child:
        pass
    pid = child.pid
    assert procfs.read_stat(pid) is None and procfs.read_status(pid).number("Tgid") is None
    readers = (procfs.command_line, procfs.environment, procfs.executable, procfs.cgroups, procfs.thread_ids)
    assert not any(read(pid) for read in readers)
    assert not belongs_to(pid, frozenset([os.getuid()]))
