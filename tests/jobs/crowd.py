"""One busy thread among as many sleeping ones as the argument says."""

import sys
import threading

import harness


def doze(depth, done):
    return doze(depth - 1, done) if depth else done.wait()


def main():
    done = threading.Event()
    for _ in range(int(sys.argv[1])):
        threading.Thread(target=doze, args=(5, done)).start()
    harness.ready()
    while harness.running():
        sum(range(100_000))
    done.set()
    harness.say("done")


main()
