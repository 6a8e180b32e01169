"""What py-spy writes, and line tables. Both are read from a running job, so any name or number may be torn."""

import os
import subprocess
import sysconfig
from pathlib import Path

from opprofd.analysis.classify.roles import role_hint_of
from opprofd.analysis.window import Draft
from opprofd.daemon.sources.cpython import Code
from opprofd.daemon.sources.python.formats import parse_dump, parse_record
from opprofd.daemon.sources.python.tally import StackTally
from opprofd.daemon.sources.python.thread_ids import ThreadIds
from tests.fuzz.mutating import mutate_bytes, mutate_json
from tests.fuzz.targets.base import Target
from tests.support.jobs import PATIENCE_S, Job

_PY_SPY = Path(sysconfig.get_path("scripts"), "py-spy")


def _py_spy(*arguments):
    job = Job("waiting_main.py", "join")
    try:
        command = [_PY_SPY, *arguments, "--full-filenames", "--pid", str(job.pid)]
        return subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE_S).stdout
    finally:
        job.kill()


def record_seeds(folder):
    options = "--format", "speedscope", "--threads", "--idle", "--rate", "10", "--duration", "1"
    _py_spy("record", *options, "--output", folder / "record")
    return [(folder / "record").read_bytes()]


def _threads(keys):
    return ThreadIds(os.getpid()).resolve(keys, [os.getpid()])


def read_record(data, _):
    recorded, tally, draft = parse_record(data), StackTally(), Draft()
    tally.add(recorded, _threads([thread.key for thread in recorded]), 1e6)
    for thread in tally.samples:
        tally.phases(thread)
    tally.write(draft.window.python.stacks, draft.stacks, None, {})


def read_dump(data, _):
    threads, draft = parse_dump(data), Draft()
    role_hint_of(thread.stack for thread in threads)
    ids = _threads([thread.key for thread in threads])
    for thread in threads:
        draft.window.python.stacks.add(tid=ids[thread.key].tid, stack=draft.stacks.index(thread.stack))


def line_table_seeds(_):
    return [function.__code__.co_linetable for function in (read_record, read_dump, subprocess.run)]


def read_line_table(data, _):
    for version in ((3, 9), (3, 10), (3, 11)):
        code = Code(0, 0, 400, "train.py", "step", 1, version, data)
        Draft().stacks.index(tuple(map(code.frame_at, range(0, 400, 20))))


TARGETS = {
    "line_table": Target(line_table_seeds, mutate_bytes, read_line_table),
    "py_spy_record": Target(record_seeds, mutate_json, read_record),
    "py_spy_dump": Target(lambda _: [_py_spy("dump", "--json")], mutate_json, read_dump),
}
