"""Jobs that use the corners of CPython's life: subinterpreters, forks from threads, and the way out."""

import atexit
import ctypes
import gc
import os
import signal
import sys
import threading
import time

import harness


def idle():
    while harness.running():
        time.sleep(0.01)


def in_subinterpreter(code):
    """As a program that embeds Python does. A thread that is left in the subinterpreter aborts the process."""
    if sys.version_info >= (3, 13):
        import _interpreters as interpreters

        one = interpreters.create("legacy")
    else:
        import _xxsubinterpreters as interpreters

        one = interpreters.create(**({"isolated": False} if sys.version_info >= (3, 9) else {}))
    interpreters.run_string(one, code)
    interpreters.destroy(one)


def subinterpreter():
    in_subinterpreter(
        "import ctypes, os, sys\n"
        "os.write(1, b'ready\\n')\n"
        "while not os.path.exists(os.environ['JOB_FOLDER'] + '/leave'):\n"
        "    ctypes.PyDLL(None).usleep(10000)\n"  # with the GIL, by which Python 3.9 to 3.11 choose the queue
        "assert '_opprofd_agent' not in sys.modules"
    )
    harness.say("left")
    idle()


def fork_from_thread():
    def fork():
        child = os.fork()
        if child == 0:
            harness.ready()
            idle()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    thread = threading.Thread(target=fork)
    thread.start()
    thread.join()


class SlowDisk:
    """Holds another thread's import of `sys.argv[2]` at the point where that has the global import lock."""

    entered = threading.Event()

    def find_spec(self, name, *_):
        if name == sys.argv[2] and not self.entered.is_set():
            self.entered.set()
            time.sleep(float(sys.argv[3]))


class ImportsAtTheEnd:
    def __init__(self):
        self.cycle = self  # so that it is left for the last collection

    def __del__(self):
        import colorsys  # noqa: F401


def exit_during_import():
    sys.meta_path.insert(0, SlowDisk())
    harness.ready()
    while harness.running() and not SlowDisk.entered.is_set():
        time.sleep(0.01)
    harness.say("exits")
    gc.collect()
    ImportsAtTheEnd()


def exit_slowly():
    atexit.register(idle)
    atexit.register(harness.ready)


def wait_with_other_mask():
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    harness.ready()
    ctypes.CDLL(None).sigsuspend(bytes(128))
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == {signal.SIGUSR1}


def forbid_exec():
    def audit(event, _):
        if event == "exec":
            raise PermissionError("exec is forbidden")

    sys.addaudithook(audit)
    harness.ready()
    idle()


def at_recursion_limit():
    stop = os.path.join(os.environ["JOB_FOLDER"], "stop")

    def descend():
        try:
            descend()
        except RecursionError:
            os.write(1, b"ready\n")
            while not os.access(stop, os.F_OK):
                time.sleep(0.01)

    descend()


def prerelease():
    """Says of itself what 3.14.0a7 does, whose structures are laid out otherwise."""
    runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    ctypes.c_uint64.from_address(runtime + 8).value = 0x030E00A7
    harness.ready()
    idle()


globals()[sys.argv[1]]()
