"""A step that fails as it runs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import pytest

import effects as fx
from tests.helpers import F, add, get, put, refused


def positive(x):
    if x < 0:
        raise ValueError("bad batch")


def solved(x):
    """Lineax's check is in no jaxpr: it appears as the solve is lowered."""
    return lx.linear_solve(lx.MatrixLinearOperator(jnp.maximum(x, 0)[None, None]), x[None] ** 2).value[0]


FAILURES = {
    "error_if": (lambda x: eqx.error_if(x, x < 0, "bad batch"), "bad batch"),
    "a callback that no slot depends on": (lambda x: (jax.debug.callback(positive, x), x)[1], "bad batch"),
    "a singular matrix": (solved, "non-finite"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_the_error_is_raised_and_the_store_is_as_it_was(failure, standard_promotion, failing_callbacks):
    check, words = FAILURES[failure]
    store = fx.Store({"w": F(1), "n": 0})
    step = store.jit(lambda x: (add("n", 1), put("w", get("w") * check(x))))
    step(F(2)), step(F(2))
    with pytest.raises(Exception, match=words):
        step(F(-1))
    step(F(2))
    assert dict(store) == {"w": 8, "n": 3}


@pytest.mark.parametrize("option, bad", [(jax.debug_nans, -1.0), (jax.debug_infs, 0.0)])
def test_debugging_can_be_turned_on_in_mid_run(option, bad):
    store = fx.Store({"w": F(1)})
    step = store.jit(lambda x: put("w", get("w") / jnp.sqrt(x)))
    step(F(0.25)), step(F(0.25))
    with option(True), pytest.raises(FloatingPointError):
        step(F(bad))
    assert store["w"] == 4


def test_running_out_of_memory_is_raised_and_a_lost_slot_names_the_cause():
    def huge(x):
        row = x * jnp.arange(2**23, dtype=F)
        add("w", jnp.sort(row[:, None] * row[None], axis=0)[5, 5])

    store = fx.Store({"w": F(1), "kept": F(2)})
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        store.jit(huge)(F(1))
    with refused("'w'", "RESOURCE_EXHAUSTED"):
        store["w"]
    store["w"] = store["kept"]
    assert store.jit(lambda: get("w"))() == 2


@pytest.mark.parametrize("use", [lambda: get("w"), lambda: add("w", 1), None], ids=["read", "write", "look"])
def test_donating_a_store_consumes_it(use):
    store = fx.Store({"w": jnp.ones(2)})
    _, new = jax.jit(fx.with_state(lambda: add("w", 1)), donate_argnums=0)(store)
    assert new["w"].tolist() == [2, 2]
    with refused("'w'", "donated"):
        store.jit(use)() if use else store["w"]
