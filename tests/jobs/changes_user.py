"""Busy until told what to do with its argument, a Python that is setuid or setgid: `spawn` it, or `exec` it."""

import os
import subprocess
import sys
import time

import harness

PRIVILEGED = """
import harness, time
def privileged_secret():
    harness.say("privileged")
    while harness.running():
        time.sleep(0.05)
privileged_secret()
"""


def main():

    command = [sys.argv[1], "-c", PRIVILEGED]
    child = None
    harness.ready()
    while harness.running():
        sum(range(10_000))
        time.sleep(0.01)
        if harness.told("exec"):
            os.execv(command[0], command)
        if harness.told("spawn") and child is None:
            child = subprocess.Popen(command, stdout=subprocess.PIPE)
            child.stdout.readline()
            harness.say(f"child {child.pid}")
        if harness.told("wait"):
            child.stdout.read()
    if child is not None:
        child.wait()


main()
