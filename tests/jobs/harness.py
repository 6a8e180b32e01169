"""What a test job needs: to be readable under Yama, to say when it is ready, and to know when to stop.

Standard library only, in Python 3.8 syntax.
"""

import ctypes
import os
import time

PR_SET_PTRACER = 0x59616D61
PR_SET_PTRACER_ANY = ctypes.c_ulong(-1)

_FOLDER = os.environ.get("JOB_FOLDER")
# A job whose test was killed must not run for ever.
_DEADLINE = time.monotonic() + float(os.environ.get("JOB_LIFETIME_S", "600"))


def _allow_profilers():
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0)


def say(text):
    os.write(1, f"{text}\n".encode())


def ready():
    say("ready")


def told(word):
    return _FOLDER is not None and os.path.exists(os.path.join(_FOLDER, word))


def running():
    abandoned = _FOLDER is not None and not os.path.isdir(_FOLDER)
    return not told("stop") and not abandoned and time.monotonic() < _DEADLINE


def wait_for(word):
    while running() and not told(word):
        time.sleep(0.01)


_allow_profilers()
os.register_at_fork(after_in_child=_allow_profilers)
