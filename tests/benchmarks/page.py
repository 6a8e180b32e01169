"""The page's size, the time that it takes to make and to open, and how soon it answers a new range.

    python -m tests.benchmarks.page [--hours 1] [--ranks 8] [--traced-every 150] [--live] [--folder DIR]

Stored windows of a transformer and of a loader's workers are replayed with noise, and with new lines among their
stacks. Each rank has a traced window of FSDP once in five minutes. --folder keeps the recordings for the next run.
The ranks are dealt out to two files, so that two cores write them.
"""

import argparse
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from opprofd.analysis.exports import export
from opprofd.analysis.exports.html.data import PageData
from opprofd.analysis.loading import load
from opprofd.analysis.recording import RecordingWriter
from opprofd.analysis.window.merge import merge_all
from opprofd.common.units import SECOND
from opprofd.protos.v1.common_pb2 import ROLE_TRAINER, ROLE_WORKER
from opprofd.protos.v1.window_pb2 import Window
from tests.benchmarks.measuring import verdict
from tests.diagnosis import stored
from tests.support.browser import Browser
from tests.support.made_windows import INTERVAL_NS, START_NS

MOST_MB, MOST_OPEN_MS, MOST_RANGE_MS = 10, 2000, 200
VARIANTS, WORKERS, WORKER_INTERVALS, RANGES = 61, 2, 4, 15
FILES = 2
NEW_RANGE = """
const [range, done] = arguments, began = performance.now();
store.set({ range });
requestAnimationFrame(() => setTimeout(() => done(performance.now() - began)));
"""


def variants(windows, rng):
    made = []
    for place in range(VARIANTS):
        window = Window.FromString(windows[place % len(windows)].SerializeToString())
        table = window.stack_table
        for stack in rng.sample([stack for stack in table.stacks if stack.frames], 2):
            inner = table.frames[stack.frames[-1]]
            stack.frames[-1] = len(table.frames)
            table.frames.add(function=inner.function, file=inner.file, line=inner.line + rng.randint(1, 30))
        for row in *window.python.stacks, *window.waits:
            row.wall_ns = round(row.wall_ns * rng.uniform(0.9, 1.1))
        for row in *window.native.lines, *window.native.operators:
            row.self_ns = round(row.self_ns * rng.uniform(0.9, 1.1))
        made.append(window)
    return made


def with_trace(window, traced, rng):
    both = merge_all([window, Window(stack_table=traced.stack_table, traced=traced.traced)])
    for call in both.traced.calls:
        call.cpu.total_ns = round(call.cpu.total_ns * rng.uniform(1, 1.1))
        call.self_ns = round(call.self_ns * rng.uniform(0.9, 1))
    both.ClearField("spans")
    both.process.CopyFrom(window.process)
    both.host, both.attachment_id = window.host, window.attachment_id
    return both


def replay(hours, ranks, traced_every, path, first_rank):
    rng = random.Random(0)

    def steady(name, role):
        return [window for window in stored.read(name) if window.process.role == role][1:-1]

    trainers = variants(steady("tiny_transformer", ROLE_TRAINER), rng)
    workers = variants(steady("tensors_in_workers", ROLE_WORKER), rng)
    traced = max(stored.read("fsdp"), key=lambda window: len(window.traced.calls))

    def placed(window, sequence, rank, worker=0):
        window = Window.FromString(window.SerializeToString())
        intervals = WORKER_INTERVALS if worker else 1
        window.host, window.attachment_id, window.sequence = f"n{rank // 8}", f"a{rank // 8}", sequence
        window.start_unix_ns = START_NS + (sequence - intervals) * INTERVAL_NS
        window.duration_ns, window.last = intervals * INTERVAL_NS, False
        window.process.rank, window.process.world_size = rank, ranks
        window.process.pid, window.process.start_ticks = 1000 + 10 * rank + worker, 7
        return window

    rng.seed(first_rank)
    with RecordingWriter(path) as writer:
        for sequence in range(1, round(hours * 3600 * SECOND / INTERVAL_NS) + 1):
            for rank in range(first_rank, ranks, FILES):
                window = rng.choice(trainers)
                window = (
                    with_trace(window, traced, rng)
                    if sequence % traced_every == traced_every // 2
                    else window
                )
                due = range(1, WORKERS + 1) if sequence % WORKER_INTERVALS == 0 else ()
                helpers = [placed(rng.choice(workers), sequence, rank, worker) for worker in due]
                writer.add([placed(window, sequence, rank), *helpers])


def cpu_s(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def in_browser(page, start_ms, end_ms):
    """The milliseconds that it took to open, and to draw each new range."""
    browser, rng = Browser(), random.Random(0)
    try:
        browser.open(page.as_uri())
        opened = browser.driver.execute_script("return performance.now()")
        ranges = (sorted(rng.uniform(start_ms, end_ms) for _ in "ab") for _ in range(RANGES))
        answers = [browser.driver.execute_async_script(NEW_RANGE, one) for one in ranges]
        assert not (errors := browser.errors()), errors
        return opened, answers
    finally:
        browser.driver.quit()


def measure(folder, hours, ranks, traced_every):
    name = f"{hours:g}h-{ranks}-{traced_every}"
    recordings, page = (
        [folder / f"{name}-{n}.opprof" for n in range(min(FILES, ranks))],
        folder / f"{name}.html",
    )
    if not recordings[0].exists():
        with ProcessPoolExecutor(FILES) as writers:
            list(writers.map(partial(replay, hours, ranks, traced_every), recordings, range(FILES)))
    profile = load(recordings)
    report_s = cpu_s(lambda: profile.reports)
    page_s = cpu_s(lambda: export(profile, page, overwrite=True))
    print(
        f"{hours:g} h of {ranks} ranks: the report takes {report_s:.1f} s of CPU, and the page {page_s:.1f} s more"
    )
    start_ms = START_NS / 1e6
    opened, answers = in_browser(page, start_ms, start_ms + hours * 3_600_000)
    size_mb = page.stat().st_size / 1e6
    verdict(f"the page has {size_mb:.1f} MB", size_mb < MOST_MB)
    verdict(f"it opens in {opened:.0f} ms", opened < MOST_OPEN_MS)
    figure = (
        f"a new range is drawn in {statistics.median(answers):.0f} ms, and at worst {max(answers):.0f} ms"
    )
    verdict(figure, max(answers) < MOST_RANGE_MS)
    return recordings


def measure_update(recordings, hours):
    live, until_ns = PageData(), START_NS + round(hours * 3600 * SECOND) - INTERVAL_NS
    live.of(load(recordings, until=until_ns))
    profile = load(recordings)
    report_s = cpu_s(lambda: profile.reports)
    print(
        f"one more interval takes {cpu_s(lambda: live.of(profile)):.1f} s of CPU, beside the report's {report_s:.1f} s"
    )


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.page", description=__doc__)
    parser.add_argument("--hours", type=float, default=1)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--traced-every", type=int, default=150, metavar="INTERVALS")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--live", action="store_true", help="also times an update of a live page")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        recordings = measure(
            (flags.folder or Path(folder)).resolve(), flags.hours, flags.ranks, flags.traced_every
        )
        if flags.live:
            measure_update(recordings, flags.hours)


if __name__ == "__main__":
    main()
