import subprocess

import pytest

from tests.support.cli import OPPROFD
from tests.support.jobs import wait_until
from tests.support.needs import need_tool


@pytest.mark.external
def test_the_screen_fits_80_by_24_turns_its_pages_and_ends_in_the_summary(start_job, tmp_path_factory):
    server = [
        need_tool("tmux"),
        "-u",
        "-f",
        "/dev/null",
        "-S",
        str(tmp_path_factory.mktemp("tmux") / "socket"),
    ]
    job = start_job("torch_mlp.py", 1)

    def tmux(*args):
        return subprocess.run([*server, *args], capture_output=True, text=True, check=True).stdout

    def screen_with(*words):
        def shown():
            screen = tmux("capture-pane", "-p")
            return all(word in screen for word in words) and screen

        return wait_until(shown, words)

    tmux("new-session", "-d", "-x", "80", "-y", "24", "HISTFILE= bash --norc")
    tmux("send-keys", f"{' '.join(OPPROFD)} attach {job.pid}", "Enter")
    try:
        lines = screen_with("aten::mm", "ms/step", "torch_mlp.py:", "backward", "q quit").splitlines()
        assert lines[0].startswith(f"opprofd  pid {job.pid}") and "lost" in lines[0]
        assert len(lines) == 24 and lines[-1].startswith("q quit")
        for key, words in {
            "l": "YOUR CODE",
            "s": "STACKS",
            "r": "worker  ",
            "?": "KEYS",
            "o": "OPERATOR",
        }.items():
            tmux("send-keys", key)
            screen_with(words)
        tmux("send-keys", "C-z")
        screen_with("Stopped")
        tmux("send-keys", "bg; sleep 1; echo back$((1))", "Enter")
        assert "q quit" not in screen_with("back1")
        tmux("send-keys", "fg; echo code $?", "Enter")
        screen_with("q quit")
        tmux("send-keys", "q")
        screen_with("saved ", "code 0")
    finally:
        tmux("kill-server")
    job.finish()
