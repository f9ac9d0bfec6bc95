"""A Flax Linen MLP mapped over many examples, 64 at a time to bound memory. We count what it says as it goes."""

import flax.linen as nn
import jax
from jax import lax

import effects as fx

module = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(4)])
mlp = fx.from_linen(module, name="mlp")


def classify(x):
    logits = mlp(x)
    fx.add_state("times chosen", jax.nn.one_hot(logits.argmax(), 4, dtype="int32"))
    return logits


xs = jax.random.normal(jax.random.key(0), (1000, 8))
g = fx.with_state(lambda xs: lax.map(classify, xs, batch_size=64))
logits, state = g.jit()(g.init(jax.random.key(1), xs), xs)
print("the classes were chosen", state["times chosen"], "times")
