"""The context is each thread's own, and survives an interrupt."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import effects as fx
from _jax_effects import compat
from tests.helpers import ROOT, F, add, get, refused, scanned, tap, tick


@fx.operation
def factor():
    return 1


def test_threads_never_see_each_others_state_scope_or_handlers():
    barrier = threading.Barrier(8)
    block = jax.jit(lambda: (tick(), get("v").sum() * factor() + len(fx.current_scope()))[1])

    def work(index):
        name = "s" * (index + 1)

        @fx.handle({factor: lambda: 100 * index})
        @fx.scope(name)
        def f():
            barrier.wait(60)
            return scanned(lambda _: block(), index + 1)(0)

        state = {f"{name}/n": 0, f"{name}/v": jnp.ones(1 + index % 2, int)}
        y, state = fx.with_state(f)(state)
        return int(y), int(state[f"{name}/n"])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [((1 + i % 2) * 100 * i + i + 1, i + 1) for i in range(8)]


@pytest.mark.sweep
def test_an_interrupt_at_any_line_of_the_library_leaves_everything_usable():
    watch = tap(lambda g: add("s", g))
    block = jax.jit(lambda x: (fx.log("x", x), tick(watch(x)) * factor())[1])
    g = fx.with_logs(fx.with_state(fx.handle({factor: lambda: 2})(jax.grad(fx.scope("a")(block)))))
    state, sources = {"a/n": 0, "a/s": F(0)}, (str(ROOT / "effects"), str(ROOT / "interpreters"))

    def interrupted_at(target, lines):
        def tracer(frame, event, _):
            if not frame.f_code.co_filename.startswith(sources):
                return None
            if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in lines:
                lines.add(place)
                if len(lines) == target:
                    raise KeyboardInterrupt
            return tracer

        sys.settrace(tracer)
        try:
            g(state, F(1))
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)

    g(state, F(1))
    for target in itertools.count(1):
        if not interrupted_at(target, set()):
            break
        assert (fx.current_scope(), factor(), compat.is_top_level()) == ("", 1, True)
        with refused("with_state"):
            get("a/n")
        assert g(state, F(1)) == ((2, {"a/n": 1, "a/s": 2}), {"a/x": 1})
    assert target > 200
