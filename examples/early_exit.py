"""A network in which each example leaves at the first layer that is sure of it, trained through those exits."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import make_moons

import effects as fx

LAYERS, WIDTH, MARGIN = 6, 16, 3.0
xs, labels = map(jnp.asarray, make_moons(256, noise=0.2, random_state=0))
optimiser = optax.adam(1e-2)


def all_layers(x, label):
    """Each layer has a head of its own, and adds that head's loss."""

    def layer(carry, depth):
        x = carry[0] + jnp.tanh(fx.nn.linear(carry[0], WIDTH, name="block"))
        logit = fx.nn.linear(x, 1, name="head")[0]
        total = carry[1] + optax.sigmoid_binary_cross_entropy(logit, label)
        fx.throw("sure", (total, logit, depth), when=jnp.abs(logit) > MARGIN)
        return (x, total), (total, logit, depth)

    first = fx.nn.linear(x, WIDTH, name="embed"), 0.0
    _, answers = fx.scan(layer, first, jnp.arange(1, LAYERS + 1), state_axes={"params/*": 0})
    return tuple(column[-1] for column in answers)


def loss():
    totals, logits, depths = jax.vmap(fx.catch(all_layers, {"sure": lambda answer: answer}))(xs, labels)
    return totals.mean(), (jnp.mean((logits > 0) == labels), depths)


@jax.jit
def step(params, moments):
    ((_, metrics), grads), _ = fx.with_state(fx.value_and_grad(loss, has_aux=True))(params)
    updates, moments = optimiser.update(grads, moments)
    return optax.apply_updates(params, updates), moments, metrics


params = fx.with_state(loss).init(jax.random.key(0))
moments = optimiser.init(params)
for _ in range(100):
    params, moments, (accuracy, depths) = step(params, moments)
print(f"accuracy {accuracy:.0%}; examples that leave at each depth: {jnp.bincount(depths, length=LAYERS + 1)[1:]}")
