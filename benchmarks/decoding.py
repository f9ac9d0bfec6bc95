"""Decoding with a KV cache through scanned layers, beside the best layout by hand and Flax's scanned layers."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import effects as fx

from .timing import per_call, print_table

#: layers, width, length of the cache
SIZES = {
    "4 x 64, cache 128": (4, 64, 128),
    "6 x 128, cache 4,096": (6, 128, 4096),
    "24 x 32, cache 2,048": (24, 32, 2048),
}
TOKENS = 16


def layer(x, weights, position, remember):
    """`remember(name, row)` stores a row at the position, and gives that cache."""
    q, k, v = x @ weights
    keys, values = remember("keys", k), remember("values", v)
    scores = jnp.where(jnp.arange(len(keys)) <= position, keys @ q, -jnp.inf)
    return jnp.tanh(x + jax.nn.softmax(scores) @ values)


def decode(step, x, caches):
    return lax.fori_loop(0, TOKENS, lambda position, carry: step(position, *carry), (x, caches))


def by_hand(weights, x, caches):
    """One cache for all layers is carried, and indexed by layer."""

    def step(position, x, caches):
        def one_layer(carry, inputs):
            (x, caches), (index, weights) = carry, inputs

            def remember(name, row):
                caches[name] = caches[name].at[index, position].set(row)
                return caches[name][index]

            return (layer(x, weights, position, remember), caches), None

        return lax.scan(one_layer, (x, caches), (jnp.arange(len(weights)), weights))[0]

    return decode(step, x, caches)


def at_index(position, name, row):
    fx.set_state(name, row, at=position)
    return fx.get_state(name)


def as_whole(position, name, row):
    fx.set_state(name, cache := fx.get_state(name).at[position].set(row))
    return cache


def with_slots(remember, weights, x, caches):
    def step(position, x, _):
        def one_layer(x, weights):
            return layer(x, weights, position, functools.partial(remember, position)), None

        return fx.scan(one_layer, x, weights, state_axes={"*": 0})

    return fx.with_state(lambda: decode(step, x, None)[0])(caches)


class FlaxLayer(nn.Module):
    @nn.compact
    def __call__(self, x, weights, position):
        def remember(name, row):
            cache = self.variable("cache", name)
            cache.value = lax.dynamic_update_index_in_dim(cache.value, row, position, 0)
            return cache.value

        return layer(x, weights, position, remember), None


def with_flax(weights, x, caches):
    stack = nn.scan(FlaxLayer, variable_axes={"cache": 0}, in_axes=(0, nn.broadcast))()

    def step(position, x, caches):
        (x, _), variables = stack.apply({"cache": caches}, x, weights, position, mutable="cache")
        return x, variables["cache"]

    return decode(step, x, caches)


CONTENDERS = {
    "set_state(at=)": functools.partial(with_slots, at_index),
    "set_state of the whole cache": functools.partial(with_slots, as_whole),
    "Flax Linen": with_flax,
    "by hand": by_hand,
}


def decoding():
    columns = {}
    for heading, (layers, width, length) in SIZES.items():
        weights = jax.random.normal(jax.random.key(0), (layers, 3, width, width)) / width
        args = weights, jnp.ones(width), dict.fromkeys(["keys", "values"], jnp.zeros((layers, length, width)))
        calls = {name: functools.partial(jax.jit(f), *args) for name, f in CONTENDERS.items()}
        for call in calls.values():
            jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), call(), calls["by hand"]())
        times = per_call(calls, rounds=7)
        columns[heading] = {name: time / times["by hand"] for name, time in times.items() if name != "by hand"}
    print_table("Decoding under fx.scan, layers x width", columns, "times one cache indexed by layer", 1)
