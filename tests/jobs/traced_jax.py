"""A JAX job, which imports JAX only when it is told to."""

import os
import time

import harness

harness.ready()
harness.wait_for("import")

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402


@jax.jit
def update(weights, batch):
    return weights - 0.01 * jax.grad(lambda weights: jnp.sin(batch @ weights).sum())(weights)


def main():
    weights, batch = jnp.ones((16, 16)), jnp.ones((8, 16))
    folder = os.environ["JOB_FOLDER"]
    while harness.running():
        with jax.profiler.TraceAnnotation("my range"):
            weights = update(weights, batch).block_until_ready()
        time.sleep(0.005)
        if harness.told("profile"):
            os.unlink(os.path.join(folder, "profile"))
            with jax.profiler.trace(os.path.join(folder, "own")):
                update(weights, batch).block_until_ready()
            harness.say("profiled")


main()
