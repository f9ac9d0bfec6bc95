"""Solves with effects beside the same state carried by hand."""

import functools

import diffrax
import jax
import jax.numpy as jnp
from equinox import internal as eqxi

import effects as fx

from .timing import per_call, print_table

#: name: (lanes, width)
SIZES = {"8 x 4": (8, 4), "64 x 32": (64, 32), "64 x 256": (64, 256)}
STEP = 1 / 64


def field_with_effects(y):
    v = jnp.tanh(y @ fx.get_state("w"))
    fx.add_state("evaluations", 1)
    fx.add_state("kinetic", jnp.sum(v**2))
    return v


def with_effects(solve):
    def loss(w, ys, ends):
        def total():
            return jax.vmap(solve)(ys, ends).sum() + fx.get_state("kinetic")

        value, state = fx.with_state(total)({"w": w, "evaluations": 0, "kinetic": 0.0})
        return value, state["evaluations"]

    return loss


def by_hand(solve):
    def loss(w, ys, ends):
        ys, evaluations, kinetic = jax.vmap(functools.partial(solve, w))(ys, ends)
        return ys.sum() + kinetic.sum(), evaluations.sum()

    return loss


def until(end, step, carry):
    return eqxi.while_loop(
        lambda c: c[0] < end, lambda c: (c[0] + STEP, step(c[1])), (0.0, carry), kind="checkpointed", max_steps=64
    )[1]


def loop_with_effects(y, end):
    return until(end, lambda y: y + STEP * field_with_effects(y), y)


def loop_by_hand(w, y, end):
    def step(carry):
        y, evaluations, kinetic = carry
        v = jnp.tanh(y @ w)
        return y + STEP * v, evaluations + 1, kinetic + jnp.sum(v**2)

    return until(end, step, (y, 0, 0.0))


def heun(field, y0, end):
    term = diffrax.ODETerm(lambda t, y, _: field(y))
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, end, STEP, y0, max_steps=64)


def diffrax_with_effects(y, end):
    return heun(field_with_effects, y, end).ys[0]


def diffrax_by_hand(w, y, end):
    """The sum rides along as one more component of the solution. Heun weights each of its two stages by STEP / 2."""

    def field(y):
        v = jnp.tanh(y[0] @ w)
        return v, jnp.sum(v**2) * 2 / STEP

    solution = heun(field, (y, 0.0), end)
    return solution.ys[0][0], 2 * solution.stats["num_steps"], solution.ys[1][0]


LOSSES = {
    "Equinox's loop": (with_effects(loop_with_effects), by_hand(loop_by_hand)),
    "Diffrax": (with_effects(diffrax_with_effects), by_hand(diffrax_by_hand)),
}


def ratios(lanes, width):
    w = jax.random.normal(jax.random.key(0), (width, width)) / width**0.5
    args = w, jnp.ones((lanes, width)), STEP * (1 + jnp.arange(lanes) * 63 // lanes)
    found = {}
    for name, losses in LOSSES.items():
        for mode, transform in ("value", lambda f: f), ("gradient", functools.partial(jax.grad, has_aux=True)):
            calls = [functools.partial(jax.jit(transform(loss)), *args) for loss in losses]
            assert all(
                jax.tree.leaves(jax.tree.map(lambda a, b: jnp.allclose(a, b, 1e-2, 1e-2), calls[0](), calls[1]()))
            )
            times = per_call(dict(enumerate(calls)))
            found[f"{name}, {mode}"] = times[0] / times[1]
    return found


def solvers():
    print_table("Lanes x width", {name: ratios(*size) for name, size in SIZES.items()}, "time over that by hand", 1)
