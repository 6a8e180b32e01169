"""Flax and optax. Batches are padded to their own longest row, so nearly every step recompiles."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from steplog import FIXED, step_ended


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Embed(512, 128)(x)
        x = x + nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
        return nn.Dense(512)(x)


model, tx = Model(), optax.adam(1e-3)
params = model.init(jax.random.key(0), jnp.zeros((1, 8), jnp.int32))
opt = tx.init(params)


@jax.jit
def train_step(params, opt, x):
    loss, g = jax.value_and_grad(
        lambda p: optax.softmax_cross_entropy_with_integer_labels(model.apply(p, x[:, :-1]), x[:, 1:]).mean()
    )(params)
    up, opt = tx.update(g, opt)
    return optax.apply_updates(params, up), opt, loss


def batches(rng):
    while True:
        x = rng.integers(1, 512, (16, rng.integers(64, 256)), dtype=np.int32)
        yield np.pad(x, ((0, 0), (0, 256 - x.shape[1]))) if FIXED else x


for x in batches(np.random.default_rng(0)):
    params, opt, loss = train_step(params, opt, x)  # the fault
    loss = float(loss)
    step_ended()
