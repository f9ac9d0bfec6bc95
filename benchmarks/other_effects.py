"""Logs and dropout beside the same thing written by hand."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import effects as fx

from .timing import per_call, print_table

#: name: (steps, elements in each)
SIZES = {"100 x 16": (100, 16), "10,000 x 16": (10_000, 16), "100 x 65,536": (100, 65_536)}


def scan_logged(steps):
    return fx.with_logs(lambda x: lax.scan(lambda c, _: (jnp.sin(c), fx.log("c", c)), x, length=steps)[0])


def scan_by_hand(steps):
    return lambda x: lax.scan(lambda c, _: (jnp.sin(c), c), x, length=steps)


def until(steps, carry):
    return (carry[0] < steps) & (carry[1][0] < 2)  # depends on data, as far as XLA can tell


def while_logged(steps):
    def body(carry):
        fx.log("c", carry[1])
        return carry[0] + 1, jnp.sin(carry[1])

    return fx.with_logs(lambda x: lax.while_loop(functools.partial(until, steps), body, (0, x)), capacity=steps)


def while_by_hand(steps):
    def body(carry):
        count, x, buffer = carry
        return count + 1, jnp.sin(x), lax.dynamic_update_index_in_dim(buffer, x, count, 0)

    return lambda x: lax.while_loop(functools.partial(until, steps), body, (0, x, jnp.zeros((steps, *x.shape))))


def dropout_drawn(steps):
    def step(x, _):
        return fx.nn.dropout(jnp.cos(x), 0.1, training=True), None

    return lambda x: fx.with_state(lambda: lax.scan(step, x, length=steps)[0])({"rng": key_from(x)})


def dropout_by_hand(steps):
    def step(carry, _):
        stream, key = jax.random.split(carry[0])
        return (stream, jnp.where(jax.random.bernoulli(key, 0.9, carry[1].shape), jnp.cos(carry[1]) / 0.9, 0)), None

    return lambda x: lax.scan(step, (key_from(x), x), length=steps)[0]


def key_from(x):
    return jax.random.key(x[0].astype(int))


PROGRAMS = {
    "log in scan": scan_logged,
    "stacked outputs by hand": scan_by_hand,
    "log in while_loop": while_logged,
    "buffer by hand": while_by_hand,
    "dropout with next_key": dropout_drawn,
    "keys split by hand": dropout_by_hand,
}


def other_effects():
    columns = {
        size: per_call(
            {name: functools.partial(jax.jit(make(steps)), jnp.ones(width)) for name, make in PROGRAMS.items()}
        )
        for size, (steps, width) in SIZES.items()
    }
    print_table("Steps x elements", columns, "µs", 1e6)
