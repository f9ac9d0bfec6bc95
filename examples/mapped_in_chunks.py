"""A network mapped over many examples, 64 at a time to bound memory. It counts what it sees as it goes."""

import jax
import jax.numpy as jnp
from jax import lax

import effects as fx


def network(x):
    hidden = jax.nn.relu(fx.nn.linear(x, 256, name="hidden"))
    fx.add_state("examples", 1, init=0)
    fx.add_state("times active", (hidden > 0).astype(jnp.int32))
    return fx.nn.linear(hidden, 1, name="output")


xs = jax.random.normal(jax.random.key(0), (1000, 8), "float32")
g = fx.with_state(lambda xs: lax.map(network, xs, batch_size=64))
ys, state = jax.jit(g)(g.init(jax.random.key(1), xs), xs)
print(state["examples"], "examples; the first units were active", state["times active"][:4], "times")
