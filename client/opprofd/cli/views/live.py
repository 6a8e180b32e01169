"""The live screen: pages that fit the terminal, and the keys that turn them."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Iterator

from rich.console import Console, Group
from rich.text import Text

from opprofd.analysis.report import Report
from opprofd.cli.views import rankings, sections
from opprofd.cli.views.layout import line, wrapped

_KEYS = "q quit  o operators  s stacks  r ranks  f findings  ? help"
_PAGES = "osrf?"
_HELP = """\
KEYS   o operators   s stacks   r processes   f findings   q or Ctrl-C quit
       The same key again, or Esc, comes back. Quitting leaves the job running.

cost      the share of the job's time lost to tracing and to ptrace stops
lost      samples and windows that were dropped
sampled   CPU time, from native stack snapshots; on a GPU job it is host time
self      without the operators called inside; total is with them
traced    exact, from the framework's profiler, in the traced windows only
(name)    time outside operators
wall      the training threads' time, waiting included, by your innermost line

All figures are since the start."""


def page(report: Report, key: str, width: int, height: int) -> list[Text]:
    """Everything but the footer, in at most `height` lines where it can be done."""
    top: list[Text] = [sections.header(report, width), *sections.verdict(report), Text()]
    room = height - len(top) - 1
    if key == "?":
        return [*top, Text(_HELP)]
    if key == "o":
        return [*top, *rankings.operators(report, width, room)]
    if key == "s":
        return [*top, *rankings.stacks(report, room)]
    if key == "r":
        return [*top, *rankings.ranks(report, width, room, with_workers=True)]
    if key == "f":
        gaps = map(wrapped, sections.gaps(report, with_remedies=True))
        return [
            top[0],
            *map(wrapped, sections.verdict(report)),
            *sections.findings(report, width),
            Text(),
            *gaps,
        ]
    return top + _overview(report, width, room + 1)


def _overview(report: Report, width: int, room: int) -> list[Text]:
    if not report.processes:
        return [line("waiting for the first samples...")]
    figures = [
        *sections.phases(report, width),
        *sections.gauges(report, max(room // 8, 2)),
        *sections.timer(report),
    ]
    parts: list[Text] = [*figures, Text()] if figures else []
    room -= len(parts)
    trainers = sum(process.role == "trainer" for process in report.processes)
    if trainers > 1:
        rows = min(trainers, max(room // 4, 2))
        parts += [*rankings.ranks(report, width, rows, with_workers=False), Text()]
        room -= rows + 2
    line_rows = min(len(report.lines), max(room // 3 - 1, 2))
    if report.operators:
        rows = min(len(report.operators), room - 1 - (line_rows + 2) * bool(line_rows))
        parts += [*rankings.operators(report, width, rows), Text()]
        room -= rows + 2
    return parts + rankings.user_lines(report, width, room - 1) * bool(report.lines)


class LiveScreen:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._page = ""
        self._report: Report | None = None
        self._warning = ""
        self._size = console.size
        self._terminal = contextlib.ExitStack()
        self._has_keys = False
        self._shown = False
        self._must_suspend = False

    def __enter__(self) -> "LiveScreen":
        self._take_terminal()
        return self

    def __exit__(self, *_: object) -> None:
        self._leave_terminal()

    def show(self, report: Report, warning: str) -> None:
        self._report, self._warning = report, warning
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
            self._page = key if key in _PAGES and key != self._page else ""
        if keys or self._console.size != self._size:
            self._draw()
        return "q" not in keys

    def _draw(self) -> None:
        self._size = width, height = self._console.size
        if self._report is None or not self._shown:
            return
        notes = [line((self._warning, "bold red"))] * bool(self._warning)
        notes += sections.gaps(self._report, with_remedies=False)[: max(height // 12, 1)]
        traced = any(source.name == "trace" for source in self._report.sources)
        footer = [*notes, line((_KEYS + "  --trace adds shapes" * (not traced), "dim"))]
        room = max(height - len(footer), 1)
        body = Group(*page(self._report, self._page, width, room - 1))
        lines = self._console.render_lines(body, self._console.options.update(height=None))[:room]
        screen = Group(
            *(Text.assemble(*((s.text, s.style or "") for s in segments)) for segments in lines),
            *[Text()] * (room - len(lines)),
            *footer,
        )
        with contextlib.suppress(OSError):  # a terminal that has hung up must not cost the recording its end
            self._console.update_screen(screen)

    def _take_terminal(self) -> None:
        self._shown = True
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
