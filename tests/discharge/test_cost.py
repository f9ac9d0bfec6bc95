"""The compiled program is the hand-threaded one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import effects as fx
from tests.helpers import (
    equations,
    get,
    is_on,
    put,
    repeat,
    scanned,
    seeded,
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
        "call_hi_primitive",
    }


def test_a_loop_carries_only_what_it_changes():
    def f():
        lax.while_loop(lambda _: get("n") < get("idle")[0].astype(int), tick, None)

    (loop,) = (eqn for eqn in jax.make_jaxpr(fx.with_state(f))(STATE | {"n": 0}).eqns if eqn.primitive.name == "while")
    assert (len(loop.invars), len(loop.outvars)) == (2, 1)


def test_names_and_policies_survive():
    policy = jax.checkpoint_policies.dots_saveable

    def block(x):
        with jax.named_scope("inner_name"):
            return layer(x)

    g = fx.with_state(jax.named_scope("outer_name")(scanned(jax.checkpoint(jax.jit(block), policy=policy))))
    found = {eqn.primitive.name: eqn for eqn in equations(jax.make_jaxpr(g)(STATE, X))}
    if is_on("jax_remat3"):
        remat = found["call_hi_primitive"].params["_prim"].params
        found |= {eqn.primitive.name: eqn for eqn in equations(remat["jaxpr"])}
    else:
        remat = found["remat2"].params
    assert (remat["policy"], found["jit"].params["name"]) == (policy, "block")
    text = jax.jit(g).lower(STATE, X).compile().as_text()
    assert any(all(word in line for word in ("outer_name", "inner_name", "tanh")) for line in text.splitlines())
