"""Threads, interrupts, imports, memory and debugging."""

import gc
import itertools
import sys
import threading
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import effects as fx
import interpreters
from effects import installation, self_check
from interpreters import compat, hooks

from .helpers import ROOT, XS, F, add, get, put, python, refused, scanned, seeded, sharded, tap, tick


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


PLAIN = """
import importlib, sys, jax, jax.numpy as jnp
from jax import lax
scale = jax.custom_vjp(lambda x: 2 * x)
scale.defvjp(lambda x: (scale(x), x), lambda x, g: (g * x,))
block = jax.jit(lambda x: lax.cond(x > 0, jax.checkpoint(scale), jax.nn.relu, x))
def f(x):
    shard = jax.shard_map(jnp.sin, mesh=jax.sharding.Mesh(jax.devices(), "d"), in_specs=jax.P(), out_specs=jax.P())
    x = lax.scan(lambda c, _: (jax.vmap(block)(c), None), shard(x), length=2)[0]
    return x.sum() + jax.jacfwd(jax.nn.softplus)(x).sum()
def jaxprs():
    return [str(jax.make_jaxpr(g)(jnp.ones(2))) for g in (f, jax.grad(f), jax.vmap(scale))]
before = jaxprs()
import effects as fx
assert jaxprs() == before
jax.clear_caches()
assert jaxprs() == before
importlib.reload(fx)
for name in [name for name in sys.modules if name.split(".")[0] in ("effects", "interpreters")]:
    del sys.modules[name]
import effects as fx
assert not hasattr(jax.custom_vjp.__call__.__wrapped__, "_without_effects")
assert jaxprs() == before
print(fx.with_state(jax.grad(lambda x: (jax.jit(fx.add_state, static_argnums=0)("n", 1), block(x))[1]))({"n": 0}, 3.0))
"""


def test_importing_late_or_twice_changes_no_plain_program():
    assert python("-c", PLAIN).startswith("(Array(3., ")


def test_a_missing_internal_is_a_clear_error_at_import():
    for missing in "jax._src.pjit._run_python_pjit", "jax._src.core.mapped_aval":
        script = f"import jax\ndel {missing}\ntry:\n import effects\nexcept ImportError as error:\n print(error)"
        assert f"does not work with JAX {jax.__version__}" in python("-c", script)


def test_an_untested_jax_must_pass_the_self_check(monkeypatch):
    assert self_check.first_failure() is None
    monkeypatch.setattr(installation, "TESTED_VERSIONS", interpreters.TESTED_VERSIONS[:0])
    assert jax.jit(fx.with_state(tick))({"n": 0})[1] == {"n": 1}
    installation._self_check.cache_clear()
    monkeypatch.setattr(compat, "is_jacfwd_frame", lambda frame: False)  # as if JAX had renamed it
    with refused("does not work with JAX", "jacfwd"):
        fx.with_state(tick)({"n": 0})
    installation._self_check.cache_clear()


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


def lines_of(error):
    text = ""
    while error:
        text, error = (
            text + "".join(traceback.format_exception(error, chain=False)),
            error.__cause__ or error.__context__,
        )
    return text


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_debug_nans_points_at_the_users_line(run, wrap):
    def f(x):
        put("h", jnp.log(x - get("h")))  # makes the NaN
        return x

    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        run(wrap(f), {"h": F(2)}, F(1))
    assert "makes the NaN" in lines_of(caught.value)


def test_a_users_exception_comes_through_with_its_line(run):
    def f(x):
        return tick(x) @ x  # scalars have no matrix product

    with pytest.raises(ValueError, match="matmul") as caught:
        run(jax.jit(scanned(f)), {"n": 0}, F(1))
    assert "no matrix product" in lines_of(caught.value)


def test_uninstalling_the_hooks_gives_a_refusal_rather_than_a_wrong_count():
    hooks.uninstall()
    try:
        with refused("'n'"):
            fx.with_state(jax.jit(scanned(tick)))({"n": 0}, F(1))
    finally:
        hooks.install()


LINEAR_SOLVE = """
def matvec(x):
    return fx.get_state("params/a") * x

def loss():
    import lineax as lx
    return lx.linear_solve(lx.FunctionLinearOperator(matvec, jax.ShapeDtypeStruct((2,), "f4")), jnp.ones(2)).value.sum()

print(jax.jit(fx.with_state(fx.value_and_grad(loss)))({"params/a": 2.0})[0][1]["params/a"])
"""


@pytest.mark.parametrize("imports", ["import effects as fx", "import lineax, effects as fx"])
def test_a_gradient_does_not_depend_on_when_equinox_is_imported(imports):
    assert python("-c", f"import jax, jax.numpy as jnp\n{imports}\n{LINEAR_SOLVE}") == "-0.5\n"


BY_NAME = """
import inspect, jax
from jax import make_jaxpr
from jax.core import eval_context
from jax.lax import custom_root
before = [(inspect.signature(f), inspect.getsource(f)) for f in (make_jaxpr, custom_root, eval_context)]
import effects as fx
assert before == [(inspect.signature(f), inspect.getsource(f)) for f in (make_jaxpr, custom_root, eval_context)]

def root(c):
    f = lambda x: x * fx.get_state("a") - c
    return custom_root(f, 0.0, lambda f, x: x - f(x) / jax.grad(f)(x), lambda g, y: y / g(1.0))

def escape(carry, _):
    with eval_context():
        return carry, fx.add_state("a", 1)

print(fx.with_state(jax.grad(root))({"a": 4.0}, 2.0)[0])
print(*fx.with_state(make_jaxpr(lambda: fx.get_state("a")))({"a": 4.0})[0].consts)
try:
    fx.with_state(lambda: jax.lax.scan(escape, None, length=3))({"a": 0})
except fx.EffectError:
    print("refused")
"""


def test_names_imported_before_the_library_are_wrapped_too():
    assert python("-c", BY_NAME).split() == ["0.25", "4.0", "refused"]
