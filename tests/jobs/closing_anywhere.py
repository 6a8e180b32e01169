"""Closes every descriptor just before the agent's thread runs its first line, then its second, and so on.

Each try is a forked child with a real session. It prints how many tries there were, and those that did harm.
"""

import itertools
import os
import signal
import socket
import sys

from opprofd.agent import server, tracing  # here, as an import in a session would open files

TICKS = 2
UNHARMED, HARMED, OVER = 0, 1, 2
server._TICK_S = server._LAST_WORDS_S = tracing.session._TICK_S = 0.001


def close_before_line(number):
    agent, lines, ticks, pipes = server.Server("import"), itertools.count(), itertools.count(), []
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    os.dup2(theirs.detach(), 200)  # the daemon's end
    agent._begin_session(ours)

    def trace(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_turn" and not pipes and next(ticks) == TICKS:
            os._exit(OVER)
        if event == "line" and next(lines) == number:
            os.closerange(3, 100)
            pipes.extend(os.pipe() for _ in range(10))
        return trace

    signal.alarm(10)  # for an agent that never leaves
    sys.settrace(trace)
    agent.run()
    sys.settrace(None)
    for reader, writer in pipes:
        os.write(writer, b"mine")
        assert os.read(reader, 100) == b"mine"
    os._exit(UNHARMED)


harmful = []
for number in itertools.count():
    child = os.fork()
    if child == 0:
        try:
            close_before_line(number)
        finally:
            os._exit(HARMED)
    status = os.waitpid(child, 0)[1]
    if status == OVER << 8:
        break
    if status:
        harmful.append(number)
print(number, harmful)
