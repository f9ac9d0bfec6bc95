"""`jax.eval_shape` of a Flax NNX model with BatchNorm, whose weights and input are far too large to exist."""

import jax
from flax import nnx

import effects as fx


def network(key):
    rngs = nnx.Rngs(key)
    return nnx.Sequential(nnx.Linear(10**6, 40_000, rngs=rngs), nnx.BatchNorm(40_000, rngs=rngs))


model = fx.with_state(fx.from_nnx(network, name="net"))
x = jax.ShapeDtypeStruct((10**9, 10**6), "float32")
state = jax.eval_shape(model.init, jax.random.key(0), x)
output, _ = jax.eval_shape(model, state, x)
print(model.describe(state, x))
print("output:", output.shape)
