"""A table of programs under each transformation and each pair of them, against hand-threaded JAX.

A hand-threaded function is `(state, x, axes) -> (y, state)`, where `axes` names the enclosing lanes.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import effects as fx
from tests.helpers import F, add, assert_same, get, make_mesh, put, tick

STATE = {"n": np.int32(0), "weight": F(0.7), "kept": F(0.1), "average": F(0.2), "total": F(0), "lanes": np.int32(0)}
STATE |= {"high": F(-9), "low": np.ones(3, "f4"), "rows": np.zeros(3, "f4"), "cells": np.zeros(3, "f4")}
FACTORS = np.array([1.0, -0.6], "f4")


def mean(x, axes):
    return functools.reduce(lax.pmean, axes, x)


def total(x, axes):
    return functools.reduce(lax.psum, axes, x)


def place(x):
    return (x > 0).astype("int32")


def update_from_lanes(x, axes):
    fx.max_state("high", x)
    fx.min_state("low", x, at=place(x))
    add("rows", x, at=place(x))
    return x


def updated_from_lanes(state, x, axes):
    xs = functools.reduce(lambda x, axis: lax.all_gather(x, axis), axes[::-1], lax.stop_gradient(x)).ravel()
    # A mean of equal values tells vmap that they are equal.
    new = {
        "high": jnp.maximum(state["high"], xs.max()),
        "low": jnp.asarray(state["low"]).at[place(xs)].min(xs),
        "rows": jnp.asarray(state["rows"]).at[place(xs)].add(xs),
    }
    return x, state | mean(new, axes)


PROGRAMS = {
    "max, min and add at an index": (update_from_lanes, updated_from_lanes),
    # From lanes, a loop would refuse it. The generated programs cover that.
    "set at an index": (
        lambda x, axes: (None if axes else put("cells", x, at=-1), x)[1],
        lambda s, x, axes: (x, s if axes else s | {"cells": jnp.asarray(s["cells"]).at[-1].set(x)}),
    ),
    "count": (lambda x, axes: tick(x), lambda s, x, axes: (x, s | {"n": s["n"] + 1})),
    "read": (lambda x, axes: jnp.sin(x * get("weight")), lambda s, x, axes: (jnp.sin(x * s["weight"]), s)),
    "write, then read": (
        lambda x, axes: (put("kept", mean(x * x, axes)), x + get("kept"))[1],
        lambda s, x, axes: (x + mean(x * x, axes), s | {"kept": mean(x * x, axes)}),
    ),
    "read, then write": (
        lambda x, axes: (x * (1 + get("average")), put("average", 0.5 * (get("average") + mean(x, axes))))[0],
        lambda s, x, axes: (x * (1 + s["average"]), s | {"average": 0.5 * (s["average"] + mean(x, axes))}),
    ),
    "add": (
        lambda x, axes: (add("total", x), add("lanes", 1), x)[2],
        lambda s, x, axes: (x, s | {"total": s["total"] + total(x, axes), "lanes": s["lanes"] + total(1, axes)}),
    ),
    "log": (lambda x, axes: (fx.log("x", x), x)[1], lambda s, x, axes: (x, s | {"log": [*s["log"], x]})),
    "draw": (lambda x, axes: (fx.log("keys", jax.random.key_data(fx.next_key())), x)[1], lambda s, x, axes: (x, s)),
}


def all_programs(x, axes):
    return functools.reduce(lambda x, pair: pair[0](x, axes), PROGRAMS.values(), x)


def all_by_hand(state, x, axes):
    for _, by_hand in PROGRAMS.values():
        x, state = by_hand(state, x, axes)
    return x, state


def looped(times):
    def by_hand(f, state, x):
        for _ in range(times):
            x, state = f(state, x)
        return x, state

    return by_hand


def derivative_by_hand(f, state, x):
    y, slope, state = jax.jvp(functools.partial(f, state), (x,), (jnp.ones_like(x),), has_aux=True)
    return y + jnp.sin(slope), state


def gradient_by_hand(f, state, x):
    (y, state), slope = jax.value_and_grad(functools.partial(f, state), has_aux=True)(x)
    return y + jnp.sin(slope), state


def with_slope(y, slope):
    return y + jnp.sin(slope)


def linearized(f, x):
    y, linear = jax.linearize(f, x)
    return with_slope(y, linear(jnp.ones_like(x)))


# name: (under JAX's own transformation, by hand)
TRANSFORMATIONS = {
    "nothing": (lambda f, x: f(x), looped(1)),
    "jit": (lambda f, x: jax.jit(f)(x), looped(1)),
    "checkpoint": (lambda f, x: jax.checkpoint(f)(x), looped(1)),
    "named_call": (lambda f, x: jax.named_call(f, name="block")(x), looped(1)),
    "eval_shape": (lambda f, x: (jax.eval_shape(f, x), f(x))[1], looped(1)),
    "scan": (lambda f, x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0], looped(2)),
    "fori_loop": (lambda f, x: lax.fori_loop(0, 2, lambda _, c: f(c), x), looped(2)),
    "while_loop": (
        lambda f, x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1],
        looped(2),
    ),
    "cond": (lambda f, x: lax.cond(get("n") >= 0, f, lambda x: f(f(x)), x), looped(1)),
    "switch": (lambda f, x: lax.switch(2, [f, jnp.cos, lambda x: f(f(x))], x), looped(2)),
    "grad": (lambda f, x: with_slope(*jax.value_and_grad(f)(x)), gradient_by_hand),
    "jacrev": (lambda f, x: with_slope(*jax.jacrev(lambda x: (f(x),) * 2, has_aux=True)(x)[::-1]), gradient_by_hand),
    "jvp": (lambda f, x: with_slope(*jax.jvp(f, (x,), (jnp.ones_like(x),))), derivative_by_hand),
    "jacfwd": (lambda f, x: with_slope(*jax.jacfwd(lambda x: (f(x),) * 2, has_aux=True)(x)[::-1]), derivative_by_hand),
    "linearize": (linearized, derivative_by_hand),
}
LANES = ["vmap", "shard_map"]
NAMES = [*TRANSFORMATIONS, *LANES]


def transformed(name, f):
    def in_lanes(x, axes):
        axis = f"axis{len(axes)}"
        if name == "vmap":
            return jax.vmap(lambda x: f(x, (*axes, axis)), axis_name=axis)(x * FACTORS).mean()
        mesh, spec = make_mesh(**{axis: 2}), jax.P(axis)
        shard = jax.shard_map(lambda x: f(x[0], (*axes, axis))[None], mesh=mesh, in_specs=spec, out_specs=spec)
        return shard(x * FACTORS).mean()

    return in_lanes if name in LANES else lambda x, axes: TRANSFORMATIONS[name][0](lambda x: f(x, axes), x)


def threaded(name, f):
    def in_lanes(state, x, axes):
        axis, out_axes = f"axis{len(axes)}", (0, dict.fromkeys(STATE) | {"log": 0})
        ys, new = jax.vmap(lambda x: f(state | {"log": []}, x, (*axes, axis)), 0, out_axes, axis)(x * FACTORS)
        return ys.mean(), new | {"log": state["log"] + new["log"]}

    if name in LANES:
        return in_lanes
    return lambda state, x, axes: TRANSFORMATIONS[name][1](lambda state, x: f(state, x, axes), state, x)


def plain_jax_can(outer, inner):
    mixes_lanes = outer in LANES and inner in LANES and "shard_map" in (outer, inner)  # see test_sharding.py
    return not (mixes_lanes or (outer in ("grad", "jacrev") and inner == "while_loop"))


def pairs():
    """The quick run has each transformation alone, inside and outside a `vmap`, and with a quarter of the others."""
    for (i, outer), (j, inner) in itertools.product(enumerate(NAMES), repeat=2):
        is_quick = outer == "nothing" or "vmap" in (outer, inner) or (i + j) % 4 == 0
        if plain_jax_can(outer, inner):
            yield pytest.param(outer, inner, marks=() if is_quick else pytest.mark.sweep)


@pytest.mark.parametrize("outer, inner", list(pairs()))
def test_pair(outer, inner):
    program, by_hand = (
        transformed(outer, transformed(inner, all_programs)),
        threaded(outer, threaded(inner, all_by_hand)),
    )
    g = fx.with_logs(fx.with_state(lambda x: program(x, ())), capacity=32)
    # JAX's checker also fails on the reverse derivative of a hand-threaded shard_map with a collective.
    with jax.check_tracer_leaks(not (inner == "shard_map" and outer in ("grad", "jacrev", "linearize"))):
        (y, state), logs = jax.jit(g)(STATE | {"rng": jax.random.key(0)}, F(0.4))
    want_y, want = jax.jit(lambda x: by_hand(STATE | {"log": []}, x, ()))(F(0.4))
    entries = np.concatenate([np.ravel(entry) for entry in want.pop("log")])
    assert_same((y, fx.split(state, "rng")[1], logs["x"].trim()), (want_y, want, entries), rtol=1e-4, atol=1e-5)
    assert len(np.unique(logs["keys"].trim(), axis=0)) == len(entries)
