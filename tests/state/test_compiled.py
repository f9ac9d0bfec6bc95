"""`g.jit`, against `jax.jit(g)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import effects as fx
from tests.helpers import XS, F, add, assert_same, compilations, get, make_mesh, put, refused


def fresh():
    return {"w": jnp.asarray(XS), "pair": {"n": jnp.zeros((), F)}, "sum": jnp.zeros(4, F), "unused": jnp.ones(2, F)}


def f(x, count=False):
    """What it touches depends on a shape, a static argument and the handlers."""
    if count:
        put("pair", {"n": get("pair")["n"] + 1})
    if x.ndim:
        add("sum", x)
    return x * get("w")


def test_each_call_gets_back_only_what_it_writes():
    g, state = fx.with_state(f), fresh()
    step, frozen = g.jit(static_argnames="count"), fx.handle({fx.add_state: lambda *_: None})
    cases = [(step, F(2), False, []), (step, XS, False, ["sum"]), (step, XS, True, ["pair", "sum"])]
    cases += [(frozen(step), XS, True, ["pair"])]
    for call, x, count, written in cases:
        y, new = call(state, x, count=count)
        assert_same(
            (y, {name: new[name] for name in written}), (x * XS, fx.split(g(state, x, count)[1], (*written,))[0])
        )
        assert [name for name in new if new[name] is not state[name]] == written
    with compilations() as compiled:
        [call(state, x, count=count) for call, x, count, _ in cases]
    assert compiled == []


def test_a_slot_that_was_not_touched_may_change_its_type():
    step = fx.with_state(lambda x: get("a") if x.ndim else x).jit()
    assert step({"a": F(0)}, F(1))[0] == 1
    assert_same(step({"a": XS}, XS)[0], XS)
    with refused("'a'", "str"):
        step({"a": "text"}, XS[:2])


def test_state_as_people_hold_it(tmp_path):
    step = fx.with_state(lambda: (add("n", 1), get("w"))[1]).jit()
    np.savez(tmp_path / "state.npz", w=XS, n=np.int32(1))
    with np.load(tmp_path / "state.npz") as saved:
        for state in saved, {"n": 1, "w": XS}, fx.Store({"w": XS, "n": 1}):
            assert_same(step(state), (XS, {"n": 2, "w": XS}))
    with refused("names", "3"):
        step({3: 1})
    with refused("static"):
        fx.with_state(f).jit(static_argnums=0)


@pytest.mark.parametrize("by_name", [False, True])
def test_shardings_are_as_for_jit(by_name):
    mesh = make_mesh()
    rows, whole = jax.NamedSharding(mesh, jax.P("d")), jax.NamedSharding(mesh, jax.P())
    of_state = fx.match(fresh(), {("w", "sum"): rows, "*": whole}) if by_name else whole
    g, options = fx.with_state(f), {"in_shardings": (of_state, whole), "out_shardings": (rows, of_state)}
    (y, new), (want, wanted) = (step(fresh(), XS) for step in (g.jit(**options), jax.jit(g, **options)))
    assert (y.sharding, new["sum"].sharding) == (want.sharding, wanted["sum"].sharding)


def test_a_large_slot_that_is_overwritten_is_donated():
    state = {"cache": jnp.zeros(2**19, F), "w": jnp.ones((), F)}
    fx.with_state(lambda: put("cache", jnp.full(2**19, get("w")))).jit(donate_argnums=0)(state)
    assert [value.is_deleted() for value in state.values()] == [True, False]


def test_under_disable_jit_and_transformations():
    g = fx.with_state(lambda x: f(x, count=True))
    with jax.disable_jit():
        assert_same(g.jit()(fresh(), XS), g(fresh(), XS))
    slopes = [jax.jacrev(step)(fresh(), XS) for step in (g.jit(), g)]
    assert_same(*slopes)
