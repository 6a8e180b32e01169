"""Computes in `before` until it is told to switch, and then in `after`."""

import harness


def before():
    while harness.running() and not harness.told("switch"):
        sum(range(20_000))


def after():
    while harness.running():
        sum(range(20_000))


if __name__ == "__main__":
    harness.ready()
    before()
    after()
