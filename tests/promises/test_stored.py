"""What the release stored opens whole, and gives the figures that it gave. Never write these files anew.

`stored/state` is the folder of the release's `serve --allow-trace`, with a simulated GPU. It traced two ranks of
train.py, which hung for a while. It was stopped, started again and killed, so the last file still has its log.
`stored/hung.opprof` is its `diagnose` of a deadlock.
`stored/kernels.json` is a trace in the format of PyTorch, written by hand.
"""

import base64
import hashlib
import json
import shutil
from pathlib import Path

import pytest

from opprofd.analysis.loading import load
from opprofd.analysis.traces import EventList
from opprofd.client import Client
from opprofd.protos.v1.service_pb2 import Attachment

HERE = Path(__file__).parent
FORMAT1 = HERE.parent / "fixtures" / "format1.opprof"
STORED = HERE / "stored"
PROSE = {"headline", "message", "evidence", "advice", "reason", "remedy", "notes"}
KEEP_OLD = ("--history-age", "3650d")  # the most that it takes


@pytest.fixture(autouse=True)
def copies(tmp_path):
    """Opening a database that has a log may write beside it."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copy(FORMAT1, tmp_path)
    (tmp_path / "state").chmod(0o700)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def figures(value):
    if isinstance(value, dict):
        return {key: None if key in PROSE else figures(item) for key, item in value.items()}
    return list(map(figures, value)) if isinstance(value, list) else value


def contents(windows):
    return [
        f"{window.process.pid} {window.sequence} {digest(window.SerializeToString(deterministic=True))}"
        for window in windows
    ]


def events_of(events):
    spelled = [(event.name, event.start_unix_ns, event.duration_ns, event.shapes) for event in events]
    return f"{len(spelled)} {digest(json.dumps(sorted(spelled)).encode())}"


def test_the_files_are_as_the_release_left_them(holds):
    files = [FORMAT1, *(path for path in STORED.rglob("*") if path.is_file())]
    holds("files", {path.name: digest(path.read_bytes()) for path in files})


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("report_format1", "report format1.opprof"),
        ("report_format1_range", "report format1.opprof --since 5 --until 15 --top 3"),
        ("report_state", "report state --view hangs"),
        ("report_state_rank", "report state --rank 1 --until 13s --per-thread --top 3"),
        ("report_hung", "report hung.opprof"),
        ("report_kernels", "report kernels.json"),
        ("diff", "diff state format1.opprof --until-a 13s --fail-above 10% --top 3"),
    ],
)
def test_figures(cli, holds, name, command):
    holds(name, figures(json.loads(cli(*command.split(), "--json", code=None).stdout)))


def test_every_window_and_event_is_read(holds, tmp_path):
    found = {}
    for name in ("format1.opprof", "state"):
        profile = load([tmp_path / name])
        found[name] = {
            "windows": contents(window for _, window in profile.windows()),
            "captures": [events_of(events) for _, _, events in profile.captures()],
        }
    holds("contents", found)


def test_a_daemon_serves_the_whole_history(holds, serve, tmp_path):
    with Client(serve("--state-dir", "state", *KEEP_OLD).address) as client:
        windows = list(client.history())
        captures = [capture.id for window in windows for capture in window.traced.capture_series]
        events = [events_of(EventList.decode(client.events(capture))) for capture in captures]
    holds("history", {"windows": contents(windows), "captures": events})
    assert (tmp_path / "state/audit.log").read_text().startswith((STORED / "state/audit.log").read_text())


def test_a_daemon_resumes_the_saved_attachment(job, serve, tmp_path):
    """Its processes are long gone, so the list is given this boot and a job that runs."""
    pid, path = job(env={"RANK": "0"}), tmp_path / "state" / "attachments.json"
    saved = json.loads(path.read_text())
    (entry,) = saved["attachments"]
    attachment = Attachment.FromString(base64.b64decode(entry["attachment"]))
    attachment.pids[:] = [pid]
    entry["attachment"] = base64.b64encode(attachment.SerializeToString()).decode()
    entry["start_ticks"] = [int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])]
    saved["boot_id"] = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    path.write_text(json.dumps(saved))
    with Client(serve("--state-dir", "state", "--allow-trace", *KEEP_OLD).address) as client:
        (resumed,) = client.attachments()
    assert (resumed.id, resumed.pids, resumed.settings) == (attachment.id, [pid], attachment.settings)
