"""Makes one call of fragile_calls.c again and again. The arguments are that library, the call and its timeout."""

import atexit
import ctypes
import os
import sys

import harness

native = ctypes.CDLL(sys.argv[1], use_errno=True)
call, timeout_ms = sys.argv[2].encode(), int(sys.argv[3])
marks = []  # the injected texts add to it

assert native.prepare(call) == 0, os.strerror(ctypes.get_errno())
atexit.register(native.clean_up)
harness.ready()
while harness.running():
    assert native.make(call, timeout_ms), f"the call was disturbed: {os.strerror(ctypes.get_errno())}"
harness.say(f"marks {len(marks)}")
