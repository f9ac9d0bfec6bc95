"""Logs whose number of entries depends on data, beside a buffer filled by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, vmap

import effects as fx

from .timing import print_ratios

#: name: (steps, lanes, capacity). For nested loops, the steps are those of the outer one.
SIZES = {"100 steps x 64 lanes": (100, 64, 256), "2,000 steps x 1,024 lanes": (2000, 1024, 32_768)}
RARE = 0.99


def step(total, x):
    total += x
    lax.cond(x > RARE, lambda: fx.log("total", total), lambda: None)
    return jnp.where(x > RARE, 0, total), None


def scan_of_vmap(xs):
    return lax.scan(vmap(step), jnp.zeros(xs.shape[1]), xs)


def vmap_of_scan(xs):
    return vmap(lambda xs: lax.scan(step, jnp.zeros(()), xs), 1)(xs)


def appended(buffer, count, values, mask):
    places = jnp.where(mask, count + jnp.cumsum(mask) - 1, len(buffer))
    return buffer.at[places].set(values, mode="drop"), count + mask.sum()


def appended_in_each_step(capacity, xs):
    def step(carry, x):
        total = carry[0] + x
        return (jnp.where(x > RARE, 0, total), appended(*carry[1], total, x > RARE)), None

    return lax.scan(step, (jnp.zeros(xs.shape[1]), (jnp.zeros(capacity), 0)), xs)[0][1]


def appended_at_the_end(capacity, xs):
    _, totals = lax.scan(lambda total, x: (jnp.where(x > RARE, 0, total + x), total + x), jnp.zeros(xs.shape[1]), xs)
    return appended(jnp.zeros(capacity), 0, totals.ravel(), (xs > RARE).ravel())


def nested_loops(xs, record, carry):
    """Halves each of the first column until it is small: a few inner steps in each outer one."""

    def halve(inner):
        return inner[0] / 2, record(inner[1], inner[0])

    def advance(outer):
        return outer[0] + 1, lax.while_loop(lambda inner: inner[0] > 0.01, halve, (xs[outer[0], 0], outer[1]))[1]

    return lax.while_loop(lambda outer: (outer[0] < len(xs)) & (xs[outer[0], 0] < 2), advance, (0, carry))[1]


def nested_logged(xs):
    return nested_loops(xs, lambda _, x: fx.log("total", x), None)


def nested_by_hand(capacity, xs):
    return nested_loops(xs, lambda log, x: (log[0].at[log[1]].set(x), log[1] + 1), (jnp.zeros(capacity), 0))


def pair(program, by_hand, steps, lanes, capacity):
    def ours(xs):
        log = fx.with_logs(program, capacity=capacity)(xs)[1]["total"]
        return log.values, log.count

    xs = jnp.asarray(np.random.default_rng(0).random((steps, lanes)))
    return functools.partial(jax.jit(ours), xs), functools.partial(jax.jit(functools.partial(by_hand, capacity)), xs)


PROGRAMS = {
    "`scan(vmap(cond))`": (scan_of_vmap, appended_in_each_step),
    "`vmap(scan(cond))`": (vmap_of_scan, appended_at_the_end),
    "nested `while_loop`s": (nested_logged, nested_by_hand),
}


def rare_logs():
    print_ratios("Rare logs", {name: functools.partial(pair, *case) for name, case in PROGRAMS.items()}, SIZES)
