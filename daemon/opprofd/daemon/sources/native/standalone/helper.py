"""The process that takes snapshots by ptrace, for all of a daemon's targets. Its stdin is their socket.

It is apart from the daemon so that nothing the daemon does or suffers can keep a thread stopped. It stops
only running threads, one at a time, never waits for the daemon, and is killed if it stands still.
"""

import contextlib
import os
import random
import select
import signal
import socket
import time
from functools import cache

from . import ptrace
from .protocol import NOTE_HEADER, ORDER, Note
from .threads import Threads

_MS = 1_000_000
_WATCHDOG_NS = 500 * _MS
_LONGEST_SLEEP_NS = 50 * _MS
_STOP_WAIT_NS = 20 * _MS  # a thread that takes longer is let go whenever it does stop
_IDLE_NS = 2000 * _MS
_COST_NOTE_NS = 500 * _MS
_HEAVIEST_SAMPLE_NS = 100 * _MS
_PERIODS_OF_CREDIT = 4


@cache
def _own_schedstat() -> int | None:
    try:
        return os.open("/proc/self/schedstat", os.O_RDONLY)
    except OSError:
        return None


def _awake_ns() -> int:
    """A clock for pauses, which stands while we sleep: a stop wakes us, so until then the thread is not held."""
    fd = _own_schedstat()
    if fd is None:
        return time.monotonic_ns()
    run_queue_ns = int(os.pread(fd, 128, 0).split()[1])
    return time.thread_time_ns() + run_queue_ns


class _Process:
    def __init__(self, key: int, pid: int, period_ns: int) -> None:
        self.key = key
        self.threads = Threads(pid)
        self.period_ns = period_ns
        self.due_ns = self.look_ns = self.noted_ns = 0
        self.busy: dict[int, _Thread] = {}


class _Thread:
    """A sample is due whenever the thread has used more CPU time than its samples stand for."""

    def __init__(self, process: _Process, cpu_ns: int) -> None:
        self.process = process
        self.cpu_ns = cpu_ns
        self.owed_ns = -random.randrange(process.period_ns)
        self.active_ns = time.monotonic_ns()

    def is_behind(self) -> bool:
        return self.owed_ns > _PERIODS_OF_CREDIT * self.process.period_ns

    def pay(self) -> int:
        """A sample's weight: the period, or more where samples cannot be taken that often."""
        period_ns = self.process.period_ns
        weight_ns = max(period_ns, min(self.owed_ns - _PERIODS_OF_CREDIT * period_ns, _HEAVIEST_SAMPLE_NS))
        self.owed_ns = min(self.owed_ns - weight_ns, _PERIODS_OF_CREDIT * period_ns)
        return weight_ns


class Helper:
    def __init__(self, daemon: socket.socket) -> None:
        self._daemon = daemon
        self._poll = select.poll()
        self._poll.register(daemon, select.POLLIN | select.POLLOUT)
        self._watchdog = ptrace.Watchdog(_WATCHDOG_NS)
        self._processes: dict[int, _Process] = {}
        self._stopping: dict[int, tuple[_Thread, int]] = {}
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
            now_ns = time.monotonic_ns()
            process = min(self._processes.values(), key=lambda process: process.due_ns, default=None)
            if process is None or process.due_ns > now_ns:
                self._wait(min(process.due_ns - now_ns, _LONGEST_SLEEP_NS) if process else _STOP_WAIT_NS)
                continue
            # A little faster than the period, to catch up, and never in step with the job's loop.
            process.due_ns = now_ns + int(process.period_ns * random.uniform(0.5, 1.3))
            self._visit(process, now_ns)

    def _take_orders(self) -> bool:
        """False once the daemon has gone."""
        while self._daemon_is(select.POLLIN | select.POLLHUP):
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
                    self._processes[key] = _Process(key, pid, period_ns)
        return True

    def _visit(self, process: _Process, now_ns: int) -> None:
        self._release_stopped()
        if now_ns > process.noted_ns + _COST_NOTE_NS:
            self._send(process, Note(process.key))
        threads = process.threads
        if now_ns >= process.look_ns:
            change = threads.look(process.busy, process.period_ns)
            process.look_ns = now_ns + min(2 * process.period_ns, _LONGEST_SLEEP_NS)
            for tid in change.busy:
                process.busy[tid] = _Thread(process, 0 if tid in change.born else threads.cpu_ns(tid) or 0)
        for tid, thread in list(process.busy.items()):
            cpu_ns = threads.cpu_ns(tid)
            if cpu_ns is None or cpu_ns < thread.cpu_ns or now_ns > thread.active_ns + _IDLE_NS:
                del process.busy[tid]
                continue
            if cpu_ns > thread.cpu_ns:
                thread.owed_ns += cpu_ns - thread.cpu_ns
                thread.cpu_ns, thread.active_ns = cpu_ns, now_ns
            if thread.owed_ns >= 0 and tid not in self._stopping and self._daemon_is(select.POLLOUT):
                self._sample(tid, thread)
            self._release_stopped()

    def _sample(self, tid: int, thread: _Thread) -> None:
        self._watchdog.feed()
        if not thread.process.threads.is_running(tid):
            return
        deadline_ns, began_ns = time.monotonic_ns() + _STOP_WAIT_NS, _awake_ns()
        try:
            ptrace.interrupt(tid)
        except OSError as error:
            if thread.process.threads.is_running(tid):  # otherwise it was only ending
                thread.pay()
                self._send(thread.process, Note(thread.process.key, errno=error.errno or 0))
            return
        self._stopping[tid] = thread, began_ns
        while tid in self._stopping and (left_ns := deadline_ns - time.monotonic_ns()) > 0:
            self._wait(left_ns)

    def _wait(self, duration_ns: int) -> None:
        if signal.sigtimedwait([signal.SIGCHLD], duration_ns / 1e9):
            self._release_stopped(expected=True)

    def _release_stopped(self, expected: bool = False) -> None:
        while (expected or self._stopping) and (released := ptrace.release_one()):
            tid, copy = released
            if tid not in self._stopping:  # a thread that calls exec takes the process's id
                continue
            thread, began_ns = self._stopping.pop(tid)
            key, pause_ns = thread.process.key, _awake_ns() - began_ns
            if copy is None or (copy.idling and not thread.is_behind()):
                self._send(thread.process, Note(key, 0, pause_ns))
            else:
                note = Note(key, 0, pause_ns, thread.pay(), 0, copy.in_syscall, copy.ip, copy.sp, copy.bp)
                self._send(thread.process, note, copy.stack)

    def _send(self, process: _Process, note: Note, stack: bytes = b"") -> None:
        process.noted_ns, cpu_ns = time.monotonic_ns(), time.process_time_ns()
        header = NOTE_HEADER.pack(*note._replace(cost_ns=cpu_ns - self._charged_ns))
        with contextlib.suppress(BlockingIOError, ConnectionError):
            self._daemon.send(header + stack, socket.MSG_DONTWAIT)
            self._charged_ns = cpu_ns

    def _daemon_is(self, events: int) -> bool:
        return any(ready & events for _, ready in self._poll.poll(0))


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, no stop would be announced
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    Helper(socket.socket(fileno=0)).run()
