"""The live screen: it holds the terminal, draws a page, and reads the keys that turn it."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from opprofd.analysis.report import Report
from opprofd.analysis.window.jobs import JobKey
from opprofd.cli.live import pages
from opprofd.cli.views.console import job_heading
from opprofd.cli.views.jobs import NUMBER_KEYS

_Line = list[Segment]


class LiveScreen:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._page = ""
        self.job: JobKey | None = None
        """The one that the user has opened, of several."""
        self._jobs: dict[JobKey, bool] = {}
        self._report: Report | None = None
        self._warning = ""
        self._size = console.size
        self._terminal = contextlib.ExitStack()
        self._has_keys = False
        self._shown = False
        self._must_suspend = False
        self._drawn: list[_Line] = []
        self._rendered: dict[object, list[_Line]] = {}
        """The lines of the texts that are on the screen. Most stay from one drawing to the next."""

    def __enter__(self) -> "LiveScreen":
        self._take_terminal()
        return self

    def __exit__(self, *_: object) -> None:
        self._leave_terminal()

    @property
    def needs_stacks(self) -> bool:
        return self._page in pages.STACK_PAGES

    def show(self, report: Report, warning: str, jobs: dict[JobKey, bool]) -> None:
        """`report` is of `job`, if one is open. `jobs` says of each whether it is running."""
        self._report, self._warning, self._jobs = report, warning, jobs
        if self.job is not None and self.job not in jobs:  # it has learned its true id
            self.job = self._report = None
        self._draw()

    def poll(self) -> bool:
        """Reads keys and follows the terminal's size. False if the user wants to quit."""
        if self._must_suspend:
            self._suspend()
        if not self._shown and in_foreground():
            self._take_terminal()
            self._draw()
        keys = ""
        if self._has_keys and select.select([0], [], [], 0)[0]:
            with contextlib.suppress(OSError):  # it has hung up
                keys = os.read(0, 64).decode(errors="ignore")
        for key in keys if not keys.startswith("\x1b[") else "":
            self._press(key)
        if keys:
            self._drawn = []
        if keys or self._console.size != self._size:
            self._draw()
        return "q" not in keys

    def _press(self, key: str) -> None:
        jobs: list[JobKey | None] = [None, *self._jobs] if len(self._jobs) > 1 else [None]
        job = self.job
        if key == "j":
            job = jobs[(jobs.index(job) + 1) % len(jobs)] if job in jobs else None
        elif key in f"0{NUMBER_KEYS}":
            job = jobs[int(key)] if int(key) < len(jobs) else job
        elif key == "\x1b" and not self._page:
            job = None
        else:
            self._page = key if key in pages.PAGE_KEYS and key != self._page else ""
            if job is None and self._page not in ("", "?"):  # no table adds up different jobs
                job = jobs[len(jobs) > 1]
        if job != self.job:
            self.job, self._report = job, None
            self._page = "" if job is None else self._page

    def _body(self, report: Report, width: int, height: int) -> list[Text]:
        if job := self.job:
            heading = job_heading(job.id or "(unnamed)", job.user)
            heading.append("" if self._jobs.get(job) else "  ended", "dim")
            return [heading, *pages.page(report, self._page, width, height - 1)]
        if len(self._jobs) > 1 and self._page != "?":
            return pages.jobs_page(report, self._jobs, width, height)
        return pages.page(report, self._page, width, height)

    def _draw(self) -> None:
        if (size := self._console.size) != self._size:
            self._size, self._drawn, self._rendered = size, [], {}
        if self._report is None or not self._shown:
            return
        width, height = size
        earlier, self._rendered = self._rendered, {}
        keys = (
            pages.KEYS_OF_ONE_JOB if self.job else pages.KEYS_OF_JOBS if len(self._jobs) > 1 else pages.KEYS
        )
        bottom = self._render(pages.footer(self._report, self._warning, height, keys), earlier)
        room = max(height - len(bottom), 1)
        top = self._render(self._body(self._report, width, room - 1), earlier)[:room]
        lines = [*top, *[[Segment(" " * width)]] * (room - len(top)), *bottom][:height]
        # All are written, since a job that shares the terminal may have written over some.
        if lines != self._drawn:
            self._drawn = lines
            with contextlib.suppress(
                OSError
            ):  # a terminal that has hung up must not cost the recording its end
                self._console.update_screen_lines(lines)

    def _render(self, texts: list[Text], earlier: dict[object, list[_Line]]) -> list[_Line]:
        options, lines = self._console.options.update(height=None), []
        for text in texts:
            key = text.plain, tuple(text.spans), text.no_wrap
            self._rendered[key] = earlier.get(key) or self._console.render_lines(text, options)
            lines += self._rendered[key]
        return lines

    def _take_terminal(self) -> None:
        self._shown, self._drawn = True, []
        self._console.set_alt_screen(True)
        self._console.show_cursor(False)
        self._terminal.callback(self._console.set_alt_screen, False)
        self._terminal.callback(self._console.show_cursor, True)
        if sys.platform == "win32":
            return
        earlier = signal.signal(signal.SIGTSTP, self._note_suspension)
        self._terminal.callback(signal.signal, signal.SIGTSTP, earlier)
        self._has_keys = os.isatty(0)
        if self._has_keys:
            self._terminal.enter_context(_single_keys())

    def _leave_terminal(self) -> None:
        self._shown = self._has_keys = False
        with contextlib.suppress(OSError):  # it may have hung up
            self._terminal.close()

    def _note_suspension(self, *_: object) -> None:
        self._must_suspend = True  # not at once: the signal may come in the middle of a drawing

    def _suspend(self) -> None:
        """After `bg` the terminal stays the shell's, until `fg`."""
        self._must_suspend = False
        self._leave_terminal()
        os.kill(os.getpid(), signal.SIGTSTP)


def in_foreground() -> bool:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError, AttributeError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return True


@contextlib.contextmanager
def _single_keys() -> Iterator[None]:
    import termios
    import tty

    modes = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, modes)
