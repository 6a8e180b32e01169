"""Runs each NumPy operator from one line only, which a comment marks, and by as many opcodes as there are.

The argument is the arrays' length. Python 3.8 syntax.
"""

import sys

import harness
import numpy as np

SIZE = int(sys.argv[1])
X, Y = np.random.default_rng(0).uniform(1, 2, (2, SIZE))
WHOLE = np.arange(1, SIZE + 1)
ORDER = np.random.default_rng(0).permutation(SIZE)
SQUARE = np.ones((round(3 * SIZE ** (1 / 3)),) * 2)


class Layer:
    def __call__(self, *args):
        return self.forward(*args)

    def forward(self, x):
        return np.cos(x)  # numpy.cos

    @property
    def weight(self):
        return np.log1p(X)  # numpy.log1p

    def __enter__(self):
        np.arctan(X)  # numpy.arctan

    def __exit__(self, *_):
        pass


def batches():
    while True:
        yield np.sin(X)  # numpy.sin


def helper(x):
    return np.cbrt(x)  # numpy.cbrt


def step(layer, source, out, arguments):
    a = X + Y  # numpy.add
    a = a * Y  # numpy.multiply
    a = X / Y  # numpy.divide
    a -= Y  # numpy.subtract
    a = SQUARE @ SQUARE  # numpy.matmul
    a = -X  # numpy.negative
    a = X > Y  # numpy.greater
    a = WHOLE % WHOLE  # numpy.remainder
    a = abs(X)  # numpy.absolute
    np.sqrt(X)  # numpy.sqrt
    np.exp(X, out=out)  # numpy.exp
    np.tanh(*arguments)  # numpy.tanh
    X[: SIZE // 8].argsort()  # numpy.argsort
    out[ORDER] = X  # numpy.setitem
    X.take(ORDER)  # numpy.take
    layer(X)  # calls numpy.cos
    a = layer.weight
    with layer:
        helper(X)
    next(source)
    return a, [np.expm1(x) for x in arguments]  # numpy.expm1


def main():
    parts = Layer(), batches(), np.empty(SIZE), (X,)
    harness.ready()
    while harness.running():
        for _ in range(1 + 100_000 // SIZE):
            step(*parts)


main()
