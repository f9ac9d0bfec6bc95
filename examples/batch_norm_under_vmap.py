"""BatchNorm in a model written for one example. The lanes of `jax.vmap` share its running statistics."""

import jax
import jax.numpy as jnp

import effects as fx


def model(x):
    return fx.nn.batch_norm(x, name="norm", training=True, momentum=0.5, axis_name="batch")


batch = jnp.array([[1.0, 10.0], [3.0, 30.0]], "float32")
g = fx.with_state(jax.vmap(model, axis_name="batch"))
normalised, state = jax.jit(g)(g.init(None, batch), batch)
print("running mean:", state["norm/mean"], "running variance:", state["norm/var"])
