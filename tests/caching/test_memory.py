"""Nothing is kept longer than it can be used."""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import pytest

import effects as fx
from tests.helpers import XS, F, add, scanned, seeded, sharded, tap, tick


def growth(action, times):
    for _ in range(20):
        action()
    gc.collect()
    tracemalloc.start()
    for _ in range(times):
        action()
    gc.collect()
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return grown


def test_steps_do_not_grow_memory():
    assert growth(fx.Store({"n": 0}).jit(tick), 10_000) < 20_000


@pytest.mark.sweep
def test_fresh_closures_and_handlers_are_not_kept():
    def plain():
        ballast = bytearray(100_000)
        return jax.make_jaxpr(scanned(lambda x: jnp.sin(x) * len(ballast)))(F(1))

    def ours():
        ballast = bytearray(100_000)
        f = fx.handle({factor: lambda: len(ballast)})(fx.scope("a")(scanned(lambda x: tick(jnp.sin(x) * factor()))))
        return jax.make_jaxpr(fx.with_logs(fx.with_state(f)))({"a/n": 0}, F(1))

    # The closures hold 50 MB. Fresh handlers do fill two of JAX's bounded caches, which take up to 4 MB.
    assert growth(ours, 500) < growth(plain, 500) + 4_000_000


def test_no_tracer_leaks(run):
    f = jax.vmap(jax.grad(scanned(tap(lambda g: (add("s", g), fx.log("g", g))))))
    with jax.checking_leaks():
        fx.with_state(sharded(f)).init(None, XS)
        assert run(fx.with_logs(sharded(f)), seeded() | {"s": F(0)}, XS)[1]["s"] == 12


@fx.operation
def factor():
    return 1
