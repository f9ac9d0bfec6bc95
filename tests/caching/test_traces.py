"""Nothing is traced or compiled more often than it must be."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import effects as fx
from tests.helpers import (
    XS,
    F,
    add,
    compilations,
    equations,
    get,
    put,
    scanned,
    seeded,
    sharded,
    tick,
)


def counted(f):
    def wrapper(x):
        wrapper.calls += 1
        return f(x)

    wrapper.calls = 0
    return wrapper


def in_scopes(block, names="abcd"):
    return lambda x: functools.reduce(lambda x, name: fx.scope(name)(block)(x), names, x)


def test_a_jitted_block_is_traced_once_for_all_scopes_that_look_alike(run):
    body = counted(lambda x: (add("/calls", 1), put("v", x), x * fx.param("w", 0))[2])
    state = {"calls": 0} | {f"params/{n}/w": F(i + 2) for i, n in enumerate("abcd")} | {f"{n}/v": F(0) for n in "abcd"}
    y, new = run(in_scopes(jax.jit(body)), state, F(1))
    assert (y, new["calls"], [new[f"{n}/v"] for n in "abcd"], body.calls) == (120, 4, [1, 2, 6, 24], 1)


@pytest.mark.parametrize("inner_first", [False, True])
def test_a_block_that_knows_its_scope_is_not_shared(inner_first):
    inner = fx.scope("x")(jax.jit(lambda x: 10 * x + ord(fx.current_scope()[0]) - ord("a")))
    if inner_first:
        fx.scope("a")(inner)(1)
    assert in_scopes(jax.jit(inner))(1) == 10123


def test_an_absolute_name_may_be_one_of_the_scopes_own(run):
    block = jax.jit(lambda x: (tick(name="/b/n"), tick(x))[1])
    assert run(in_scopes(block, "ab"), {"a/n": 0, "b/n": 0}, 1)[1] == {"a/n": 1, "b/n": 3}


def test_a_cached_closure_conversion_follows_the_scope(run):
    def f(x):
        return tick(x)

    convert = lambda x: jax.closure_convert(f, x)[0](x)
    assert run(in_scopes(convert, "aab"), {"a/n": 0, "b/n": 0}, F(1))[1] == {"a/n": 2, "b/n": 1}


def test_nesting_traces_the_python_once_and_each_level_a_few_times():
    body = f = counted(lambda x: (add("s", x), tick(jnp.sin(x)))[1])
    for wrap in [jax.jit, scanned, jax.checkpoint, lambda f: lambda x: lax.cond(x > 0, f, jnp.cos, x)] * 3:
        f = wrap(f)
    jaxpr = jax.make_jaxpr(fx.with_state(f))({"n": 0, "s": F(0)}, F(1))
    assert (body.calls, len(list(equations(jaxpr))) < 60) == (1, True)


def stack_step(x, _):
    return x * get("v"), None


def loop_step(x, _):
    return tick(x), fx.log("x", x)


def go_on(x):
    add("n", 1)
    return x.sum() < 0


def double(x):
    return x * fx.nn.dropout(x, 0.5, training=True)


def test_a_second_eager_call_compiles_nothing():
    block, remat, shards = jax.jit(tick), jax.checkpoint(double), jax.jit(sharded(double))

    @fx.with_state
    def f(x):
        x = lax.scan(loop_step, fx.nn.linear(remat(block(x)), 4, name="a"), length=2)[0]
        x = lax.while_loop(go_on, jnp.abs, lax.cond(x[0] > 0, double, jnp.cos, x))
        return shards(fx.scan(stack_step, x, length=4, state_axes={"v": 0})[0])

    g = fx.with_logs(f)
    state = seeded() | {"n": np.int32(0), "v": XS, "params/a/w": np.eye(4, dtype="f4"), "params/a/b": XS}
    g(state, XS)
    with compilations() as compiled:
        g(state, XS)
    assert compiled == []
