"""What the exports hold, and how they reach the disk."""

import csv
import gzip
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.analysis.exports import FORMATS, Export, export
from opprofd.analysis.exports.destination import open_destination
from opprofd.analysis.exports.weights import frame_title
from opprofd.analysis.views import VIEWS
from opprofd.analysis.window.stacks import Frame
from opprofd.common.errors import OpprofdError, UsageError
from opprofd.common.text import printable
from opprofd.protos.v1.common_pb2 import ROLE_WORKER
from tests.support.export_profiles import (
    HOSTILE_NAMES,
    LOAD,
    TOTAL_MS,
    add_stack,
    hostile_windows,
    profile_of,
    training_windows,
)
from tests.support.made_windows import blank, sampled, window_lists
from tests.support.stepping_windows import BATCH, stepping, worker

TRAINING = profile_of(training_windows())


def folded(profile, folder, **options):
    export(profile, folder / "out.folded", overwrite=True, **options)
    lines = (line.rpartition(" ") for line in (folder / "out.folded").read_text().splitlines())
    return {tuple(stack.split(";")): int(weight) for stack, _, weight in lines}


def csv_rows(profile, folder, **options):
    export(profile, folder / "out.csv", overwrite=True, **options)
    with open(folder / "out.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("weight", TOTAL_MS)
def test_folded_stacks_hold_one_measure(tmp_path, weight):
    assert sum(folded(TRAINING, tmp_path, weight=weight).values()) == TOTAL_MS[weight] * 1000


def test_operators_and_kernels_are_leaves_under_their_lines(tmp_path):
    line = (
        "train.py rank 0 pid 100",
        "<module> (/w/train.py:2)",
        "_call_impl (/env/site-packages/torch/nn/module.py:1500)",
        "forward (/w/train.py:22)",
    )
    assert folded(TRAINING, tmp_path, weight="gpu") == {
        (*line, "aten::mm", "gemm"): 80_000,
    }
    assert folded(TRAINING, tmp_path, weight="operator") == {
        (*line, "aten::mm"): 40_000,
        (*line, "(backward)", "aten::mm"): 60_000,
        (line[0], "aten::add"): 20_000,
        (line[0], "(cudaLaunchKernel)"): 10_000,
    }


def test_sampled_operators_and_waits_are_leaves_under_their_lines(tmp_path):
    profile = profile_of([stepping().window, worker(101)])
    forward = "forward (/w/train.py:7)"
    running = {
        (forward, "aten::mm"): 1_000_000,
        ("<module> (/w/train.py:16)", forward): 200_000,
        ("decode (/w/data.py:31)", "(in PIL)"): 2_000_000,
    }
    waiting = {(frame_title(BATCH[-1]), "(waiting for data)"): 800_000}
    for weight, expected in (("wall", running | waiting), ("cpu", running)):
        stacks = folded(profile, tmp_path, weight=weight)
        assert {stack[-2:]: us for stack, us in stacks.items()} == expected
        assert {stack[1] for stack in stacks} == {"MainThread"}
    export(profile, tmp_path / "out.speedscope.json")
    frames = json.loads((tmp_path / "out.speedscope.json").read_bytes())["shared"]["frames"]
    assert {"name": "aten::mm"} in frames and {"name": "(waiting for data)"} in frames


def test_workers_share_a_root(tmp_path):
    stacks = folded(TRAINING, tmp_path)
    assert stacks["train.py rank 0 workers", "MainThread", "load (/w/data.py:7)"] == 6_000_000


@given(st.lists(st.tuples(st.text(max_size=6), st.integers(1, 5000)), min_size=1))
def test_folding_loses_no_time_whatever_the_names(tmp_path, rows):
    draft = blank(1)
    for number, (name, ns) in enumerate(rows):
        add_stack(draft, [Frame(name, name + ".py", number)], ns / 1e6)
    stacks = folded(profile_of([draft.window]), tmp_path)
    assert abs(sum(stacks.values()) - sum(ns for _, ns in rows) / 1000) <= 0.5
    assert all(len(stack) == 3 for stack in stacks)


@given(window_lists(max_size=4), st.sampled_from(["html", "pprof", "speedscope", "folded", "csv"]))
def test_any_windows_give_a_file_or_a_cause(tmp_path, windows, format):
    path = tmp_path / "out"
    path.unlink(missing_ok=True)
    try:
        export(profile_of(windows), path, format)
    except OpprofdError as error:
        assert error.remedy
        assert not os.listdir(tmp_path)
    else:
        assert os.listdir(tmp_path) == ["out"]


def test_times_too_large_for_pprof_are_refused(tmp_path):
    workers = [blank(1, pid=pid, role=ROLE_WORKER) for pid in (1, 2, 3)]  # which share one sample
    for draft in workers:
        add_stack(draft, [LOAD], 2**62 / 1e6)
    with pytest.raises(OpprofdError, match="damaged"):
        export(profile_of([draft.window for draft in workers]), tmp_path / "out.pprof")
    assert not os.listdir(tmp_path)


def test_a_missing_measure_is_refused_and_never_replaced(tmp_path):
    for weight in ("cpu", "operator", "gpu"):
        with pytest.raises(OpprofdError, match="it has --weight wall"):
            export(profile_of([sampled(1)]), tmp_path / "out.pprof", weight=weight)
    assert not os.listdir(tmp_path)


def test_csv_is_the_operator_table_unless_a_view_is_named(tmp_path):
    rows = {row["operator"]: row for row in csv_rows(TRAINING, tmp_path)}
    assert (float(rows["aten::mm"]["sampled_self_ms"]), rows["aten::mm"]["calls"]) == (3000, "6")
    assert rows["(python)"]["calls"] == ""
    chosen = csv_rows(TRAINING, tmp_path, columns=["calls", "operator"], sort="calls", top=1)
    assert chosen == [{"calls": "50", "operator": "aten::add"}]
    with pytest.raises(UsageError, match="choose from operator, "):
        csv_rows(TRAINING, tmp_path, columns=["colour"])


@pytest.mark.parametrize(
    "view", sorted(VIEWS.keys() - {"communication", "memory", "overview", "steps", "workers"})
)
def test_hostile_names_are_inert_in_every_csv_view(tmp_path, view):
    rows = csv_rows(profile_of(hostile_windows()), tmp_path, view=view)
    cells = [cell for row in rows for cell in row.values()]
    assert any("前向传播" in cell for cell in cells)
    assert all(cell.isprintable() and not cell.lstrip().startswith(("=", "@", "+")) for cell in cells)


def test_hostile_names_stay_whole(tmp_path):
    profile = profile_of(hostile_windows())
    spelled = set(map(printable, HOSTILE_NAMES))
    assert {row["operator"].removeprefix("'") for row in csv_rows(profile, tmp_path)} == spelled
    stacks = folded(profile, tmp_path, weight="gpu")
    assert {stack[-1].replace(r"\x3b", ";") for stack in stacks} == spelled
    assert all(len(stack) == 4 and "".join(stack).isprintable() for stack in stacks)
    export(profile, tmp_path / "out.speedscope.json")
    frames = json.loads((tmp_path / "out.speedscope.json").read_bytes())["shared"]["frames"]
    assert {frame["name"] for frame in frames} == set(HOSTILE_NAMES)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("a.HTML", "html"),
        ("a.json", "chrome"),
        ("a.pt.trace.json.gz", "chrome"),
        ("a.speedscope.json", "speedscope"),
        ("speedscope.json", "speedscope"),
        ("a.pb.gz", "pprof"),
        ("a.kvp", "kvp"),
    ],
)
def test_the_suffix_names_the_format(tmp_path, name, format):
    assert Export(tmp_path / name).format == format


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.txt", {}, "cannot tell the format"),
        ("a", {"format": "svg"}, ", ".join(FORMATS)),
        ("a.csv", {"weight": "gpu"}, "does not apply to csv"),
        ("a.folded", {"weight": "heavy"}, "wall, cpu, operator, gpu"),
        ("a.csv", {"view": "colours"}, "launches"),
        ("a.kvp", {"view": "operators"}, "cannot be written as kvp"),
        ("nowhere/a.csv", {}, "there is no folder"),
        (".", {"format": "csv"}, "is a folder"),
    ],
)
def test_a_bad_request_is_refused_before_any_reading(tmp_path, name, options, cause):
    with pytest.raises(UsageError, match=cause):
        Export(tmp_path / name, **options)


def test_a_file_is_replaced_only_when_asked_and_only_by_a_whole_one(tmp_path):
    path = tmp_path / "out.folded.gz"
    path.write_text("mine")
    path.chmod(0o600)
    with pytest.raises(UsageError, match="--overwrite"):
        export(TRAINING, path)
    with pytest.raises(KeyboardInterrupt), open_destination(path, overwrite=True, compress=False) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (path.read_text(), os.listdir(tmp_path)) == ("mine", [path.name])
    export(TRAINING, path, overwrite=True)
    assert gzip.decompress(path.read_bytes()).startswith(b"train.py rank 0")
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(UsageError), open_destination(tmp_path / "out", overwrite=False, compress=False):
        (tmp_path / "out").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]
