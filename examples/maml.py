"""MAML: `lift` makes the weights an argument, so that each task adapts its own copy inside the outer gradient."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

import effects as fx

TASKS, SHOTS, INNER_RATE = 16, 10, 0.01
optimiser = optax.adam(3e-3)


def error(x, y):
    for name in "first", "second":
        x = jax.nn.relu(fx.nn.linear(x, 40, name=name))
    return jnp.mean((fx.nn.linear(x, 1, name="out") - y) ** 2)


def sine_task(key):
    """Points to adapt on and points to test on, from a sine wave of random amplitude and phase."""
    amplitude, phase, points = jax.random.split(key, 3)
    x = jax.random.uniform(points, (2, SHOTS, 1), minval=-5, maxval=5)
    y = jax.random.uniform(amplitude, minval=0.1, maxval=5) * jnp.sin(x + jax.random.uniform(phase, maxval=jnp.pi))
    return (x[0], y[0]), (x[1], y[1])


def error_after_adapting(support, query):
    apply, weights = fx.lift(error, *support)
    grads = jax.grad(apply)(weights, *support)
    return apply(jax.tree.map(lambda w, g: w - INNER_RATE * g, weights, grads), *query)


def meta_loss(key):
    return jax.vmap(error_after_adapting)(*jax.vmap(sine_task)(jax.random.split(key, TASKS))).mean()


def meta_step(moments, key):
    value, grads = fx.value_and_grad(meta_loss)(key)
    updates, moments = optimiser.update(grads, moments)
    fx.set_states(optax.apply_updates(fx.get_states("params/*"), updates))
    return moments, value


params = fx.with_state(meta_loss).init(jax.random.key(0), jax.random.key(0))
train = jax.jit(fx.with_state(lambda keys: lax.scan(meta_step, optimiser.init(params), keys)[1]))
losses, params = train(params, jax.random.split(jax.random.key(1), 1000))
print(f"error after one step on a new task: {losses[:100].mean():.2f} -> {losses[-100:].mean():.2f}")
