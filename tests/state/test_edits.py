"""A container that is read from a slot is a copy. An edit to it is written back or refused, and never lost."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest

import effects as fx
from tests.helpers import add, get, put, refused, repeat

STATE = {"m": {"n": 0, "history": [1, 2]}}


def bump(metrics):
    metrics["n"] += 1
    return metrics


def edit_after_writing():
    put("m", metrics := get("m"))
    bump(metrics)


LOST = {
    "an entry": lambda: bump(get("m")),
    "a nested list": lambda: get("m")["history"].append(3),
    "a removal": lambda: get("m").pop("n"),
    "through get_states": lambda: bump(fx.get_states("*")["m"]),
    "then a fresh read is written": lambda: (bump(get("m")), put("m", get("m"))),
    "then an addition": lambda: (bump(get("m")), add("m", STATE["m"])),
    "after a write": edit_after_writing,
}


@pytest.mark.parametrize("case", LOST)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: lambda: repeat(f, 2)], ids=["bare", "jit", "scan"])
def test_an_edit_that_is_not_written_back_is_refused_every_time(case, wrap):
    g = fx.with_state(wrap(lambda: (LOST[case](), None)[1]))
    for call in g.describe, g, g:
        with refused("'m'", "set_state"):
            call(STATE)


SAVE = jax.jit(lambda metrics: put("m", metrics))


def reads_in_between():
    metrics = bump(get("m"))
    metrics["history"] = get("m")["history"]
    put("m", dict(metrics))


KEPT = {
    "itself": lambda: put("m", bump(get("m"))),
    "something made from it": lambda: put("m", jax.tree.map(jnp.abs, bump(get("m")))),
    "by set_states": lambda: fx.set_states({"m": bump(fx.get_states("m")["m"])}),
    "by a jitted function": lambda: SAVE(bump(get("m"))),
    "after leaving a jitted function": lambda: put("m", jax.jit(lambda: bump(get("m")))()),
    "after another read": reads_in_between,
}


@pytest.mark.parametrize("case", KEPT)
def test_an_edit_may_be_written_back(run, case):
    assert run(lambda: (KEPT[case](), KEPT[case]()), STATE)[1] == {"m": {"n": 2, "history": [1, 2]}}
    assert STATE["m"]["n"] == 0


def test_a_copy_may_be_edited_freely(run):
    assert run(lambda: bump(jax.tree.map(lambda leaf: leaf, get("m")))["n"], STATE) == (1, STATE)


def test_the_refusal_shows_the_read():
    def f():
        metrics = get("m")  # the read
        metrics["n"] = 5

    with pytest.raises(fx.EffectError, match="# the read"):
        fx.with_state(f)(STATE)


def test_watching_keeps_no_old_value_alive():
    def f():
        put("m", bump(get("m")))
        old = weakref.ref(get("m")["n"])
        put("m", bump(get("m")))
        gc.collect()
        return old()

    assert fx.with_state(f)(STATE)[0] is None
