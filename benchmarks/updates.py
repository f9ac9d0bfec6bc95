"""Indexed updates from lanes, beside one scatter written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, vmap

import effects as fx

from .timing import print_ratios

#: name: (lanes, rows of the table, columns)
SIZES = {"256 lanes, 64 x 8 table": (256, 64, 8), "4,096 lanes, 16,384 x 64 table": (4096, 16_384, 64)}
STEPS = 16


def add(place, x):
    fx.add_state("table", x, at=place)


def add_if_positive(place, x):
    lax.cond(x[0] > 0, add, lambda *_: None, place, x)


def each(f):
    return lambda *xs: lax.scan(lambda _, x: (None, f(*x)), None, xs)


def added(table, places, xs):
    return table.at[places].add(xs)


def added_if_positive(table, places, xs):
    return table.at[jnp.where(xs[:, 0] > 0, places, len(table))].add(xs, mode="drop")


def added_in_steps(table, places, xs):
    return lax.scan(lambda table, x: (added(table, *x), None), table, (places, xs))[0]


def add_doubled(place, x):
    add(place, 2 * x)


def stacked_then_added(table, places, xs):
    _, doubled = vmap(each(lambda x: 2 * x), 1, 1)(xs)
    return table.at[places].add(doubled)


def set_by_highest_lane(table, places, xs):
    lanes = jnp.arange(len(places))
    winner = jnp.zeros(len(table), lanes.dtype).at[places].max(lanes)
    return table.at[jnp.where(winner[places] == lanes, places, len(table))].set(xs, mode="drop")


def pair(program, by_hand, steps, lanes, rows, columns):
    rng = np.random.default_rng(0)
    places, xs = rng.integers(0, rows, (*steps, lanes)), rng.normal(size=(*steps, lanes, columns))
    args = jnp.zeros((rows, columns)), jnp.asarray(places), jnp.asarray(xs)
    ours = jax.jit(lambda table, *args: fx.with_state(program)({"table": table}, *args)[1]["table"])
    return functools.partial(ours, *args), functools.partial(jax.jit(by_hand), *args)


PROGRAMS = {
    "add, `vmap`": (vmap(add), added, ()),
    "add, `vmap(jit)`": (vmap(jax.jit(add)), added, ()),
    "add, `vmap(cond)`": (vmap(add_if_positive), added_if_positive, ()),
    "max, `vmap`": (vmap(lambda i, x: fx.max_state("table", x, at=i)), lambda t, i, x: t.at[i].max(x), ()),
    "add, `scan(vmap)`": (each(vmap(add)), added_in_steps, (STEPS,)),
    "add, `vmap(scan)`": (vmap(each(add_doubled), 1), stacked_then_added, (STEPS,)),
    "the same, against `scan(vmap)` by hand": (vmap(each(add), 1), added_in_steps, (STEPS,)),
    "set, `vmap`": (vmap(lambda i, x: fx.set_state("table", x, at=i)), set_by_highest_lane, ()),
}


def updates():
    print_ratios("Indexed updates", {name: functools.partial(pair, *case) for name, case in PROGRAMS.items()}, SIZES)
