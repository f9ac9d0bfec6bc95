"""Patterns under `.init`, `init` functions that use axis names, and `init_from`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import effects as fx
from tests.helpers import XS, F, add, assert_same, get, put, refused, scanned, sharded

KEY = jax.random.key(0)
OPTIMISER = optax.adam(0.1)


def init(f, *args):
    return fx.with_state(f).init(KEY, *args)


def normal(key):
    return jax.random.normal(key, (4,), F)


def loss(x):
    add("calls", 1, init=0)
    return jnp.sum((fx.param("w", normal) * x - fx.param("b", jnp.zeros(4, F))) ** 2)


def step(x, *, optimiser_first=False):
    def moments():
        params = fx.get_states("params/*")
        return get("moments", init=lambda _: OPTIMISER.init(params))

    early = optimiser_first and moments()
    _, grads = fx.value_and_grad(loss)(x)
    updates, new = OPTIMISER.update(grads, early or moments())
    fx.set_states(optax.apply_updates(fx.get_states("params/*"), updates) | {"moments": new})
    return x


@pytest.mark.parametrize("optimiser_first", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, scanned])
def test_one_init_makes_a_model_and_its_optimiser(wrap, optimiser_first, standard_promotion):
    model = init(loss, XS)
    state = init(wrap(lambda x: step(x, optimiser_first=optimiser_first)), jax.ShapeDtypeStruct((4,), F))
    assert_same(state, model | {"moments": OPTIMISER.init(fx.split(model, "params/*")[0])})


def test_a_pattern_sees_the_initial_values_of_later_slots():
    def f(x):
        get("target", init=fx.get_states("params/*"))
        loss(x)

    state = init(f, XS)
    assert_same(state["target"], fx.split(init(loss, XS), "params/*")[0])
    assert state["target"]["params/w"] is not state["params/w"]


def test_an_error_of_the_users_own_is_not_hidden_by_a_second_trace():
    with pytest.raises(ZeroDivisionError):
        init(lambda x: (fx.get_states("params/*"), loss(x), 1 / 0), XS)


def test_patterns_that_feed_on_themselves_are_refused():
    with refused("'params/sum'", "its own value"):
        init(lambda: fx.param("sum", sum(fx.get_states("params/*").values(), start=jnp.ones((), F))))
    with refused("makes more that match"):
        init(lambda: [get(f"{name}/next", init=0) for name in ["a", *fx.get_states("a*")]])


def test_a_pattern_that_was_meant_for_the_scope(run):
    state = {"params/net/w": F(1)}
    with refused("'params/net/w*'"):
        run(fx.scope("net")(lambda: fx.get_states(("cache", "params/w*"))), state)
    with refused("'params/net/w'"):
        run(fx.scope("net")(lambda: fx.lift(lambda: fx.param("w", 0), wrt="params/w")[1]), state)
    assert run(fx.scope("net")(lambda: fx.get_states("cache")), state)[0] == {}


@pytest.mark.parametrize("lanes", [lambda f: jax.vmap(jax.jit(f), axis_name="d"), sharded])
def test_an_init_function_may_communicate_what_depends_on_its_key(lanes):
    def f(x):
        return x * fx.param("w", lambda key: lax.pmax(normal(key) * x.sum(), "d")).sum()

    plain = init(lambda: fx.param("w", normal))["params/w"]
    assert_same(init(lanes(f), XS)["params/w"], np.outer(XS, plain).max(0))


def test_an_init_function_gets_the_same_keys_with_or_without_axis_names():
    def stack(init_function):
        def layers(x):
            return fx.scan(lambda x, _: (x, fx.param("w", init_function)), x, length=3, state_axes={"*": 1})[0]

        return init(fx.vmap(layers, state_axes={"*": 0}, axis_name="i"), XS[:2])["params/w"]

    assert_same(stack(lambda key: normal(key) + 0 * lax.axis_index("i").astype(F)), stack(normal))


def test_init_from_computes_only_what_is_missing():
    def f():
        w = fx.param("w", lambda key: jax.random.normal(key, (7, 11), F))
        get("norm", init=lambda _: w.max())

    saved = {"params/w": jnp.arange(77, dtype=F).reshape(7, 11), "note": "text"}
    state = fx.with_state(f).init_from(saved, new="norm")(None)  # computing `w` would need a key
    assert (state["norm"], state["note"]) == (76, "text")
    assert state["params/w"] is saved["params/w"] and list(saved) == ["params/w", "note"]


def test_init_from_takes_numbers_and_numpy_arrays():
    saved = {"params/w": np.ones(4, "f4"), "calls": 7, "rate": 1}
    g = fx.with_state(lambda x: loss(x) * get("rate", init=F(0.5)))
    state = g.init_from(saved, new="params/b")(None, XS)
    assert_same(g(state, XS), (F(30), state | {"calls": 8, "rate": F(1)}))


def test_one_refusal_lists_every_problem():
    def f(x):
        for layer in range(40):
            fx.param(f"layer{layer}/kernel", x)
        put("last", x)
        add("count", F(0.5))
        get("text", init=0)
        get("needed")

    saved = {f"params/layer_{layer}/kernel": XS for layer in range(40)} | {
        "last": XS[:2],
        "count": np.int32(0),
        "text": "a",
    }
    pairs = [
        f"'params/layer{n}/kernel' is missing. The nearest unused name is 'params/layer_{n}/kernel'" for n in range(40)
    ]
    misfits = ["'last' is saved as float32[2]", "'count' is saved as int32[]", "'text' is saved as str"]
    with refused(*pairs, *misfits, "'needed' is missing"):
        fx.with_state(f).init_from(saved)(KEY, XS)
