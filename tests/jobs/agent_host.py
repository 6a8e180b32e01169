"""Idles, and does to its agent what it is told to. It needs nothing but the standard library."""

import os
import sys
import time

import harness


def sockets():
    paths = (f"/proc/self/fd/{fd}" for fd in range(3, 100))
    return sum(os.readlink(path).startswith("socket:") for path in paths if os.path.lexists(path))


def fork():
    child = os.fork()
    if child == 0:
        harness.say(f"child {os.getpid()} has {sockets()} sockets")
        harness.wait_for("stop")
        sys.exit()
    children.append(child)


def close():
    """As a process that turns itself into a daemon does. The numbers then go to pipes of its own."""
    os.closerange(3, 100)
    pipes.extend(os.pipe() for _ in range(10))
    for _, writer in pipes:
        os.write(writer, b"mine")


def look():
    import threading

    harness.say(f"threads {[thread.name for thread in threading.enumerate()]}")
    harness.say(f"new names {sorted(set(globals()) - names)}")
    harness.say(f"modules {[name for name in sys.modules if name.startswith('opprofd')]}")


def main():
    waiting = [fork, close, look]
    harness.ready()
    while harness.running():
        for action in [action for action in waiting if harness.told(action.__name__)]:
            waiting.remove(action)
            action()
            harness.say(f"did {action.__name__}")
        time.sleep(0.01)
    assert all(os.read(reader, 100) == b"mine" for reader, _ in pipes)
    assert all(os.waitpid(child, 0)[1] == 0 for child in children)


children, pipes = [], []
exec = BaseException = None  # a job may use any name
names = {*globals(), "names"}
main()
