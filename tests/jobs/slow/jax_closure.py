"""A fresh closure makes JAX compile again in every step."""

import jax
import jax.numpy as jnp
from steplog import FIXED, step_ended

x = jax.random.normal(jax.random.key(0), (2048, 256))
w = jax.random.normal(jax.random.key(1), (256, 256)) * 0.1


@jax.jit
def loss(w):
    return jnp.mean((jnp.tanh(x @ w) - 0.5) ** 2)


gradient = jax.jit(jax.value_and_grad(loss))


def search_rate(w, value, g):
    def too_long(rate):
        return (loss(w - rate * g) > value) & (rate > 1e-3)

    return jax.lax.while_loop(too_long, lambda rate: rate * 0.5, 1.0)


search = jax.jit(search_rate) if FIXED else search_rate


def step():
    global w
    value, g = gradient(w)
    w = (w - search(w, value, g) * g).block_until_ready()


if __name__ == "__main__":
    while True:
        step()
        step_ended(ready_after=3)
