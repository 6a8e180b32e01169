"""The job: runs the programs that it is told to, one at a time, the same way whether or not it is traced.

host.py SOCKET SEED FAMILY...
"""

import gc
import importlib
import os
import random
import socket
import sys
import traceback
import warnings

import harness
import numpy as np
import observe
import torch


def seed_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def run(program, seed):
    seed_generators(seed)
    observe.replace_metronome()
    observe.note("began")
    with warnings.catch_warnings():
        warnings.simplefilter("always")  # or it would matter which programs came before
        try:
            program()
        except observe.UncaughtError:
            raise
        except Exception as error:
            observe.note("raised", repr(error))
            traceback.print_exc()
    observe.note_survivors("at the end")


def main():
    descriptor, seed, *families = sys.argv[1:]
    os.chdir(os.environ["JOB_FOLDER"])
    gc.disable()
    observe.suite = socket.socket(fileno=int(descriptor))
    observe.suite.set_inheritable(False)
    programs = {}
    for family in families:
        module = importlib.import_module(family)
        seed_generators(int(seed))
        programs |= {f"{family}/{name}": program for name, program in module.programs()}
    harness.ready()
    for command in map(str.strip, observe.suite.makefile()):
        gc.collect()
        gc.freeze()  # so that a collection looks only at what one program made
        if command == "list":
            answer = list(programs)
        elif command == "step":
            answer = observe.next_window()
        else:
            answer = run(programs[command], int(seed))
        sys.stdout.flush()
        observe.send(answer=answer)


try:
    main()
finally:
    observe.suite.close()
