"""Parks threads in varied frames, and writes down what the interpreter itself says of them."""

import json
import os
import sys
import threading
import time

import harness

SOURCE = """
class Modèle:
    def __init__(self, park):
        park()

def batches(park):
    for last in range(200):  # often enough to be specialised
        Modèle(park if last == 199 else int)
    yield

def 训练(park, depth):
    cell = depth
    if depth:
        return 训练(
            park,
            depth - 1,
        )
    return list(batches(park)), lambda: cell
"""
FILE = "/données/🙂/train.py"


def describe(frame):
    code = frame.f_code
    variables = code.co_varnames
    if sys.version_info >= (3, 11):
        variables += tuple(name for name in code.co_cellvars if name not in variables) + code.co_freevars
    return {
        "address": id(code),
        "function": getattr(code, "co_qualname", code.co_name),
        "file": code.co_filename,
        "first_line": code.co_firstlineno,
        "line": frame.f_lineno,
        "size": len(code.co_code),
        "names": code.co_names,
        "variables": variables,
    }


def write(name, value):
    with open(os.path.join(os.environ["JOB_FOLDER"], name), "w") as file:
        json.dump(value, file)


def parked():
    space, arrived, never = {}, threading.Event(), threading.Lock()
    exec(compile(SOURCE, FILE, "exec"), space)
    never.acquire()

    def park():
        arrived.set(), never.acquire()

    thread = threading.Thread(target=space["训练"], args=(park, 100), daemon=True)
    thread.start()
    arrived.wait()
    frame, frames = sys._current_frames()[thread.ident], []
    while frame:
        frames.insert(0, frame)
        frame = frame.f_back
    while frames[-1].f_code is not park.__code__:
        frames.pop()
    write("frames", [describe(frame) for frame in frames])
    harness.ready()
    harness.wait_for("stop")


def replaced():
    """Each function is freed before the next is made."""
    harness.ready()
    for number in range(6):
        space = {"harness": harness}
        source = f"def made_{number}():\n harness.say('in {number}'); harness.wait_for('next {number}')"
        exec(compile("\n" * number + source, f"<made {number}>", "exec"), space)
        space.pop(f"made_{number}")()
        harness.say(f"out {number}")
        harness.wait_for(f"make {number + 1}")


def churning():
    def descend(depth):
        return sum(descend(depth - 1) for _ in range(2)) if depth % 3 else depth and descend(depth - 1)

    harness.ready()
    while harness.running():
        descend(12)
        time.sleep(0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
