"""Teaches a two-layer network to classify points, in plain NumPy. It trains until its stdin closes."""

import select
import sys

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

INPUTS, HIDDEN, CLASSES, BATCH = 256, 1024, 10, 512
LEARNING_RATE = 0.1


def forward(points: Array, first: Array, second: Array) -> tuple[Array, Array]:
    hidden = points @ first
    hidden = np.tanh(hidden)
    logits = hidden @ second
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def backward(points: Array, hidden: Array, error: Array, second: Array) -> tuple[Array, Array]:
    hidden_error = (error @ second.T) * (1 - hidden * hidden)
    first_gradient = points.T @ hidden_error
    return first_gradient, hidden.T @ error


def main() -> None:
    random = np.random.default_rng(0)
    data = random.standard_normal((16 * BATCH, INPUTS), dtype=np.float32)
    answers = np.eye(CLASSES, dtype=np.float32)[data[:, :CLASSES].argmax(axis=1)]
    first = random.standard_normal((INPUTS, HIDDEN), dtype=np.float32) / np.float32(INPUTS**0.5)
    second = random.standard_normal((HIDDEN, CLASSES), dtype=np.float32) / np.float32(HIDDEN**0.5)
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        batch = random.integers(len(data), size=BATCH)
        hidden, predicted = forward(data[batch], first, second)
        gradients = backward(data[batch], hidden, (predicted - answers[batch]) / np.float32(BATCH), second)
        first -= LEARNING_RATE * gradients[0]
        second -= LEARNING_RATE * gradients[1]


if __name__ == "__main__":
    main()
