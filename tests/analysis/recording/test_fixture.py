"""A real recording in format 1, which every later version must open. Never write it anew.

It is tests/jobs/torch_mlp.py under --trace, with neutral paths and host name. The figures are those of the live
summary when it was taken.
"""

from pathlib import Path

from opprofd.analysis.loading import load
from opprofd.analysis.recording import Recording
from opprofd.analysis.recording.schema import Block
from opprofd.analysis.views import VIEWS
from opprofd.analysis.window.merge import merge_all
from opprofd.analysis.window.stacks import Frame
from tests.support.cli import opprofd
from tests.support.made_windows import spelled_out

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format1.opprof"


def test_it_gives_the_figures_that_it_gave():
    report = load([FIXTURE]).report
    assert (report.start, report.duration_ms) == ("2026-12-25T07:05:28.579Z", 20905.597289)
    assert (report.steps.count, report.steps.traced, report.steps.mean_ms) == (144, 2, 123.2981354375)
    mm = report.operators[0]
    assert (mm.name, mm.sampled.samples, mm.sampled.self_ms) == ("aten::mm", 83, 814.1138)
    assert (mm.traced.calls, mm.traced.self_ms, mm.traced.max_ms) == (6, 111.989391, 62.243455)
    assert (report.phases[0].name, report.phases[0].wall_ms) == ("backward", 8606.514878)
    assert report.lines[0].frame == Frame("main", "/srv/job/torch_mlp.py", 32)
    assert report.calls[0].user_frame == Frame("forward", "/srv/job/torch_mlp.py", 18)
    assert (report.allocations[0].operator, report.allocations[0].allocated_bytes) == ("aten::mm", 6_373_376)


def test_its_windows_roll_up_and_events_can_be_read():
    profile = load([FIXTURE])
    windows = [window for _, window in profile.windows()]
    rolled_up = Recording(FIXTURE).window(Block(stream=1, level=1, position=0))
    assert len(windows) == 11 and spelled_out(rolled_up) == spelled_out(merge_all(windows[:8]))
    [(_, _, events)] = profile.captures()
    assert len(events) == 3475 and sum(event.name == "aten::mm" for event in events) == 6


def test_every_view_shows_it():
    shown = opprofd("report", FIXTURE, "--view", ",".join(VIEWS)).stdout
    assert "[1024,256]x[256,512]" in shown and "Operator[aten::mm]: totalExec: 111.993 ms" in shown
