"""`jax.eval_shape` of a model with running statistics, on an input far too large to exist."""

import jax

import effects as fx


@fx.with_state
def model(x):
    return fx.nn.batch_norm(fx.nn.linear(x, 4096, name="linear"), name="norm", training=True)


x = jax.ShapeDtypeStruct((10**9, 10**6), "float32")
state = jax.eval_shape(model.init, jax.random.key(0), x)
output, _ = jax.eval_shape(model, state, x)
print(model.describe(state, x))
print("output:", output.shape)
