"""The compiled program is the hand-threaded one, and nothing is traced or compiled more often than it must be."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import effects as fx

from .helpers import (
    XS,
    F,
    add,
    compilations,
    equations,
    get,
    put,
    repeat,
    scanned,
    seeded,
    sharded,
    tick,
    with_backward,
)

STATE = {"w": np.ones((64, 64), "f4"), "mean": np.zeros(64, "f4"), "n": np.int32(0), "idle": np.ones(9, "f4")}
X = np.ones((32, 64), "f4")


def layer(x):
    y = jnp.tanh(x @ get("w"))
    put("mean", 0.9 * get("mean") + y.mean(0))
    return tick(y)


def layer_by_hand(w, carry):
    x, mean, n = carry
    y = jnp.tanh(x @ w)
    return y, 0.9 * mean + y.mean(0), n + 1


WRAPPERS = {
    "bare": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: scanned(f, 5),
    "scan of checkpoint": lambda f: scanned(jax.checkpoint(f), 5),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_flops_and_memory_equal_the_hand_threaded_programs(wrap, optimised):
    def by_hand(state, x):
        def loss(w):
            y, mean, n = wrap(functools.partial(layer_by_hand, w))((x, state["mean"], state["n"]))
            return y.sum(), (mean, n)

        (value, (mean, n)), grad = jax.value_and_grad(loss, has_aux=True)(state["w"])
        return (value, {"w": grad}), state | {"mean": mean, "n": n}

    ours = fx.with_state(fx.value_and_grad(lambda x: wrap(layer)(x).sum(), wrt="w"))
    got, want = (jax.jit(f).lower(STATE, X).compile() for f in (ours, by_hand))
    assert got.cost_analysis()["flops"] == want.cost_analysis()["flops"]
    assert got.memory_analysis().temp_size_in_bytes <= want.memory_analysis().temp_size_in_bytes


def test_only_jaxs_own_primitives_are_left():
    def f(x):
        custom = with_backward(lambda x: (put("mean", x[0]), x)[1], lambda g: g)
        return jax.grad(lambda x: scanned(custom)(layer(x)).sum() + repeat(fx.next_key, 2).size)(x)

    jaxpr = jax.make_jaxpr(fx.with_logs(fx.with_state(f)))(STATE | seeded(), X)
    jaxs = {
        value for value in vars(jax.extend.core.primitives).values() if isinstance(value, jax.extend.core.Primitive)
    }
    assert not jaxpr.effects
    assert {eqn.primitive.name for eqn in equations(jaxpr) if eqn.primitive not in jaxs} <= {
        "stop_gradient",
        "random_unwrap",
        "random_wrap",
        "one_minus_square",
    }


def test_a_loop_carries_only_what_it_changes():
    def f():
        lax.while_loop(lambda _: get("n") < get("idle")[0].astype(int), tick, None)

    (loop,) = (eqn for eqn in jax.make_jaxpr(fx.with_state(f))(STATE | {"n": 0}).eqns if eqn.primitive.name == "while")
    assert (len(loop.invars), len(loop.outvars)) == (2, 1)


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


def test_names_and_policies_survive():
    policy = jax.checkpoint_policies.dots_saveable

    def block(x):
        with jax.named_scope("inner_name"):
            return layer(x)

    g = fx.with_state(jax.named_scope("outer_name")(scanned(jax.checkpoint(jax.jit(block), policy=policy))))
    found = {eqn.primitive.name: eqn for eqn in equations(jax.make_jaxpr(g)(STATE, X))}
    assert (found["remat2"].params["policy"], found["jit"].params["name"]) == (policy, "block")
    text = jax.jit(g).lower(STATE, X).compile().as_text()
    assert any(all(word in line for word in ("outer_name", "inner_name", "tanh")) for line in text.splitlines())
