import pytest

from tests.support.cli import OPPROFD
from tests.support.terminal import Terminal


@pytest.mark.external
def test_the_screen_fits_80_by_24_turns_its_pages_and_ends_in_the_summary(start_job):
    job = start_job("torch_mlp.py", 1)
    with Terminal(*OPPROFD, "attach", job.pid) as terminal:
        lines = terminal.screen_with(
            "aten::mm", "ms/step", "torch_mlp.py:", "backward", "q quit"
        ).splitlines()
        assert lines[0].startswith(f"opprofd  pid {job.pid}") and "lost" in lines[0]
        assert len(lines) == 24 and lines[-1].startswith("q quit")
        for key, words in {
            "l": "YOUR CODE",
            "s": "STACKS",
            "r": "worker  ",
            "?": "KEYS",
            "o": "OPERATOR",
        }.items():
            terminal.press(key)
            terminal.screen_with(words)
        terminal.press("C-z")
        terminal.screen_with("Stopped")
        terminal.press("bg; sleep 1; echo back$((1))", "Enter")
        assert "q quit" not in terminal.screen_with("back1")
        terminal.press("fg; echo code $?", "Enter")
        terminal.screen_with("q quit")
        terminal.press("q")
        terminal.screen_with("saved ", "code 0")
    job.finish()
