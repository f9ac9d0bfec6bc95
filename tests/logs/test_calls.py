import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import effects as fx
from tests.helpers import XS, F, assert_same, refused, repeat, scanned, sharded, tap


def countdown(n, name="n"):
    return lax.while_loop(lambda c: c > 0, lambda c: (fx.log(name, c), c - 1)[1], n)


def test_nested_loops_of_different_lengths_run_in_lockstep():
    def lane(n):
        lax.while_loop(lambda c: c > 0, lambda c: (countdown(c), fx.log("n", -c), c - 1)[2], n)

    starts, want = [2, 0, 3], []
    for outer in range(max(starts)):
        live = [n - outer for n in starts if n > outer]
        want += [n - inner for inner in range(max(live)) for n in live if n > inner] + [-n for n in live]
    for capacity in 20, 5, 0:
        logged = fx.with_logs(jax.vmap(lane), capacity=capacity)(jnp.array(starts))[1]["n"]
        assert (logged.values.tolist(), logged.count) == ((want + [0] * capacity)[:capacity], len(want))


def test_calls_of_different_widths_under_vmap():
    def lane(x):
        lax.scan(
            lambda c, y: (c, (fx.log("v", y), jax.vmap(lambda z: fx.log("v", z))(y + XS[:2]))),
            (),
            x * XS[:2],
            reverse=True,
        )

    assert fx.with_logs(jax.vmap(lane))(F(10) * XS[::2])[1]["v"].tolist() == [
        20,
        60,
        21,
        22,
        61,
        62,
        10,
        30,
        11,
        12,
        31,
        32,
    ]


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_with_different_numbers_of_entries(check_vma):
    f = sharded(lambda n: countdown(n[0])[None], check_vma=check_vma)
    assert fx.with_logs(f, capacity=8)(jnp.array([1, 0, 3, 2]))[1]["n"].trim().tolist() == [1, 3, 2, 2, 1, 1]


def test_memory_is_linear_in_capacity_in_nested_loops(optimised):
    def f(n):
        repeat(lambda: lax.fori_loop(0, n, lambda i, _: (countdown(i), None)[1], None), 10_000)
        repeat(lambda: fx.log("fixed", n), 10_000_000)

    def memory(capacity):
        analysis = jax.jit(fx.with_logs(f, capacity=capacity)).lower(jnp.int32(3)).compile().memory_analysis()
        return analysis.temp_size_in_bytes

    assert memory(10_000) < 11 * memory(1000) < 11 * 100 * 1000


def test_an_unhandled_log_leaves_the_program_unchanged():
    def program(log):
        return str(jax.make_jaxpr(scanned(lambda c: (log("x", c), jnp.sin(c))[1]))(F(1)))

    assert program(fx.log) == program(lambda *_: None)


def test_one_jitted_function_with_and_without_logs_and_scopes():
    f = jax.jit(lambda x: fx.log("x", x))
    assert f(1) is None
    both = fx.with_logs(lambda: (fx.scope("a")(f)(1), fx.scope("b")(f)(2), fx.with_logs(f)(3)[1]))
    (*_, inner), logs = fx.scope("outside")(both)()
    assert (inner, logs) == ({"x": 3}, {"a/x": 1, "b/x": 2})


def test_logs_can_be_differentiated():
    def f(x):
        loop = fx.with_logs(
            scanned(lambda c: (lax.cond(c > 2, lambda: fx.log("c", c), lambda: None), c * x)[1]), capacity=4
        )
        return loop(x)[1]["c"].values.sum()

    assert jax.grad(f)(F(2)) == 2 * 2 + 3 * 2**2


def test_keys_and_pytrees_can_be_logged():
    keys = jax.random.split(jax.random.key(0), 3)
    f = jax.vmap(lambda key, x: lax.cond(x > 1, lambda: fx.log("v", {"key": key, "x": (x,)}), lambda: None))
    logged = fx.with_logs(f, capacity=4)(keys, XS[:3])[1]["v"].trim()
    assert_same((jax.random.key_data(logged["key"]), logged["x"]), (jax.random.key_data(keys[1:]), (XS[1:3],)))


def test_a_pullback_logs_to_the_with_logs_around_it_under_the_scope_of_the_call():
    _, pull = jax.vjp(fx.scope("a")(jax.jit(tap(lambda g: fx.log("g", g)))), F(1))
    assert pull(F(2)) == (2,)
    assert fx.with_logs(pull)(F(3))[1] == {"a/g": 3}


@pytest.mark.parametrize(
    "f, capacity, words",
    [
        (lambda: (fx.log("v", 1), fx.log("v", XS)), None, ["'v'", "two types", "float32[4]"]),
        (lambda: lax.cond(True, lambda: fx.log("v", 1), lambda: fx.log("v", 1.0)), 2, ["'v'", "two types"]),
        (lambda: countdown(3), None, ["'n'", "capacity"]),
        (lambda: fx.log("v", "text"), None, ["'v'", "str"]),
        (lambda: fx.log("v", None), None, ["'v'", "no arrays"]),
        (lambda: fx.log("", 1), None, ["non-empty"]),
        (lambda: None, -1, ["capacity"]),
        (lambda: None, 2.5, ["capacity"]),
        (lambda: None, 2**40, ["capacity", "at most"]),
    ],
)
def test_refusals(f, capacity, words):
    with refused(*words):
        fx.with_logs(f, capacity=capacity)()


def test_trim_refuses_what_it_cannot_give():
    g = fx.with_logs(countdown, capacity=2)
    with refused("'n'", "3 entries", "capacity=2"):
        g(3)[1]["n"].trim()
    with refused("'n'", ".values"):
        jax.jit(lambda n: g(n)[1]["n"].trim())(1)
    with refused("'n'", "batched"):
        jax.vmap(g)(np.arange(2))[1]["n"].trim()


@pytest.mark.parametrize(
    "outer_lanes, steps, want",
    [(1, 2**15 + 1, 2**31 - 1), (3, 2**14, 2**31 - 1), (5, 2**14, 2**31 - 1), (3, 2**13, 3 * 2**29)],
)
def test_a_count_stops_at_the_largest_int32(outer_lanes, steps, want, optimised):
    def lane(steps):
        lax.fori_loop(0, steps, lambda i, _: jax.vmap(lambda: fx.log("i", i), axis_size=2**16)(), None)

    logged = jax.jit(fx.with_logs(jax.vmap(lane), capacity=2))(jnp.full(outer_lanes, steps))[1]["i"]
    assert (logged.values.tolist(), logged.count) == ([0, 0], want)
