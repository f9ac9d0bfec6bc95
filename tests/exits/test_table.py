"""A throw under each transformation and each pair of them, against Python's `raise` and `except`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import effects as fx
from tests.constructs.test_pairs import TRANSFORMATIONS, plain_jax_can, with_slope
from tests.helpers import F, add, assert_same, get, tick

STEPS = {"scan": 2, "fori_loop": 2, "while_loop": 2, "switch": 2}
DERIVATIVES = ("grad", "jacrev", "jvp", "jacfwd", "linearize")


def program(x, stop_at):
    fx.log("x", x)
    tick()
    fx.throw("stop", x**3, when=get("n") == stop_at)
    add("after", 1)
    return jnp.sin(x) * get("weight")


class Stop(Exception):
    pass


class InPython:
    """Runs eagerly, so that `if` works. Only the derivatives are JAX's."""

    def __init__(self, stop_at):
        self.stop_at, self.n, self.after, self.log = stop_at, 0, 0, []

    def program(self, x):
        self.log.append(float(jax.lax.stop_gradient(x)))
        self.n += 1
        if self.n == self.stop_at:
            raise Stop(x**3)
        self.after += 1
        return jnp.sin(x) * F(0.7)

    def transformed(self, name, f):
        def differentiated(x):
            try:
                return with_slope(*jax.jvp(f, (x,), (jnp.ones_like(x),)))
            except Stop as stop:
                raise Stop(stop.args[0].primal) from None

        def repeated(x):
            for _ in range(STEPS.get(name, 1)):
                x = f(x)
            return x

        return differentiated if name in DERIVATIVES else repeated

    def caught(self, f):
        def function(x):
            try:
                return f(x)
            except Stop as stop:
                return -stop.args[0]

        return function


def cases():
    """The quick run has each transformation alone, and a few pairs."""
    for (i, outer), (j, inner) in itertools.product(enumerate(TRANSFORMATIONS), repeat=2):
        for catch in ("outside", "between") if plain_jax_can(outer, inner) else ():
            is_quick = (outer == "nothing" and catch == "outside") or (i + 3 * j + (catch == "between")) % 23 == 0
            yield pytest.param(outer, inner, catch, marks=() if is_quick else pytest.mark.sweep)


def arranged(outer, inner, catch, transformed, caught, f):
    f = transformed(inner, f)
    return caught(transformed(outer, f)) if catch == "outside" else transformed(outer, caught(f))


@pytest.mark.parametrize("outer, inner, catch", list(cases()))
def test_pair(outer, inner, catch):
    def ours(x, stop_at):
        def transformed(name, f):
            return lambda x: TRANSFORMATIONS[name][0](f, x)

        caught = lambda f: fx.catch(f, {"stop": jnp.negative})
        return arranged(outer, inner, catch, transformed, caught, lambda x: program(x, stop_at))(x)

    g = jax.jit(fx.with_logs(fx.with_state(ours), capacity=4))
    for stop_at in range(5):
        python = InPython(stop_at)
        want = arranged(outer, inner, catch, python.transformed, python.caught, python.program)(jnp.asarray(F(0.4)))
        (y, state), logs = g({"n": 0, "after": 0, "weight": F(0.7)}, F(0.4), stop_at)
        assert (state["n"], state["after"]) == (python.n, python.after)
        assert_same((y, logs["x"].trim()), (want, np.array(python.log, "f4")), rtol=1e-4)
