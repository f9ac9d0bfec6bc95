"""Each way that entries are stored on their way out gives what a Python list would hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import jit, lax, vmap

import effects as fx
from tests.helpers import F, assert_same, equations


def padded(entries, capacity):
    return np.append(np.asarray(entries, "f4"), np.zeros(capacity, "f4"))[:capacity]


def check(f, xs, entries, capacity):
    log = jit(fx.with_logs(f, capacity=capacity))(xs)[1]["x"]
    assert_same((log.values, log.count), (padded(entries, capacity), len(entries)))


def if_large(x):
    lax.cond(x > 0.7, lambda: fx.log("x", x), lambda: None)


def each(f):
    return lambda xs: lax.map(f, xs)


@pytest.mark.parametrize("steps, lanes, capacity", [(5, 3, 20), (5, 3, 0), (9000, 2, 7), (3, 9000, 7), (9000, 2, 8000)])
@pytest.mark.parametrize("f", [each(vmap(if_large)), vmap(each(if_large), 1)], ids=["scan(vmap)", "vmap(scan)"])
def test_rare_entries(f, steps, lanes, capacity):
    xs = np.random.default_rng(0).random((steps, lanes), "f4")
    check(f, xs, xs[xs > 0.7], capacity)


def test_rare_entries_are_not_sorted():
    jaxpr = jax.make_jaxpr(fx.with_logs(vmap(each(if_large)), capacity=9))(np.ones((4, 50), "f4"))
    assert "sort" not in {eqn.primitive.name for eqn in equations(jaxpr)}


@pytest.mark.parametrize("branches", [3, 12])
def test_branches_come_in_order(branches):
    xs = np.random.default_rng(1).integers(0, branches, 20).astype("f4")
    one = lambda x: lax.switch(x.astype(int), [lambda k=k: fx.log("x", F(k)) for k in range(branches)])
    check(vmap(one), xs, np.sort(xs), 32)


def count_down(n, body):
    lax.while_loop(lambda n: n > 0, lambda n: (body(n), n - 1)[1], n)


def record(n):
    fx.log("x", n)


def down(n):
    return range(int(n), 0, -1)


@pytest.mark.parametrize("capacity", [5, 150, 3000])
def test_nested_loops(capacity):
    def f(n):
        count_down(n, lambda i: (count_down(i, lambda j: count_down(j % 3, record)), count_down(2 * i, record)))

    entries = [k for i in down(20) for k in [*(k for j in down(i) for k in down(j % 3)), *down(2 * i)]]
    check(f, F(20), entries, capacity)


@pytest.mark.parametrize("capacity", [5, 300])
def test_lanes_between_and_around_nested_loops(capacity):
    def f(n):
        count_down(n, lambda i: vmap(lambda k: count_down(i + k, lambda j: vmap(record)(jnp.stack([j, -j]))))(ks))

    ks, starts = np.array([0, 2], "f4"), np.array([2, 3], "f4")
    steps = [(n - a, n - a + k - b) for a in range(3) for b in range(5) for n in starts for k in ks]
    check(vmap(f), starts, [sign * j for i, j in steps if i > 0 and j > 0 for sign in (1, -1)], capacity)


def test_derivatives_of_entries_from_nested_loops():
    def total(x):
        f = lambda: lax.map(lambda n: count_down(n, lambda j: record(j * x * x)), jnp.arange(4, dtype=F))
        return fx.with_logs(f, capacity=400)()[1]["x"].values.sum()

    assert_same(jax.jvp(total, (F(3),), (F(1),)), (90.0, 60.0))


def test_gradient_of_rare_entries():
    xs = np.random.default_rng(2).random((4, 5), "f4")
    total = lambda xs: (fx.with_logs(vmap(each(if_large)), capacity=20)(xs)[1]["x"].values ** 2).sum()
    assert_same(jax.grad(total)(xs), np.where(xs > 0.7, 2 * xs, 0))
