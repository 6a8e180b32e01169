"""The process that takes snapshots by ptrace, for all of a daemon's targets.

Its stdin is the daemon's socket, and its argument the descriptor of the ring for notes.

It is apart from the daemon so that nothing the daemon does or suffers can keep a thread stopped. It stops
only running threads, one at a time, never waits for the daemon, and is killed if it hangs.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time
from functools import cache

from . import ptrace
from .pacing import SampledProcess, SampledThread
from .protocol import ORDER, Note, NoteRing
from .threads import has_schedstat

_MS = 1_000_000
_WATCHDOG_NS = 500 * _MS
_LONGEST_SLEEP_NS = 50 * _MS
_STOP_WAIT_NS = 20 * _MS  # a thread that takes longer is let go whenever it does stop
_COST_NOTE_NS = 500 * _MS


@cache
def _own_schedstat() -> int | None:
    return os.open("/proc/self/schedstat", os.O_RDONLY) if has_schedstat() else None


def _awake_ns() -> int:
    """A clock for pauses, which stands while we sleep: a stop wakes us, so until then the thread is not held."""
    fd = _own_schedstat()
    if fd is None:
        return time.monotonic_ns()
    run_queue_ns = int(os.pread(fd, 128, 0).split()[1])
    return time.thread_time_ns() + run_queue_ns


class Helper:
    def __init__(self, daemon: socket.socket, notes: NoteRing) -> None:
        self._daemon = daemon
        self._notes = notes
        self._poll = select.poll()
        self._poll.register(daemon, select.POLLIN)
        self._watchdog = ptrace.Watchdog(_WATCHDOG_NS)
        self._processes: dict[int, SampledProcess] = {}
        self._stopping: dict[int, tuple[SampledThread, int]] = {}
        self._charged_ns = 0

    def run(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._sample_until_dismissed()
        deadline_ns = time.monotonic_ns() + _WATCHDOG_NS // 2
        while self._stopping and (left_ns := deadline_ns - time.monotonic_ns()) > 0:
            self._wait(left_ns)

    def _sample_until_dismissed(self) -> None:
        while self._take_orders():
            self._watchdog.feed()
            now_ns, process = time.monotonic_ns(), self._next()
            if process is not None and process.due_ns <= now_ns:
                self._sample_process(process, now_ns)
                process = self._next()
            sleep_ns = process.due_ns - time.monotonic_ns() if process else _STOP_WAIT_NS
            self._wait(min(max(sleep_ns, 0), _LONGEST_SLEEP_NS))

    def _next(self) -> SampledProcess | None:
        return min(self._processes.values(), key=lambda process: process.due_ns, default=None)

    def _take_orders(self) -> bool:
        """False once the daemon has gone."""
        while self._poll.poll(0):
            packet = self._daemon.recv(ORDER.size)
            if not packet:
                return False
            key, pid, period_ns = ORDER.unpack(packet)
            if key in self._processes and period_ns:
                self._processes[key].period_ns = period_ns
                self._processes[key].due_ns = 0
            elif key in self._processes:
                self._processes.pop(key).threads.close()
            elif period_ns:
                with contextlib.suppress(OSError):  # it has ended already
                    self._processes[key] = SampledProcess(key, pid, period_ns)
        return True

    def _sample_process(self, process: SampledProcess, now_ns: int) -> None:
        self._release_stopped()
        for tid, (thread, _) in self._stopping.items():  # exec cancels the request, in zap_other_threads
            if thread.process is process:
                ptrace.interrupt(tid, process.threads.pid)
        if now_ns > process.noted_ns + _COST_NOTE_NS:
            self._send(process, Note(process.key))
        for tid, thread in process.due_threads(now_ns):
            if self._notes.room() <= len(self._stopping):  # the daemon is held up
                thread.forgive()
            elif tid not in self._stopping:
                self._sample(tid, thread)
            self._release_stopped()

    def _sample(self, tid: int, thread: SampledThread) -> None:
        self._watchdog.feed()
        if not thread.process.threads.is_running(tid):
            return
        deadline_ns, began_ns = time.monotonic_ns() + _STOP_WAIT_NS, _awake_ns()
        try:
            ptrace.seize(tid)
        except OSError as error:
            if thread.process.threads.is_running(tid):  # otherwise it was only ending
                thread.pay()
                self._send(thread.process, Note(thread.process.key, errno=error.errno or 0))
            return
        ptrace.interrupt(tid, thread.process.threads.pid)
        self._stopping[tid] = thread, began_ns
        while tid in self._stopping and (left_ns := deadline_ns - time.monotonic_ns()) > 0:
            self._wait(left_ns)

    def _wait(self, duration_ns: int) -> None:
        if signal.sigtimedwait([signal.SIGCHLD], duration_ns / 1e9):
            self._release_stopped(expected=True)

    def _release_stopped(self, expected: bool = False) -> None:
        try:
            while (expected or self._stopping) and (released := ptrace.release_one()):
                self._report(*released)
        except (
            ChildProcessError
        ):  # at exec a thread takes the process's id, and the first one goes unreported
            self._stopping.clear()

    def _report(self, tid: int, copy: ptrace.StackCopy | None) -> None:
        if tid not in self._stopping:
            return
        thread, began_ns = self._stopping.pop(tid)
        key, pause_ns = thread.process.key, _awake_ns() - began_ns
        if copy is None or (copy.idling and not thread.is_behind()):
            self._send(thread.process, Note(key, 0, pause_ns))
        else:
            note = Note(key, 0, pause_ns, thread.pay(), 0, copy.in_syscall, tid, *copy.registers)
            self._send(thread.process, note, copy.stack)

    def _send(self, process: SampledProcess, note: Note, stack: bytes = b"") -> None:
        process.noted_ns, cpu_ns = time.monotonic_ns(), time.process_time_ns()
        if self._notes.room():
            self._notes.put(note._replace(cost_ns=cpu_ns - self._charged_ns), stack)
            self._charged_ns = cpu_ns
        if self._notes.is_half_full():
            with contextlib.suppress(BlockingIOError, ConnectionError):
                self._daemon.send(b"!", socket.MSG_DONTWAIT)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, no stop would be announced
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    Helper(socket.socket(fileno=0), NoteRing(int(sys.argv[1]))).run()
