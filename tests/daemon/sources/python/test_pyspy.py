import subprocess
import sys

FIND_FROM_MANY_THREADS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from opprofd.daemon.sources.python.pyspy import find_program

sys.setswitchinterval(1e-6)
together = threading.Barrier(8)

def find(_):
    together.wait()
    return find_program()

print(*set(ThreadPoolExecutor(8).map(find, range(8))))
"""


def test_threads_may_look_for_py_spy_at_once_in_a_new_process():
    """As they do in `dump` on a job of several processes."""
    found = subprocess.check_output([sys.executable, "-c", FIND_FROM_MANY_THREADS], text=True)
    assert found.strip().endswith("/py-spy")
