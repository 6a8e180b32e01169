"""One run of the helper process in `standalone`, from the daemon's side."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from opprofd.daemon.linux import procfs
from opprofd.daemon.sources.native.ptrace.standalone.protocol import ORDER, NoteRing, new_ring_file

_COMMAND = ("-E", "-S", "-m", "standalone.helper")


def is_helper(pid: int) -> bool:
    return "\0".join(_COMMAND) in "\0".join(procfs.command_line(pid))


class PtraceHelper:
    def __init__(self) -> None:
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            always.enter_context(theirs)
            on_failure.enter_context(self._socket)
            self._socket.setblocking(False)
            always.callback(os.close, ring_file := new_ring_file())
            self.notes = NoteRing(ring_file)
            on_failure.callback(self.notes.close)
            self._process = subprocess.Popen(
                [sys.executable, *_COMMAND, str(ring_file)],
                cwd=Path(__file__).parent,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[ring_file],
                start_new_session=True,  # out of copy_size of the terminal's Ctrl-Z
            )
            on_failure.pop_all()
        self.fd = self._socket.fileno()
        """Readable when the notes are piling up, or the helper has ended."""

    def order(self, key: int, pid: int, period_ns: int) -> None:
        """Raises OSError if the helper has ended or stalled."""
        self._socket.send(ORDER.pack(key, pid, period_ns))

    def has_ended(self) -> bool:
        try:
            while self._socket.recv(1):
                pass
        except BlockingIOError:
            return False
        except ConnectionError:
            pass
        return True

    def dismiss(self) -> None:
        """It leaves by itself between two snapshots; a kill could cut one short and cost the job an EINTR."""
        self._socket.close()
        self.notes.close()
        threading.Thread(target=self._process.wait, name="native-reaper", daemon=True).start()
