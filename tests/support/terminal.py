"""A command in a real terminal of 80 by 24."""

import shlex
import subprocess
import tempfile

from tests.support.jobs import wait_until
from tests.support.needs import need_tool


class Terminal:
    """Use it in a `with`."""

    def __init__(self, *command):
        self._folder = tempfile.TemporaryDirectory(prefix="opprofd-")
        self._server = [need_tool("tmux"), "-u", "-f", "/dev/null", "-S", f"{self._folder.name}/socket"]
        self._tmux("new-session", "-d", "-x", "80", "-y", "24", "HISTFILE= bash --norc")
        self.press(shlex.join(map(str, command)), "Enter")

    def press(self, *keys):
        self._tmux("send-keys", *keys)

    def screen_with(self, *words):
        def shown():
            screen = self._tmux("capture-pane", "-p")
            assert "Traceback" not in screen, screen
            return all(word in screen for word in words) and screen

        return wait_until(shown, words)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._tmux("kill-server")
        self._folder.cleanup()

    def _tmux(self, *args):
        return subprocess.run([*self._server, *args], capture_output=True, text=True, check=True).stdout
