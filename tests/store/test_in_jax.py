"""A Store as a pytree, and as something that traced functions close over."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import lax

import effects as fx
from tests.helpers import XS, F, add, assert_same, compilations, get, put, refused, scanned, with_backward

STATE = {"w": XS, "opt": {"count": np.int32(3), "nothing": None}}


def test_it_is_a_pytree_of_its_slots():
    store = fx.Store(STATE)
    assert [path for path, _ in jax.tree.leaves_with_path(store)] == [p for p, _ in jax.tree.leaves_with_path(STATE)]
    assert dict(jax.tree.map(lambda leaf: str(leaf.dtype), store)) == jax.tree.map(lambda leaf: str(leaf.dtype), STATE)
    assert_same(dict(eqx.combine(*eqx.partition(store, eqx.is_inexact_array))), STATE)
    assert_same(jax.grad(lambda store: (store["w"] ** 2).sum())(fx.Store({"w": XS}))["w"], 2 * XS)


def test_a_snapshot_stays_as_it_was_and_takes_its_own_steps():
    store = fx.Store(STATE)
    snapshot = jax.device_get(store)
    store.jit(lambda: add("w", 1))()
    assert type(snapshot["w"]) is np.ndarray
    snapshot.jit(lambda: add("w", 10))()
    assert_same((store["w"], snapshot["w"]), (XS + 1, XS + 10))
    with refused("'w'", "str"):
        jax.tree.map(lambda leaf: "text" if leaf.ndim else leaf, store).jit(lambda: None)()


def through_equinox(store, like, path):
    eqx.tree_serialise_leaves(path / "store.eqx", store)
    return eqx.tree_deserialise_leaves(path / "store.eqx", like)


def through_orbax(store, like, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "store", store)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "store", like)


@pytest.mark.parametrize("save", [through_equinox, through_orbax])
def test_other_libraries_save_it(save, tmp_path):
    restored = save(fx.Store(STATE), jax.tree.map(jnp.zeros_like, fx.Store(STATE)), tmp_path)
    assert_same(restored.jit(lambda: fx.get_states("*"))(), STATE)


def test_as_an_argument_it_is_traced_once_and_cannot_be_changed():
    store = fx.Store({"w": F(1)})
    step, evaluate = store.jit(lambda: add("w", 1)), jax.jit(fx.with_state(lambda: get("w")))
    step(), evaluate(store)
    with compilations() as compiled:
        seen = [(step(), evaluate(store)[0])[1] for _ in range(2)]
    assert (seen, compiled) == ([3, 4], [])
    for change in lambda store: store.update(w=F(5)), lambda store: store.pop("w"):
        with refused("'w'", "Return the new value"):
            jax.jit(change)(store)


def read_in_rule(read):
    f = jax.jit(jax.grad(jax.jit(with_backward(lambda x: x, lambda g: g * read(g)))))
    return lambda x: f(x)


def cached_before(read):
    inner = jax.jit(read)
    inner(F(0))
    return jax.jit(lambda x: inner(x))


def in_one_body(read):
    body = lambda x, _: (read(x), None)
    return lambda x: lax.scan(body, x, length=1)[0]


def in_one_reducer(read):
    reducer = lambda a, b: jnp.maximum(jnp.maximum(a, b), float(read(None)))
    return lambda x: lax.reduce(jnp.stack([x, x]), x, reducer, (0,))


CLOSURES = {
    "jit": jax.jit,
    "filter_jit": eqx.filter_jit,
    "jit of a cached jit": cached_before,
    "scan": in_one_body,
    "jit of scan": lambda read: jax.jit(scanned(read)),
    "cond": lambda read: lambda x: lax.cond(x < 1, read, jnp.sin, x),
    "checkpoint": jax.checkpoint,
    "closure_convert": lambda read: lambda x: jax.closure_convert(read, x)[0](x),
    "reduce": in_one_reducer,
    "a backward rule": read_in_rule,
    "under a handler": lambda read: fx.handle({fx.operation(abs): read})(jax.jit(read)),
    "another store's step": lambda read: fx.Store({"v": F(0)}).jit(lambda x: (put("v", read(x)), get("v"))[1]),
}


@pytest.mark.parametrize("closure", CLOSURES)
def test_a_function_that_closes_over_it_sees_each_change(closure):
    store = fx.Store({"w": F(1)})
    f, step = CLOSURES[closure](lambda _: store["w"]), store.jit(lambda: add("w", 1))
    assert [f(F(0)) for _ in range(12)] == [1] * 12
    step()
    assert f(F(0)) == 2
    store["w"] = F(7)
    assert f(F(0)) == 7


@pytest.mark.parametrize("ask", [len, lambda s: sum(s.values()), lambda s: 1 + ("b" in s), lambda s: 1 + s.get("b", 0)])
def test_a_function_that_closes_over_it_sees_slots_come_and_go(ask):
    store = fx.Store({"a": 1})
    f = jax.jit(lambda: ask(store))
    assert (f(), store.update(b=1), f(), store.pop("b"), f()) == (1, None, 2, 1, 1)


def test_only_the_functions_that_read_a_changed_slot_are_compiled_again():
    store = fx.Store({"w": F(1), "frozen": F(2)})
    step, uses_w, uses_frozen = store.jit(lambda: add("w", 1)), *(jax.jit(lambda n=n: store[n]) for n in store)
    step(), uses_w(), uses_frozen()
    with compilations() as compiled:
        step(), uses_frozen(), step()
    assert compiled == []


def test_what_is_compiled_ahead_of_time_refuses_to_use_a_stale_value():
    store = fx.Store({"w": F(1)})
    compiled = jax.jit(lambda: store["w"]).lower().compile()
    assert compiled() == 1
    store["w"] = F(2)
    with refused("'w'", "argument"):
        compiled()
