"""Multiplies matrices until told to stop. It starts quickly, so it serves wherever any busy job will do."""

import harness
import numpy as np


def multiply(matrix):
    return matrix @ matrix


def main():
    matrix = np.ones((400, 400), dtype=np.float32)
    harness.ready()
    while harness.running():
        multiply(matrix)
    harness.say("done")


main()
