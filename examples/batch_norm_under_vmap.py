"""Equinox's BatchNorm in a model written for one example. The lanes of `jax.vmap` share its running statistics."""

import equinox as eqx
import jax
import jax.numpy as jnp

import effects as fx

module = eqx.nn.Sequential(
    [eqx.nn.Linear(2, 3, key=jax.random.key(0)), eqx.nn.BatchNorm(3, "batch", momentum=0.5, mode="ema")]
)
batch = jnp.array([[1.0, 10.0], [3.0, 30.0], [2.0, 0.0]])
g = fx.with_state(jax.vmap(fx.from_equinox(module, name="net"), axis_name="batch"))  # no state goes in or out
normalised, state = g.jit()(g.init(None, batch), batch)
mean, variance = fx.split(state, "net/layers/1/ema_state_index/*")[0].values()
print("running mean:", mean, "running variance:", variance)
